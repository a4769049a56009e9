/* What the user asks of a job. setting_table.h has a row for each field that a user sets. */
#pragma once

#include "job/evaluation.h"
#include "job/examples.h"
#include "job/schedule.h"
#include "model/adapter/lora.h"
#include "model/shards/packed_model.h"
#include "tensor/dpo.h"
#include "tensor/tensor.h"
#include "text/batching/batcher.h"

typedef struct {
    double weight_decay;
    double max_gradient_norm; /* 0 turns clipping off */
} nb_optimizer_options;

/* Everything that decides the adapter's bytes. Nothing here depends on the fleet. A copy of the
 * struct borrows its texts and lists. */
typedef struct {
    const char *model; /* NULL for the base of the adapter */
    bool allows_other_base;
    nb_quant quant;
    bool is_quant_stated;
    nb_precision precision;

    nb_list data;
    nb_data_settings rows;
    nb_batcher_options batches; /* its seed also starts the adapter and keys dropout */
    bool no_shuffle;
    double epochs;
    int32_t max_steps; /* overrides the epochs, unless 0 */
    bool extend;
    nb_list skip_lines; /* each FILE:LINE */

    /* An init_adapter brings its own rank, alpha, targets, kind and tokens. With one, those are 0
     * or empty unless the user stated them, and then they must agree with it. */
    const char *init_adapter;
    int32_t lora_rank;
    double lora_alpha;
    double lora_dropout;
    nb_list target_modules;
    bool use_dora, is_dora_stated;
    nb_list add_tokens, train_tokens;
    bool are_tokens_stated; /* and not just taken over from an adapter */

    nb_eval_settings eval;
    nb_dpo_settings dpo;
    const char *stated_dpo_setting; /* the name of one of those that the user gave, or NULL */
    nb_schedule schedule;           /* but see nb_settings_schedule */
    bool is_rate_stated;
    nb_optimizer_options optimizer;
} nb_job_settings;

/* Gives the defaults to the settings that the user has left out, and refuses those that contradict
 * each other. `is_stated` has a flag for each row of the table. */
bool nb_settings_complete(nb_job_settings *settings, const bool *is_stated, nb_error *err);
nb_job_settings nb_settings_defaults(void);
/* Frees the lists of settings that were parsed, or are the defaults. */
void nb_settings_free(nb_job_settings *settings);

/* The data may decide the objective, so what follows takes the one in effect. */

/* Refuses the settings that make no sense in a job of that objective. */
bool nb_settings_check_objective(const nb_job_settings *settings, nb_objective objective,
                                 nb_error *err);
/* With the objective's own rate, unless the user has stated one. */
nb_schedule nb_settings_schedule(const nb_job_settings *settings, nb_objective objective);

/* These two give an object, for the caller to release, with keys such as "--lora-r". The values are
 * those in effect: the rank, alpha and targets are the adapter's, wherever they came from. */

/* What a resume must repeat. */
json_t *nb_settings_for_fingerprint(const nb_job_settings *settings, nb_objective objective,
                                    const nb_lora *lora, const nb_model_config *config);
/* What nibble.json and the model card show. */
json_t *nb_settings_for_record(const nb_job_settings *settings, nb_objective objective,
                               const nb_lora *lora, const nb_model_config *config);
