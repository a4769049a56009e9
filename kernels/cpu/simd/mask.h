/* Dropout, a vector at a time. */
#pragma once

#include "kernels/cpu/simd/vector.h"
#include "kernels/dropout.h"

/* What dropout multiplies LANES features by: the same hash as nb_dropout_keeps. */
INLINE vec mask_factors(nb_mask mask, uint64_t row_key, int64_t first_feature)
{
    uvec z = (uint32_t)row_key + (uint32_t)first_feature * 0x9e3779b9U +
             (uvec)lane_numbers() * 0x9e3779b9U;
    z = (z ^ (z >> 16)) * 0x85ebca6bU + (uint32_t)(row_key >> 32);
    z = (z ^ (z >> 13)) * 0xc2b2ae35U;
    return choose((z ^ (z >> 16)) >= mask.threshold, splat(mask.kept_scale), splat(0));
}

/* y = x under the mask, or y += it. */
INLINE void apply_mask(float *y, bool add, const float *x, int64_t count, nb_mask mask,
                       int64_t token, int64_t first_feature)
{
    uint64_t row_key = nb_dropout_row_key(mask.token_keys[token], mask.site);
    for (int64_t i = 0; i < count; i += LANES) {
        vec kept = load_up_to(x + i, count - i) * mask_factors(mask, row_key, first_feature + i);
        store_up_to(y + i, add ? load_up_to(y + i, count - i) + kept : kept, count - i);
    }
}

static void add_masked(float *y, const float *x, int64_t count, const nb_mask *mask, int64_t token,
                       int64_t first_feature)
{
    apply_mask(y, true, x, count, *mask, token, first_feature);
}
