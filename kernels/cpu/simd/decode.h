/* nb_weight_decode, a vector at a time. */
#pragma once

#include "kernels/cpu/simd/vector.h"

enum { BLOCK_BYTES = NB_NF4_BLOCK_VALUES / 2, WORD_CODES = 8 };

/* In these four, `format` is NF4 or MXFP4, and a constant once they are inlined. */
INLINE uint32_t first_bit_of(nb_weight_format format)
{
    return format == NB_WEIGHT_NF4 ? 4 : 0;
}

INLINE vec decode_codes(const uint8_t *pairs, nb_weight_format format, float scale)
{
    return look_up_levels(load_codes(pairs, first_bit_of(format)), format) * scale;
}

/* The levels of the 4 LANES codes of pairs[2 LANES]. */
INLINE void look_up_run(vec levels[4], const uint8_t *pairs, nb_weight_format format)
{
#ifdef HAS_NF4_SHUFFLES
    if (format == NB_WEIGHT_NF4) {
        shuffle_nf4_run(levels, pairs);
        return;
    }
#endif
    UNROLLED
    for (int64_t j = 0; j < 4; j++)
        levels[j] = look_up_levels(load_codes(pairs + j * LANES / 2, first_bit_of(format)), format);
}

/* levels[c] = the level of code c of each lane's word. */
INLINE void look_up_words(vec levels[WORD_CODES], uvec words, nb_weight_format format)
{
#ifdef HAS_NF4_SHUFFLES
    if (format == NB_WEIGHT_NF4) {
        shuffle_nf4_words(levels, words);
        return;
    }
#endif
    UNROLLED
    for (uint32_t c = 0; c < WORD_CODES; c++)
        levels[c] = look_up_levels(words >> (4 * c ^ first_bit_of(format)), format);
}

/* Whole vectors within a block are looked up; the definition does the values between them. */
INLINE void decode_nf4(float *out, const nb_weight *w, int64_t first, int64_t count)
{
    const uint8_t *pairs = w->values;
    for (int64_t i = first, end = first + count; i < end;) {
        int64_t block = i / nb_nf4_block_values(w);
        int64_t run = NB_MIN((block + 1) * nb_nf4_block_values(w), end) - i;
        float scale = nb_nf4_block_scale(w, block);
        if (run == NB_NF4_BLOCK_VALUES) {
            UNROLLED
            for (int64_t j = 0; j < NB_NF4_BLOCK_VALUES; j += LANES)
                store(out + j,
                      decode_codes(pairs + block * BLOCK_BYTES + j / 2, NB_WEIGHT_NF4, scale));
        } else if (run >= LANES && i % 2 == 0) {
            run = LANES;
            store(out, decode_codes(pairs + i / 2, NB_WEIGHT_NF4, scale));
        } else {
            run = i % 2 ? 1 : run;
            nb_weight_decode(out, w, i, run);
        }
        i += run;
        out += run;
    }
}

/* As nb_fp8_to_float, by way of the processor's own widening of fp16. */
INLINE vec load_fp8(const uint8_t *codes)
{
    /* Extending the sign puts it in bits 15 and 14, and the second is the exponent's. */
    uint16_t halves[LANES];
    for (int i = 0; i < LANES; i++)
        halves[i] = (uint16_t)((int8_t)codes[i] * 128 & 0xbf80);
    return load_f16(halves) * 256;
}

/* Values that share a scale. */
INLINE void decode_fp8_run(float *out, const uint8_t *codes, int64_t count, float scale)
{
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        store(out + i, load_fp8(codes + i) * scale);
    for (; i < count; i++)
        out[i] = nb_fp8_to_float(codes[i]) * scale;
}

INLINE void decode_fp8(float *out, const nb_weight *w, int64_t first, int64_t count)
{
    const uint8_t *codes = (const uint8_t *)w->values + first;
    int64_t row = first / w->cols, col = first % w->cols;
    for (int64_t i = 0; i < count; row++, col = 0) {
        const float *scales = nb_fp8_row_scales(w, row);
        for (int64_t block = col / w->block.cols; col < w->cols && i < count; block++) {
            int64_t run = NB_MIN(NB_MIN((block + 1) * w->block.cols, w->cols) - col, count - i);
            decode_fp8_run(out + i, codes + i, run, scales[block]);
            i += run;
            col += run;
        }
    }
}

static void decode(float *out, const nb_weight *w, int64_t first, int64_t count)
{
    const uint16_t *halves = w->values;
    int64_t i = 0;
    if (w->format == NB_WEIGHT_NF4) {
        decode_nf4(out, w, first, count);
        return;
    }
    if (w->format == NB_WEIGHT_FP8) {
        decode_fp8(out, w, first, count);
        return;
    }
    /* A vector that starts on a multiple of its length lies within one block. */
    for (; w->format == NB_WEIGHT_MXFP4 && first % LANES == 0 && i + LANES <= count; i += LANES)
        store(out + i, decode_codes((const uint8_t *)w->values + (first + i) / 2, NB_WEIGHT_MXFP4,
                                    nb_mxfp4_block_scale(w, (first + i) / NB_MXFP4_BLOCK_VALUES)));
    for (; w->format == NB_WEIGHT_BF16 && i + LANES <= count; i += LANES)
        store(out + i, load_bf16(halves + first + i));
    for (; w->format == NB_WEIGHT_F16 && i + LANES <= count; i += LANES)
        store(out + i, load_f16(halves + first + i));
    if (i < count)
        nb_weight_decode(out + i, w, first + i, count - i);
}
