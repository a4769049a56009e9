/* The losses of reinforcement learning. With p a target's log-probability, q the sampler's, A its
 * advantage and r = exp(p - q), each is a sum over the targets. */
#pragma once

#include "tensor/micro_batch.h"

/* The numbers are those of nibble.proto. */
typedef enum {
    NB_POLICY_IMPORTANCE_SAMPLING, /* -r A */
    NB_POLICY_PPO,                 /* -min(r A, clip(r) A) */
    NB_POLICY_CISPO,               /* -clip(r) p A, with clip(r) held constant */
    NB_POLICY_KIND_COUNT
} nb_policy_kind;

typedef struct {
    nb_policy_kind kind;
    double clip_low, clip_high;
} nb_policy_loss;

typedef struct {
    double loss;
    double weight; /* its derivative by -p, which is the target's cross-entropy */
} nb_policy_term;

nb_policy_term nb_policy_term_of(const nb_policy_loss *policy, float p, float q, float advantage);

/* weights[targets] = those of a batch that has sampler_logprobs, given its losses[targets]. */
void nb_policy_weigh(float *weights, const nb_micro_batch *batch, const float *losses,
                     const nb_policy_loss *policy);
