/* The C headers that the back end implements or uses, with C linkage. */
#pragma once

/* First, because the C++ versions of these declare templates. */
#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>

extern "C" {
#include "base/clock.h"
#include "kernels/cuda_delta_footprint.h"
#include "kernels/cuda_experts_footprint.h"
#include "kernels/cuda_footprint.h"
#include "kernels/cuda_module.h"
#include "kernels/dropout.h"
#include "kernels/fp8.h"
#include "kernels/nvidia_library.h"
#include "tensor/fixed_point.h"
}
