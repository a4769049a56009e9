/* NEON on aarch64: 32 registers of 4 floats. */
#pragma once

#include <arm_neon.h>

enum { LANES = 4, TILE_ROWS = 6, TILE_VECTORS = 4, SLICE_WORDS = 768, BLOCK_COLS = 128 };

#include "kernels/cpu/simd/four_lanes.h"
#include "kernels/cpu/simd/generic.h"

INLINE vec splat(float value)
{
    return vdupq_n_f32(value);
}

INLINE vec multiply_add(vec a, vec b, vec c)
{
    return vfmaq_f32(c, a, b);
}

INLINE vec maximum(vec a, vec b)
{
    return vmaxq_f32(a, b);
}

INLINE vec load_bf16(const uint16_t *from)
{
    return (vec)vshll_n_u16(vld1_u16(from), 16);
}

INLINE vec load_f16(const uint16_t *from)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE uvec load_codes(const uint8_t *pairs, uint32_t first_bit)
{
    uint16_t word;
    memcpy(&word, pairs, sizeof word);
    return (uint32_t)word >> ((uvec){0, 4, 8, 12} ^ first_bit);
}

INLINE vec look_up_levels(uvec codes, nb_weight_format format)
{
    /* The table is looked up by bytes: level c is bytes 4 c to 4 c + 3. */
    uvec bytes = (codes & 15) * 0x04040404U + 0x03020100U;
    return (vec)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)levels_of(format)), (uint8x16_t)bytes);
}

INLINE void transpose_square(vec rows[LANES])
{
    vec low_02 = vzip1q_f32(rows[0], rows[2]), high_02 = vzip2q_f32(rows[0], rows[2]);
    vec low_13 = vzip1q_f32(rows[1], rows[3]), high_13 = vzip2q_f32(rows[1], rows[3]);
    rows[0] = vzip1q_f32(low_02, low_13);
    rows[1] = vzip2q_f32(low_02, low_13);
    rows[2] = vzip1q_f32(high_02, high_13);
    rows[3] = vzip2q_f32(high_02, high_13);
}
