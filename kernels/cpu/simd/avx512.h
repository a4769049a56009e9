/* AVX-512: 32 registers of 16 floats. */
#pragma once

#include <immintrin.h>

enum { LANES = 16, TILE_ROWS = 6, TILE_VECTORS = 4, SLICE_WORDS = 768, BLOCK_COLS = 128 };

#include "kernels/cpu/simd/generic.h"

INLINE vec splat(float value)
{
    return _mm512_set1_ps(value);
}

INLINE vec multiply_add(vec a, vec b, vec c)
{
    return _mm512_fmadd_ps(a, b, c);
}

INLINE vec maximum(vec a, vec b)
{
    return _mm512_max_ps(a, b);
}

INLINE __mmask16 first_lanes(int64_t count)
{
    return (__mmask16)((1U << count) - 1);
}

INLINE vec load_first(const float *from, int64_t count)
{
    return _mm512_maskz_loadu_ps(first_lanes(count), from);
}

INLINE void store_first(float *to, vec values, int64_t count)
{
    _mm512_mask_storeu_ps(to, first_lanes(count), values);
}

INLINE vec load_bf16(const uint16_t *from)
{
    return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)) << 16);
}

INLINE vec load_f16(const uint16_t *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}

INLINE uvec load_codes(const uint8_t *pairs, uint32_t first_bit)
{
    __m512i bytes = _mm512_cvtepu8_epi64(_mm_loadl_epi64((const void *)pairs));
    return (uvec)((bytes >> first_bit) | (bytes << (28 + first_bit)));
}

INLINE vec look_up_levels(uvec codes, nb_weight_format format)
{
    return _mm512_permutexvar_ps((__m512i)codes, load(levels_of(format)));
}

/* Interleaving row i with row i + 8, four times over, is a transposition. */
INLINE void transpose_square(vec rows[LANES])
{
    const ivec low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, high = low + 8;
    UNROLLED
    for (int round = 0; round < 4; round++) {
        vec mixed[LANES];
        UNROLLED
        for (int64_t i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = _mm512_permutex2var_ps(rows[i], (__m512i)low, rows[i + 8]);
            mixed[2 * i + 1] = _mm512_permutex2var_ps(rows[i], (__m512i)high, rows[i + 8]);
        }
        UNROLLED
        for (int i = 0; i < LANES; i++)
            rows[i] = mixed[i];
    }
}
