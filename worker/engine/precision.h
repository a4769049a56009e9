/* Holds a job's --precision against what a back end computes in. */
#pragma once

#include "engine/backend.h"

static inline bool nb_check_precision(const nb_backend *backend, nb_precision wanted, nb_error *err)
{
    bool has_fp32 = backend->kernels->activation_dtype == NB_F32;
    if (wanted == NB_PRECISION_AUTO || wanted == (has_fp32 ? NB_PRECISION_FP32 : NB_PRECISION_BF16))
        return true;
    return nb_fail(err,
                   "this device (%s) computes in %s only; use --precision auto or another "
                   "--device",
                   backend->device_kind, has_fp32 ? "fp32" : "bf16");
}
