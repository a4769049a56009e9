/* Weights that are stored as plain floating-point numbers: F32, BF16 or F16. */
#pragma once

#include <string.h>

#include "base/macros.h"
#include "model/formats/safetensors.h"
#include "tensor/weight.h"

static inline size_t nb_float_size(nb_weight_format format)
{
    return format == NB_WEIGHT_F32 ? 4 : 2;
}

/* Refuses a tensor of any other type. */
bool nb_float_format_of(nb_weight_format *format, const nb_stored_tensor *tensor, nb_error *err);

/* out[count] = values[count], exactly. Returns false if one of them is infinite or NaN. */
bool nb_widen_finite(float *out, const void *values, nb_weight_format format, int64_t count);
/* The same from a tensor's value `first` on, refusing it by name. */
bool nb_read_finite(float *out, const nb_stored_tensor *tensor, nb_weight_format format,
                    int64_t first, int64_t count, nb_error *err);
bool nb_fail_not_finite(const nb_stored_tensor *tensor, nb_error *err);

/* Copies `count` items of `size_bytes` each, which lie so many bytes apart. */
static inline void nb_copy_strided(uint8_t *to, size_t to_stride, const uint8_t *from,
                                   size_t from_stride, size_t count, size_t size_bytes)
{
    for (size_t i = 0; i < count; i++) {
        if (size_bytes == sizeof(uint16_t)) /* a constant size spares a call for each value */
            memcpy(to + i * to_stride, from + i * from_stride, sizeof(uint16_t));
        else
            memcpy(to + i * to_stride, from + i * from_stride, size_bytes);
    }
}

/* Magnitudes order as their bits do, and an integer maximum vectorizes without -ffast-math. */
static inline float nb_largest_magnitude(const float *values, int64_t count)
{
    int32_t largest = 0;
    for (int64_t i = 0; i < count; i++)
        largest = NB_MAX(largest, (int32_t)(nb_float_bits(values[i]) & INT32_MAX));
    return nb_float_from_bits((uint32_t)largest);
}
