/* Everything that a linear adds to its base product, in one pass over the output. */
#pragma once

#include "kernels/cuda/dropout.cuh"
#include "kernels/cuda/product.cuh"

namespace nb
{

/* A rank is padded with zeros to whole steps of the tensor cores. */
constexpr int RANK_MULTIPLE = 16;

/* mask(left[T, r] right[N, r]^T), for bf16 factors with a padded rank. */
struct low_rank_term {
    nb_tensor left, right;
    dropout_mask mask;
};

/* residual[T, N] + bias[1, N] + scale * the sum of the terms. Any of them may be absent. */
struct addends {
    nb_tensor residual;
    nb_weight bias;
    float scale;
    int term_count;
    low_rank_term terms[NB_MAX_LINEAR_PARTS];
};

/* y[T, N] = the addends, or y += them, with one rounding. y is bf16, or fp32 of any shape. */
void write_addends(nb_stream *s, nb_tensor y, output mode, const addends &a);

} // namespace nb
