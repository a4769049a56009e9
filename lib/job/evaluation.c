#include "job/evaluation.h"

#include "job/examples.h"
#include "tensor/fixed_point.h"

/* Bounds the memory of a round's micro-batches. */
enum { ROUND_EXAMPLES = 1024 };

bool nb_evaluation_is_due(const nb_eval_settings *settings, int32_t step, int32_t total_steps)
{
    return step == total_steps || (settings->steps > 0 && step % settings->steps == 0);
}

bool nb_patience_is_spent(const nb_eval_settings *settings, nb_best best, int32_t steps_done)
{
    return settings->patience > 0 && best.step > 0 &&
           steps_done / settings->steps - best.step / settings->steps >= settings->patience;
}

nb_batcher *nb_evaluation_batcher(const nb_dataset *dataset, const nb_model_config *config,
                                  int32_t micro_batch_tokens)
{
    const nb_batcher_options options = {.batch_size = ROUND_EXAMPLES,
                                        .micro_batch_tokens = micro_batch_tokens};
    return nb_batcher_new(dataset, &options, nb_sharing_of(config, 0));
}

double nb_mean_loss(int64_t loss_sum, int64_t target_count)
{
    return (double)loss_sum / NB_LOSS_SCALE / (double)target_count;
}
