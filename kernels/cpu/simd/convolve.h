/* One token of the causal convolution. */
#pragma once

#include "kernels/cpu/simd/rows.h"

INLINE span tap_sum(const nb_taps *taps, nb_dtype dtype, int64_t col, int64_t count)
{
    span sum = {0};
    UNROLLED
    for (int j = 0; j < NB_MAX_CONVOLUTION_TAPS; j++) {
        span x = load_span(taps->rows[j], dtype, col, count);
        UNROLLED
        for (int64_t i = 0; i < 2; i++)
            sum.part[i] =
                multiply_add(load(taps->weights[j] + col + i * LANES), x.part[i], sum.part[i]);
    }
    return sum;
}

static void convolve(void *y, const nb_taps *taps, int64_t count, nb_dtype dtype)
{
    for (int64_t col = 0; col < count; col += VECTOR_HALVES) {
        span sum = tap_sum(taps, dtype, col, count - col);
        UNROLLED
        for (int i = 0; i < 2; i++)
            sum.part[i] *= sigmoid(sum.part[i]);
        store_span(y, dtype, col, sum, count - col);
    }
}

static void convolve_backward(float *d_sum, const void *dy, const nb_taps *taps, int64_t count,
                              nb_dtype dtype)
{
    for (int64_t col = 0; col < count; col += VECTOR_HALVES) {
        span sum = tap_sum(taps, dtype, col, count - col);
        span d = load_span(dy, dtype, col, count - col);
        UNROLLED
        for (int i = 0; i < 2; i++) {
            vec gate = sigmoid(sum.part[i]);
            d.part[i] *= gate * multiply_add(sum.part[i], 1.0F - gate, splat(1));
        }
        store_span(d_sum, NB_F32, col, d, count - col);
    }
}

static void sum_taps(void *y, const nb_taps *taps, int64_t count, nb_dtype dtype)
{
    for (int64_t col = 0; col < count; col += VECTOR_HALVES)
        store_span(y, dtype, col, tap_sum(taps, NB_F32, col, count - col), count - col);
}
