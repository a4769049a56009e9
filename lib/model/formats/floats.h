/* Weights that are stored as plain floating-point numbers: F32, BF16 or F16. */
#pragma once

#include "base/weight.h"
#include "model/formats/safetensors.h"

static inline size_t nb_float_size(nb_weight_format format)
{
    return format == NB_WEIGHT_F32 ? 4 : 2;
}

/* Refuses a tensor of any other type. */
bool nb_float_format_of(nb_weight_format *format, const nb_stored_tensor *tensor, nb_error *err);

/* out[count] = values[count], exactly. Returns false if one of them is infinite or NaN. */
bool nb_widen_finite(float *out, const void *values, nb_weight_format format, int64_t count);
