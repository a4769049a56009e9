/* From rows to the limbs of a forest, and back. */
#pragma once

#include "tensor/forest.h"

static inline int32_t nb_limb_end_row(nb_limb limb)
{
    return limb.first_row + limb.row_count;
}

/* The row after those of the limb and all its descendants. */
static inline int32_t nb_subtree_end_row(const nb_forest *forest, nb_limb limb)
{
    return nb_limb_end_row(nb_limb_at(forest, limb.end - 1));
}

static inline int32_t nb_limb_holding(const nb_forest *forest, int64_t row)
{
    int32_t low = 0, high = (int32_t)forest->limbs.rows;
    while (high - low > 1) {
        int32_t middle = (low + high) / 2;
        if (nb_limb_at(forest, middle).first_row <= row)
            low = middle;
        else
            high = middle;
    }
    return low;
}
