#include "kernels/cuda_delta_footprint.h"

size_t nb_cuda_delta_bytes(const nb_kernel_limits *limits)
{
    (void)limits;
    return 0;
}
