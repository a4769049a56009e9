/* The scratch memory of a mixture of experts on CUDA, as cuda_footprint.h has the rest. */
#pragma once

#include "kernels/cuda_footprint.h"

/* The most that it takes within the limits. */
size_t nb_cuda_experts_bytes(const nb_kernel_limits *limits);
