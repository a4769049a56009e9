/* Single values, for all the plain kernels. */
#pragma once

#include <math.h>

#include "tensor/forest.h"
#include "tensor/weight.h"

static inline double weight_at(const nb_weight *w, int64_t row, int64_t col)
{
    float value;
    nb_weight_decode(&value, w, row * w->cols + col, 1);
    return value;
}

static inline double sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

/* By a search of its own, so that a twin shares none with the kernel that it checks. */
static inline nb_limb limb_of(const nb_forest *forest, int64_t row)
{
    nb_limb limb = nb_limb_at(forest, 0);
    for (int64_t next = 1; limb.first_row + limb.row_count <= row; next++)
        limb = nb_limb_at(forest, next);
    return limb;
}
