/* Any processor: vectors of 4 floats, which the compiler maps to its baseline. */
enum { LANES = 4, TILE_ROWS = 6, TILE_VECTORS = 2 };

#include "kernels/cpu/simd/generic.h"

const nb_routines nb_portable_routines = {
    GENERIC_ROUTINES,
    .blocking.slice_depth = 384,
    .blocking.block_cols = 128,
};

INLINE vec splat(float value)
{
    return (vec){value, value, value, value};
}

INLINE vec multiply_add(vec a, vec b, vec c)
{
    return a * b + c;
}

INLINE vec maximum(vec a, vec b)
{
    return choose(a > b, a, b);
}

INLINE vec load_first(const float *from, int64_t count)
{
    return (vec){from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}

INLINE void store_first(float *to, vec values, int64_t count)
{
    to[0] = values[0];
    if (count > 1)
        to[1] = values[1];
    if (count > 2)
        to[2] = values[2];
}

INLINE vec load_bf16(const uint16_t *from)
{
    return (vec)((uvec){from[0], from[1], from[2], from[3]} << 16);
}

INLINE vec load_f16(const uint16_t *from)
{
    return (vec){nb_f16_to_float(from[0]), nb_f16_to_float(from[1]), nb_f16_to_float(from[2]),
                 nb_f16_to_float(from[3])};
}

INLINE uvec load_codes(const uint8_t *pairs)
{
    return (uvec){pairs[0] / 16U, pairs[0], pairs[1] / 16U, pairs[1]};
}

INLINE vec look_up_levels(uvec codes)
{
    return (vec){nb_nf4_levels[codes[0] & 15], nb_nf4_levels[codes[1] & 15],
                 nb_nf4_levels[codes[2] & 15], nb_nf4_levels[codes[3] & 15]};
}

INLINE void transpose_square(vec rows[LANES])
{
    vec a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    UNROLLED
    for (int i = 0; i < LANES; i++)
        rows[i] = (vec){a[i], b[i], c[i], d[i]};
}
