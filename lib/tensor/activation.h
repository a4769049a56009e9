/* The function that a gate applies to its input. */
#pragma once

typedef enum {
    NB_SILU,      /* x sigmoid(x) */
    NB_GELU_TANH, /* x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2 */
    NB_SIGMOID,
} nb_activation;
