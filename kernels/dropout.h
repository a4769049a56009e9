/* The dropout mask, which every back end computes alike and none stores. A token's key stands for
 * the seed, step, example and position, so the mask does not depend on packing or on the fleet.
 * Kept inputs are scaled by 1 / (1 - probability). */
#pragma once

#include <stdbool.h>

#include "base/random.h"

static inline uint32_t nb_dropout_threshold(float probability)
{
    return (uint32_t)((double)probability * 0x1p32);
}

NB_HOST_DEVICE static inline uint64_t nb_dropout_row_key(int64_t token_key, uint32_t site)
{
    return nb_mix((uint64_t)token_key, site);
}

/* 32-bit arithmetic only, so that a loop over features vectorizes. */
NB_HOST_DEVICE static inline bool nb_dropout_keeps(uint64_t row_key, uint32_t feature,
                                                   uint32_t threshold)
{
    uint32_t z = (uint32_t)row_key + feature * 0x9e3779b9U;
    z = (z ^ (z >> 16)) * 0x85ebca6bU + (uint32_t)(row_key >> 32);
    z = (z ^ (z >> 13)) * 0xc2b2ae35U;
    return (z ^ (z >> 16)) >= threshold;
}
