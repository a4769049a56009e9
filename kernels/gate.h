/* Every nb_activation in one form, so that a kernel takes any of them without a branch:
 *
 *     activation(x) = (carries_x ? x : 1) sigmoid(x (linear + cubic x^2))
 *
 * GELU fits because (1 + tanh z) / 2 = sigmoid(2 z). */
#pragma once

#include <stdbool.h>

#include "tensor/activation.h"

typedef struct {
    float linear, cubic;
    bool carries_x;
} nb_gate;

static inline nb_gate nb_gate_of(nb_activation activation)
{
    nb_gate gate = {1, 0, activation != NB_SIGMOID};
    if (activation == NB_GELU_TANH) {
        gate.linear = 1.59576912F; /* 2 sqrt(2 / pi) */
        gate.cubic = 0.044715F * gate.linear;
    }
    return gate;
}
