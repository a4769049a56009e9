#include "tensor/policy_loss.h"

#include <math.h>

nb_policy_term nb_policy_term_of(const nb_policy_loss *policy, float p, float q, float advantage)
{
    /* A prompt's token has no q to speak of, and its ratio may be infinite. */
    if (advantage == 0)
        return (nb_policy_term){0};
    double ratio = exp((double)p - q);
    double plain = ratio * advantage;
    double clipped = fmin(fmax(ratio, policy->clip_low), policy->clip_high) * advantage;
    if (policy->kind == NB_POLICY_CISPO)
        return (nb_policy_term){-clipped * p, clipped};
    if (policy->kind == NB_POLICY_PPO && clipped < plain)
        return (nb_policy_term){-clipped, 0};
    return (nb_policy_term){-plain, plain};
}

void nb_policy_weigh(float *weights, const nb_micro_batch *batch, const float *losses,
                     const nb_policy_loss *policy)
{
    for (int32_t i = 0, count = nb_count_targets(batch); i < count; i++)
        weights[i] = (float)nb_policy_term_of(policy, -losses[i], batch->sampler_logprobs[i],
                                              batch->weights[i])
                         .weight;
}
