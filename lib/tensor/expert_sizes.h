/* The sizes of a mixture of experts. */
#pragma once

#include <stdint.h>

typedef struct {
    int32_t count;        /* E */
    int32_t chosen_count; /* k, for each token */
    int32_t width;        /* F, of each one's gated MLP */
} nb_expert_sizes;

/* gpt-oss's form of the gated MLP. With gate at most `limit`, and up between -limit and limit,
 * m = gate sigmoid(slope gate) (up + 1). A zeroed struct stands for the usual form. */
typedef struct {
    float limit, slope;
} nb_clamped_glu;
