#include "model/formats/floats.h"

#include <string.h>

#include "base/tensor.h"

bool nb_float_format_of(nb_weight_format *format, const nb_stored_tensor *tensor, nb_error *err)
{
    if (strcmp(tensor->dtype, "F32") == 0)
        *format = NB_WEIGHT_F32;
    else if (strcmp(tensor->dtype, "BF16") == 0)
        *format = NB_WEIGHT_BF16;
    else if (strcmp(tensor->dtype, "F16") == 0)
        *format = NB_WEIGHT_F16;
    else
        return nb_fail(err, "%s stores %s as %s; use weights in BF16, F16 or F32",
                       tensor->file->path, tensor->name, tensor->dtype);
    return true;
}

bool nb_widen_finite(float *out, const void *values, nb_weight_format format, int64_t count)
{
    enum { EXPONENT = 0x7f800000 };
    nb_weight_decode(out, &(nb_weight){.format = format, .values = values}, 0, count);
    /* No early exit, so that the loop vectorizes. */
    int not_finite = 0;
    for (int64_t i = 0; i < count; i++)
        not_finite |= (nb_float_bits(out[i]) & EXPONENT) == EXPONENT;
    return !not_finite;
}
