/* AVX2 with FMA and F16C: 16 registers of 8 floats. */
#include <immintrin.h>

enum { LANES = 8, TILE_ROWS = 6, TILE_VECTORS = 2, SLICE_WORDS = 384, BLOCK_COLS = 128 };

#include "kernels/cpu/simd/generic.h"

const nb_routines nb_avx2_routines[2] = {[NB_F32] = {FP32_ROUTINES}, [NB_BF16] = {BF16_ROUTINES}};

INLINE vec splat(float value)
{
    return _mm256_set1_ps(value);
}

INLINE vec multiply_add(vec a, vec b, vec c)
{
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vec maximum(vec a, vec b)
{
    return _mm256_max_ps(a, b);
}

INLINE __m256i first_lanes(int64_t count)
{
    return (__m256i)(lane_numbers() < (int32_t)count);
}

INLINE vec load_first(const float *from, int64_t count)
{
    return _mm256_maskload_ps(from, first_lanes(count));
}

INLINE void store_first(float *to, vec values, int64_t count)
{
    _mm256_maskstore_ps(to, first_lanes(count), values);
}

INLINE vec load_bf16(const uint16_t *from)
{
    return (vec)((uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)) << 16);
}

INLINE vec load_f16(const uint16_t *from)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

INLINE uvec load_codes(const uint8_t *pairs, uint32_t first_bit)
{
    uint32_t word;
    memcpy(&word, pairs, sizeof word);
    return word >> ((uvec){0, 4, 8, 12, 16, 20, 24, 28} ^ first_bit);
}

INLINE vec look_up_levels(uvec codes, nb_weight_format format)
{
    /* A permute reads the low three bits of a lane. The fourth is MXFP4's sign, and in NF4 picks
     * between two permutes. */
    vec low = _mm256_permutevar8x32_ps(load(levels_of(format)), (__m256i)codes);
    if (format == NB_WEIGHT_MXFP4)
        return (vec)((uvec)low | (codes << 28 & 1U << 31));
    return _mm256_blendv_ps(low, _mm256_permutevar8x32_ps(load(nb_nf4_levels + 8), (__m256i)codes),
                            (vec)(codes << 28));
}

/* Transposes the four 4 x 4 quarters, and then swaps the two off the diagonal. */
INLINE void transpose_square(vec rows[LANES])
{
    vec quarters[LANES];
    UNROLLED
    for (int i = 0; i < LANES; i += 4) {
        vec low_02 = _mm256_unpacklo_ps(rows[i], rows[i + 2]);
        vec low_13 = _mm256_unpacklo_ps(rows[i + 1], rows[i + 3]);
        vec high_02 = _mm256_unpackhi_ps(rows[i], rows[i + 2]);
        vec high_13 = _mm256_unpackhi_ps(rows[i + 1], rows[i + 3]);
        quarters[i] = _mm256_unpacklo_ps(low_02, low_13);
        quarters[i + 1] = _mm256_unpackhi_ps(low_02, low_13);
        quarters[i + 2] = _mm256_unpacklo_ps(high_02, high_13);
        quarters[i + 3] = _mm256_unpackhi_ps(high_02, high_13);
    }
    UNROLLED
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(quarters[i], quarters[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quarters[i], quarters[i + 4], 0x31);
    }
}
