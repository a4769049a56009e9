/* One token of the causal convolution. */
#pragma once

#include "kernels/cpu/simd/rows.h"

/* What becomes of the taps' sum. */
typedef enum { SUM_ITSELF, SILU, SILU_GRADIENT } tap_result;

/* `result` and `dtype` are constants once this is inlined, and so is a whole span's `count`. */
INLINE void convolve_span(void *y, const void *dy, const nb_taps *taps, tap_result result,
                          nb_dtype dtype, int64_t col, int64_t count)
{
    span sum = {0};
    UNROLLED
    for (int j = 0; j < NB_MAX_CONVOLUTION_TAPS; j++) {
        span x = load_span(taps->rows[j], result == SUM_ITSELF ? NB_F32 : dtype, col, count);
        UNROLLED
        for (int64_t i = 0; i < 2; i++)
            sum.part[i] =
                multiply_add(load(taps->weights[j] + col + i * LANES), x.part[i], sum.part[i]);
    }
    span d = result == SILU_GRADIENT ? load_span(dy, dtype, col, count) : (span){0};
    UNROLLED
    for (int i = 0; i < 2; i++) {
        vec gate = sigmoid(sum.part[i]);
        if (result == SILU)
            sum.part[i] *= gate;
        else if (result == SILU_GRADIENT)
            sum.part[i] = d.part[i] * gate * multiply_add(sum.part[i], 1.0F - gate, splat(1));
    }
    store_span(y, result == SILU_GRADIENT ? NB_F32 : dtype, col, sum, count);
}

/* The taps are copied, or every store would make the compiler load their pointers again. */
INLINE void convolve_row(void *y, const void *dy, nb_taps taps, tap_result result, nb_dtype dtype,
                         int64_t count)
{
    int64_t col = 0;
    for (; dtype == NB_F32 && col + VECTOR_HALVES <= count; col += VECTOR_HALVES)
        convolve_span(y, dy, &taps, result, NB_F32, col, VECTOR_HALVES);
    for (; dtype == NB_BF16 && col + VECTOR_HALVES <= count; col += VECTOR_HALVES)
        convolve_span(y, dy, &taps, result, NB_BF16, col, VECTOR_HALVES);
    if (col < count)
        convolve_span(y, dy, &taps, result, dtype, col, count - col);
}

static void convolve(void *y, const nb_taps *taps, int64_t count, nb_dtype dtype)
{
    convolve_row(y, NULL, *taps, SILU, dtype, count);
}

static void convolve_backward(float *d_sum, const void *dy, const nb_taps *taps, int64_t count,
                              nb_dtype dtype)
{
    convolve_row(d_sum, dy, *taps, SILU_GRADIENT, dtype, count);
}

static void sum_taps(void *y, const nb_taps *taps, int64_t count, nb_dtype dtype)
{
    convolve_row(y, NULL, *taps, SUM_ITSELF, dtype, count);
}
