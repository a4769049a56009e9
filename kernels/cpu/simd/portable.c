/* Any processor: vectors of 4 floats, which the compiler maps to its baseline. */
enum { LANES = 4, TILE_ROWS = 6, TILE_VECTORS = 2, SLICE_WORDS = 384, BLOCK_COLS = 128 };

#include "kernels/cpu/simd/four_lanes.h"
#include "kernels/cpu/simd/generic.h"

const nb_routines nb_portable_routines[2] = {
    [NB_F32] = {FP32_ROUTINES}, [NB_BF16] = {BF16_ROUTINES}};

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

INLINE vec load_bf16(const uint16_t *from)
{
    return (vec)((uvec){from[0], from[1], from[2], from[3]} << 16);
}

INLINE vec load_f16(const uint16_t *from)
{
    return (vec){nb_f16_to_float(from[0]), nb_f16_to_float(from[1]), nb_f16_to_float(from[2]),
                 nb_f16_to_float(from[3])};
}

INLINE uvec load_codes(const uint8_t *pairs, uint32_t first_bit)
{
    uint32_t first = pairs[0], second = pairs[1], second_bit = 4 - first_bit;
    return (uvec){first >> first_bit, first >> second_bit, second >> first_bit,
                  second >> second_bit};
}

INLINE vec look_up_levels(uvec codes, nb_weight_format format)
{
    const float *levels = levels_of(format);
    return (vec){levels[codes[0] & 15], levels[codes[1] & 15], levels[codes[2] & 15],
                 levels[codes[3] & 15]};
}

INLINE void transpose_square(vec rows[LANES])
{
    vec a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    UNROLLED
    for (int i = 0; i < LANES; i++)
        rows[i] = (vec){a[i], b[i], c[i], d[i]};
}
