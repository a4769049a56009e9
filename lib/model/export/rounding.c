#include "model/export/rounding.h"

#include <math.h>

#include "model/formats/floats.h"

#define F16_LIMIT 65520.0F /* the least magnitude that rounds to infinity */

typedef struct {
    uint16_t scale;
    int8_t codes[NB_Q8_0_BLOCK_VALUES];
} q8_0_block;

nb_rounding nb_rounding_to(nb_weight_format format)
{
    return format == NB_WEIGHT_F32 ? NB_AS_F32 : format == NB_WEIGHT_F16 ? NB_AS_F16 : NB_AS_BF16;
}

const char *nb_rounding_name(nb_rounding rounding)
{
    static const char *const names[] = {[NB_AS_F32] = "float32",
                                        [NB_AS_BF16] = "bfloat16",
                                        [NB_AS_F16] = "float16",
                                        [NB_AS_Q8_0] = "q8_0"};
    return names[rounding];
}

size_t nb_rounded_bytes(nb_rounding rounding, int64_t value_count)
{
    if (rounding == NB_AS_Q8_0)
        return (size_t)value_count / NB_Q8_0_BLOCK_VALUES * sizeof(q8_0_block);
    return (size_t)value_count * (rounding == NB_AS_F32 ? sizeof(float) : sizeof(uint16_t));
}

/* To nearest even, for a value that rounds to a finite one. */
static inline uint16_t round_to_f16(float value)
{
    uint32_t bits = nb_float_bits(fabsf(value));
    /* A subnormal's unit, 2^-24, is the last place of 0.5, so that addition does the rounding. */
    uint32_t subnormal = nb_float_bits(fabsf(value) + 0.5F) - nb_float_bits(0.5F);
    uint32_t normal = (bits - (112U << 23) + 0xfffU + (bits >> 13 & 1)) >> 13;
    return (uint16_t)((nb_float_bits(value) >> 16 & 0x8000U) |
                      (fabsf(value) < 0x1p-14F ? subnormal : normal));
}

NB_ALSO_FOR("avx2")
static void round_to_q8_0(q8_0_block *blocks, const float *values, int64_t block_count)
{
    for (int64_t b = 0; b < block_count; b++, values += NB_Q8_0_BLOCK_VALUES) {
        float scale = nb_largest_magnitude(values, NB_Q8_0_BLOCK_VALUES) / INT8_MAX;
        float inverse = isnormal(scale) ? 1 / scale : 0;
        blocks[b].scale = round_to_f16(scale);
        for (int i = 0; i < NB_Q8_0_BLOCK_VALUES; i++) {
            /* roundf, in a form that vectorizes: the addend is the last float below a half. */
            float code = values[i] * inverse;
            blocks[b].codes[i] = (int8_t)(code + copysignf(0x1.fffffep-2F, code));
        }
    }
}

NB_ALSO_FOR("avx2")
static void round_to_halves(uint16_t *halves, nb_rounding rounding, const float *values,
                            int64_t count)
{
    for (int64_t i = 0; rounding == NB_AS_F16 && i < count; i++)
        halves[i] = round_to_f16(values[i]);
    for (int64_t i = 0; rounding == NB_AS_BF16 && i < count; i++)
        halves[i] = nb_bf16_from_float(values[i]);
}

bool nb_round(void *out, nb_rounding rounding, const float *values, int64_t count)
{
    static const float limits[] = {[NB_AS_F32] = INFINITY,
                                   [NB_AS_BF16] = 0x1.ffp127F,
                                   [NB_AS_F16] = F16_LIMIT,
                                   [NB_AS_Q8_0] = F16_LIMIT * INT8_MAX};
    if (!(nb_largest_magnitude(values, count) < limits[rounding]))
        return false;
    if (rounding == NB_AS_F32)
        memcpy(out, values, (size_t)count * sizeof *values);
    else if (rounding == NB_AS_Q8_0)
        round_to_q8_0(out, values, count / NB_Q8_0_BLOCK_VALUES);
    else
        round_to_halves(out, rounding, values, count);
    return true;
}

bool nb_fail_out_of_range(const char *name, nb_rounding rounding, bool is_adapted, nb_error *err)
{
    return nb_fail(err, "%s gets a value beyond the range of %s; %s", name,
                   nb_rounding_name(rounding),
                   is_adapted ? "the adapter has diverged, so use an earlier checkpoint"
                              : "check the model's weights");
}
