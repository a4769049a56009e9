#pragma once

#include "kernels/cuda/primitives/vector.cuh"

namespace nb
{

__device__ __forceinline__ float dot(const float8 &a, const float8 &b)
{
    float sum = 0;
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++)
        sum += a[i] * b[i];
    return sum;
}

} // namespace nb
