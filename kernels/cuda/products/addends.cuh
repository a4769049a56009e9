/* Everything that a linear adds to its base product, in one pass over the output. */
#pragma once

#include "kernels/cuda/rows/dropout.cuh"
#include "kernels/cuda/rows/glu.cuh"

namespace nb
{

enum class output { replace, add };

/* A product in bf16 that awaits its addends is stored divided by this, the golden ratio, so that it
 * comes back anywhere between two values of bf16. From one of them, a small LoRA term would always
 * be rounded away; and beside a residual it would decide the many ties, and count many times. */
constexpr float OFF_GRID_FACTOR = 1.618034F;

/* mask(left[T, r] right[N, r]^T), for bf16 factors with a padded rank. */
struct low_rank_term {
    nb_tensor left, right;
    dropout_mask mask;
};

/* What a product of E4M3 codes is yet to be multiplied by. Both are on the device. */
struct fp8_scales {
    const float *of_tokens, *of_weights;
};

/* residual[T, N] + bias[1, N] + scale * the sum of the terms. Any of them may be absent. */
struct addends {
    nb_tensor residual;
    nb_weight bias;
    float scale;
    int term_count;
    low_rank_term terms[NB_MAX_LINEAR_PARTS];
    fp8_scales scales_of_y; /* or zeroed: applied to y before the addends are added to it */
};

/* y[T, N] = the addends, or y += them, with one rounding. y is fp32 of any shape, or bf16, which is
 * multiplied by OFF_GRID_FACTOR before it is added to. */
void write_addends(nb_stream *s, nb_tensor y, output mode, const addends &a);
/* As run_glu_backward, for a dy that is the sum of `dy` and the addends. */
void add_through_glu(nb_stream *s, const glu_gradients &out, nb_tensor dy, const glu_inputs &in,
                     const addends &a);

} // namespace nb
