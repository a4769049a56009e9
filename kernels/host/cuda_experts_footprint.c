#include "kernels/cuda_experts_footprint.h"

size_t nb_cuda_experts_bytes(const nb_kernel_limits *limits)
{
    (void)limits;
    return 0;
}
