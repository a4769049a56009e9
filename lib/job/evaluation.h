/* When a job is evaluated, on what micro-batches, and what follows from the result. */
#pragma once

#include "model/config/config.h"
#include "text/batching/batcher.h"

typedef struct {
    nb_list data;
    double fraction;  /* of the training examples to hold out instead; or 0 */
    int32_t steps;    /* between evaluations; 0 for only one, at the end */
    int32_t patience; /* evaluations without a new best that end the job; 0 for no limit */
} nb_eval_settings;

/* The lowest evaluation loss so far, the earliest of equals. A zeroed struct is none yet. */
typedef struct {
    int32_t step;
    double loss;
} nb_best;

static inline bool nb_job_is_evaluated(const nb_eval_settings *settings)
{
    return settings->data.count > 0 || settings->fraction > 0;
}

bool nb_evaluation_is_due(const nb_eval_settings *settings, int32_t step, int32_t total_steps);
bool nb_patience_is_spent(const nb_eval_settings *settings, nb_best best, int32_t steps_done);

/* Its steps, of one epoch, are the rounds of an evaluation. A fleet and `nibble eval` both pack
 * with it, and so compute the same bits. */
nb_batcher *nb_evaluation_batcher(const nb_dataset *dataset, const nb_model_config *config,
                                  int32_t micro_batch_tokens);

/* From a sum in units of 1 / NB_LOSS_SCALE. */
double nb_mean_loss(int64_t loss_sum, int64_t target_count);
