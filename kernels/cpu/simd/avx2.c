/* AVX2 with FMA and F16C: 16 registers of 8 floats. */
#include <immintrin.h>

enum { LANES = 8, TILE_ROWS = 6, TILE_VECTORS = 2, SLICE_WORDS = 384, BLOCK_COLS = 128 };

#define HAS_NF4_SHUFFLES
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

INLINE __m256i in_both_halves(const uint8_t bytes[16])
{
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)bytes));
}

/* Each half of levels[j] = the NF4 levels of bytes 4 j to 4 j + 3 in that half of `codes`. It looks
 * up each byte of the floats on its own, since Zen shuffles bytes far faster than it permutes. */
INLINE void look_up_bytes(vec levels[4], uvec codes)
{
    /* [i][c] is byte i of nb_nf4_levels[c]. */
    static const uint8_t tables[4][16] = {
        {0x00, 0xb1, 0x30, 0xa0, 0x4d, 0x3f, 0x71, 0x00, 0xff, 0xe3, 0xdd, 0x3a, 0xb8, 0xab, 0xb3,
         0x00},
        {0x00, 0x39, 0x6b, 0x32, 0xa2, 0x35, 0x78, 0x00, 0xfa, 0xca, 0x04, 0x03, 0xa4, 0x07, 0x13,
         0x00},
        {0x80, 0x32, 0x06, 0xca, 0x91, 0x3d, 0xba, 0x00, 0xa2, 0x24, 0x7c, 0xad, 0xe1, 0x10, 0x39,
         0x80},
        {0xbf, 0xbf, 0xbf, 0xbe, 0xbe, 0xbe, 0xbd, 0x00, 0x3d, 0x3e, 0x3e, 0x3e, 0x3e, 0x3f, 0x3f,
         0x3f},
    };
    __m256i bytes[4];
    UNROLLED
    for (int i = 0; i < 4; i++)
        bytes[i] = _mm256_shuffle_epi8(in_both_halves(tables[i]), (__m256i)codes);
    __m256i low = _mm256_unpacklo_epi8(bytes[0], bytes[1]);
    __m256i high = _mm256_unpacklo_epi8(bytes[2], bytes[3]);
    levels[0] = (vec)_mm256_unpacklo_epi16(low, high);
    levels[1] = (vec)_mm256_unpackhi_epi16(low, high);
    low = _mm256_unpackhi_epi8(bytes[0], bytes[1]);
    high = _mm256_unpackhi_epi8(bytes[2], bytes[3]);
    levels[2] = (vec)_mm256_unpacklo_epi16(low, high);
    levels[3] = (vec)_mm256_unpackhi_epi16(low, high);
}

INLINE void shuffle_nf4_run(vec levels[4], const uint8_t *pairs)
{
    const __m256i order = _mm256_setr_epi8(0, 0, 1, 1, 4, 4, 5, 5, 8, 8, 9, 9, 12, 12, 13, 13, 2, 2,
                                           3, 3, 6, 6, 7, 7, 10, 10, 11, 11, 14, 14, 15, 15);
    uvec twice = (uvec)_mm256_shuffle_epi8(in_both_halves(pairs), order);
    look_up_bytes(levels, (twice >> 4 & 0x000f000f) | (twice & 0x0f000f00));
}

INLINE void shuffle_nf4_words(vec levels[8], uvec words)
{
    static const uint8_t order[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    uvec by_byte = (uvec)_mm256_shuffle_epi8((__m256i)words, in_both_halves(order));
    vec firsts[4], seconds[4];
    look_up_bytes(firsts, by_byte >> 4 & 0x0f0f0f0f);
    look_up_bytes(seconds, by_byte & 0x0f0f0f0f);
    UNROLLED
    for (int64_t j = 0; j < 4; j++)
        levels[2 * j] = firsts[j], levels[2 * j + 1] = seconds[j];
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
