/* A view of one frozen weight, packed as it is stored and sent. Its memory may be a device's. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "tensor/tensor.h"

/* Shards store these numbers. */
typedef enum {
    NB_WEIGHT_ABSENT = 0,
    NB_WEIGHT_F32 = 1,
    NB_WEIGHT_BF16 = 2,
    NB_WEIGHT_F16 = 3,
    NB_WEIGHT_NF4 = 4,   /* of bitsandbytes, single or double quantized */
    NB_WEIGHT_FP8 = 5,   /* E4M3, with a scale for each block */
    NB_WEIGHT_MXFP4 = 6, /* E2M1, with a power of two for each block; only for experts */
} nb_weight_format;

static inline bool nb_is_quantized(nb_weight_format format)
{
    return format == NB_WEIGHT_NF4 || format == NB_WEIGHT_FP8 || format == NB_WEIGHT_MXFP4;
}

/* Of one value, without its scale. */
static inline int nb_weight_bits(nb_weight_format format)
{
    if (nb_is_quantized(format))
        return format == NB_WEIGHT_FP8 ? 8 : 4;
    return format == NB_WEIGHT_F32 ? 32 : 16;
}

const char *nb_weight_format_name(nb_weight_format format); /* "BF16" */

enum {
    NB_NF4_BLOCK_VALUES = 64,  /* values that share a scale; blocks run across rows */
    NB_NF4_GROUP_BLOCKS = 256, /* scales that share a scale of their own */
    NB_NF4_SHORT_BLOCK_VALUES = 32,
    NB_MXFP4_BLOCK_VALUES = 32, /* a row is whole blocks */
};

/* The value of each 4-bit code, ascending. */
extern const float nb_nf4_levels[16];
/* The same, by magnitude and then with the sign. */
extern const float nb_mxfp4_levels[16];

/* The rectangle of FP8 values that share a scale. Those at a weight's edges may be smaller. */
typedef struct {
    int32_t rows, cols;
} nb_fp8_block;

/* [rows, cols], row-major and without gaps. A linear weight is [out, in]; a vector is one row. */
typedef struct {
    nb_weight_format format;
    int64_t rows, cols;
    const void *values; /* NF4: two codes a byte, the first in the high half. MXFP4: in the low */

    /* [blocks]. Double-quantized NF4: indices into scale_levels. MXFP4: biased exponents. */
    const uint8_t *scale_codes;
    /* Double-quantized NF4 only. */
    const float *scale_levels; /* [256] */
    const float *group_scales; /* [groups] */
    float scale_offset;

    /* Single-quantized NF4: [blocks]. FP8: [ceil(rows / block.rows), ceil(cols / block.cols)].
     * Otherwise NULL. */
    const float *scales;
    nb_fp8_block block;    /* FP8 only */
    bool has_short_blocks; /* single-quantized NF4 only */
} nb_weight;

static inline int64_t nb_nf4_block_values(const nb_weight *w)
{
    return w->has_short_blocks ? NB_NF4_SHORT_BLOCK_VALUES : NB_NF4_BLOCK_VALUES;
}

/* Value i of an NF4 weight is nb_nf4_levels[code i] * nb_nf4_block_scale(i / block values). The
 * product and the sum here round separately: a fused multiply-add would change about one weight in
 * twelve. */
static inline float nb_nf4_block_scale(const nb_weight *w, int64_t block)
{
    if (w->scales)
        return w->scales[block];
    return w->scale_levels[w->scale_codes[block]] * w->group_scales[block / NB_NF4_GROUP_BLOCKS] +
           w->scale_offset;
}

/* Value i of an MXFP4 weight is nb_mxfp4_levels[code i] times this, for block i / 32. The exponent
 * 0 gives zero, for a scale below 1e-38. */
static inline float nb_mxfp4_block_scale(const nb_weight *w, int64_t block)
{
    return nb_float_from_bits((uint32_t)w->scale_codes[block] << 23);
}

/* Exact. The two NaN codes, which no packed weight holds, give 480. */
static inline float nb_fp8_to_float(uint8_t code)
{
    /* Shifted by one bit, an E4M3 code is the fp16 code of its value over 256. */
    return nb_f16_to_float((uint16_t)((code & 0x80U) << 8 | (code & 0x7fU) << 7)) * 256;
}

/* Value [row, col] of an FP8 weight is its code's value * nb_fp8_row_scales(row)[col / block.cols].
 */
static inline const float *nb_fp8_row_scales(const nb_weight *w, int64_t row)
{
    return w->scales + row / w->block.rows * ((w->cols + w->block.cols - 1) / w->block.cols);
}

/* out[count] = the values from flat index `first` on. The definition that fast paths must equal. */
void nb_weight_decode(float *out, const nb_weight *w, int64_t first, int64_t count);
