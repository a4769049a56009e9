/* Gradient clipping and AdamW in fp32, rounding as PyTorch's fused optimizer does. The result is
 * the same on every host and for every thread count. */
#pragma once

#include <stdint.h>

#include "base/error.h"

typedef struct {
    double learning_rate, beta1, beta2, epsilon;
    double weight_decay;
    double max_gradient_norm; /* 0 turns clipping off */
} nb_adam;

typedef struct nb_optimizer nb_optimizer;

nb_optimizer *nb_optimizer_new(int64_t value_count, int thread_count, nb_error *err);
void nb_optimizer_free(nb_optimizer *optimizer); /* accepts NULL */

/* [2 * value_count]: the first moments, then the second. They are all of its state. */
float *nb_optimizer_moments(nb_optimizer *optimizer);

/* Steps count from 1. Updates values[value_count] from the gradient `sum`, in units of 1 /
 * NB_GRADIENT_SCALE, and zeroes the sum. *gradient_norm is that before clipping. Returns false if a
 * value is then not finite, which leaves the values and the optimizer useless. */
bool nb_optimizer_step(nb_optimizer *optimizer, float *values, int64_t *sum, int64_t step,
                       const nb_adam *adam, double *gradient_norm);
