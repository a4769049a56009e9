/* A view of one frozen weight, packed as it is stored and sent. Its memory may be a device's. */
#pragma once

#include <stdint.h>

/* Shards store these numbers. */
typedef enum {
    NB_WEIGHT_ABSENT = 0,
    NB_WEIGHT_F32 = 1,
    NB_WEIGHT_BF16 = 2,
    NB_WEIGHT_F16 = 3,
    NB_WEIGHT_NF4 = 4, /* bitsandbytes' double-quantized NF4 */
} nb_weight_format;

enum {
    NB_NF4_BLOCK_VALUES = 64,  /* values that share a scale; blocks run across rows */
    NB_NF4_GROUP_BLOCKS = 256, /* scales that share a scale of their own */
};

/* The value of each 4-bit code, ascending. */
extern const float nb_nf4_levels[16];

/* [rows, cols], row-major and without gaps. A linear weight is [out, in]; a vector is one row. */
typedef struct {
    nb_weight_format format;
    int64_t rows, cols;
    const void *values; /* NF4: two codes a byte, the first in the high half */

    /* NF4 only. */
    const uint8_t *scale_codes; /* [blocks], indices into scale_levels */
    const float *scale_levels;  /* [256] */
    const float *group_scales;  /* [groups] */
    float scale_offset;
} nb_weight;

/* Value i of an NF4 weight is nb_nf4_levels[code i] * nb_nf4_block_scale(i / 64). The product and
 * the sum here round separately: a fused multiply-add would change about one weight in twelve. */
static inline float nb_nf4_block_scale(const nb_weight *w, int64_t block)
{
    return w->scale_levels[w->scale_codes[block]] * w->group_scales[block / NB_NF4_GROUP_BLOCKS] +
           w->scale_offset;
}

/* out[count] = the values from flat index `first` on. The definition that fast paths must equal. */
void nb_weight_decode(float *out, const nb_weight *w, int64_t first, int64_t count);
