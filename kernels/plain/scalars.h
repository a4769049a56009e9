/* Single values in double, for all the plain kernels. */
#pragma once

#include <math.h>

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
