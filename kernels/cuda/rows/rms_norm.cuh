/* RMSNorm of a row, from the sum of its squares. */
#pragma once

#include <cfloat>

#include "kernels/cuda/primitives/vector.cuh"

namespace nb
{

__device__ __forceinline__ float add_squares(float squares, const float8 &xs)
{
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++)
        squares += xs[i] * xs[i];
    return squares;
}

__device__ __forceinline__ float scale_for(float squares, int64_t count, float eps)
{
    return squares > FLT_MAX ? NAN : rsqrtf(squares / static_cast<float>(count) + eps);
}

__device__ __forceinline__ float8 load_norm_weights(const nb_weight &w, int64_t first)
{
    return w.format ? load(w, first) : float8{{1, 1, 1, 1, 1, 1, 1, 1}};
}

__device__ __forceinline__ float8 normed(float8 xs, const float8 &ws, float scale)
{
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++)
        xs[i] = ws[i] * (xs[i] * scale);
    return xs;
}

} // namespace nb
