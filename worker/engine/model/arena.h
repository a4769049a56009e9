/* Cuts tensors from a block of device memory, one after another. Without a block it only counts.
 * The same calls on a copy of an arena give the same tensors again. */
#pragma once

#include <stdbool.h>

#include "tensor/tensor.h"

enum { NB_ARENA_ALIGNMENT_BYTES = 256 };

typedef struct {
    char *block; /* or NULL */
    size_t used_bytes;
    bool guards_gaps; /* AddressSanitizer reports any access between two tensors */

    nb_dtype activation_dtype;
    int64_t spare_cols, skew_bytes; /* as in nb_kernels */
    int32_t delta_state_period;     /* the same */
    /* A tensor with a row for each token has room for the first, and shows the second. */
    int64_t most_tokens, token_count;
} nb_arena;

/* NULL for no bytes. */
void *nb_take_bytes(nb_arena *a, size_t size_bytes);
/* Without gaps between its rows. */
nb_tensor nb_take_matrix(nb_arena *a, nb_dtype dtype, int64_t rows, int64_t cols);
/* Of the activations' type, with the row stride that the device likes. */
nb_tensor nb_take_rows(nb_arena *a, int64_t rows, int64_t cols);

/* -- With a row for each token -- */

/* Absent if it has no columns. */
nb_tensor nb_take_activation(nb_arena *a, int64_t cols);
/* With spare columns after the last, which the input of a linear and the gradient of its output
 * must have. */
nb_tensor nb_take_linear_operand(nb_arena *a, int64_t cols);
/* Of another type, and without gaps. */
nb_tensor nb_take_per_token(nb_arena *a, nb_dtype dtype, int64_t cols);

/* Before a block is released. */
void nb_arena_lift_guards(void *block, size_t size_bytes);
