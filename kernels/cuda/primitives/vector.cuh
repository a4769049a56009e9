/* Eight values at a time: 16 bytes of bf16, the most that a thread can load or store at once. */
#pragma once

#include <cuda_fp16.h>

#include "kernels/cuda/contracts.cuh"
#include "kernels/cuda/primitives/ptx.cuh"

namespace nb
{

using bf16 = __nv_bfloat16;

constexpr int VECTOR_VALUES = NB_CUDA_VECTOR_VALUES;
constexpr int VECTOR_BYTES = 16;

struct float8 {
    float values[VECTOR_VALUES];

    __device__ float &operator[](int i)
    {
        return values[i];
    }
    __device__ float operator[](int i) const
    {
        return values[i];
    }
};

__device__ __forceinline__ void add_scaled(float8 &sum, float scale, const float8 &x)
{
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++)
        sum[i] += scale * x[i];
}

template <class T> __device__ __forceinline__ T *at(const nb_tensor &t, int64_t row, int64_t col)
{
    return static_cast<T *>(t.data) + row * t.stride + col;
}

/* -- Loads and stores, at addresses aligned to 16 bytes -- */

__device__ __forceinline__ uint4 load_bits(const void *from)
{
    return *static_cast<const uint4 *>(from);
}

/* From eight bf16 values. */
__device__ __forceinline__ float8 widen(uint4 bits)
{
    const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
    float8 x;
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++)
        x[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000U : pairs[i / 2] << 16);
    return x;
}

__device__ __forceinline__ float8 load(const bf16 *from)
{
    return widen(load_bits(from));
}

/* From eight fp16 values. */
__device__ __forceinline__ float8 widen_halves(uint4 bits)
{
    const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
    float8 x;
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++)
        x[i] = __half2float(__half_raw{static_cast<uint16_t>(pairs[i / 2] >> 16 * (i % 2))});
    return x;
}

__device__ __forceinline__ float8 load(const __half *from)
{
    return widen_halves(load_bits(from));
}

__device__ __forceinline__ float8 load(const float *from)
{
    float4 low = reinterpret_cast<const float4 *>(from)[0];
    float4 high = reinterpret_cast<const float4 *>(from)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

/* From value `first` on of a weight that is not quantized. */
__device__ __forceinline__ float8 load(const nb_weight &w, int64_t first)
{
    if (w.format == NB_WEIGHT_BF16)
        return load(static_cast<const bf16 *>(w.values) + first);
    if (w.format == NB_WEIGHT_F16)
        return load(static_cast<const __half *>(w.values) + first);
    return load(static_cast<const float *>(w.values) + first);
}

__device__ __forceinline__ uint32_t round_pair(float low, float high)
{
    __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t &>(pair);
}

/* To eight bf16 values, rounding to nearest, ties to even. */
__device__ __forceinline__ uint4 narrow(const float8 &x)
{
    return make_uint4(round_pair(x[0], x[1]), round_pair(x[2], x[3]), round_pair(x[4], x[5]),
                      round_pair(x[6], x[7]));
}

/* To global memory. The intrinsic is an ordinary store that stays whole: nvcc 13 often splits the
 * assignment of a uint4 into four. */
__device__ __forceinline__ void store_bits(void *to, uint4 bits)
{
    __stwb(static_cast<uint4 *>(to), bits);
}

__device__ __forceinline__ void store(bf16 *to, const float8 &x)
{
    store_bits(to, narrow(x));
}

__device__ __forceinline__ void store(float *to, const float8 &x)
{
    reinterpret_cast<float4 *>(to)[0] = {x[0], x[1], x[2], x[3]};
    reinterpret_cast<float4 *>(to)[1] = {x[4], x[5], x[6], x[7]};
}

__device__ __forceinline__ float dot(const float8 &a, const float8 &b)
{
    float sum = 0;
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++)
        sum += a[i] * b[i];
    return sum;
}

/* One value of a weight that is not quantized, or `otherwise` if the weight is absent. */
__device__ __forceinline__ float value_or(const nb_weight &w, int index, float otherwise)
{
    if (w.format == NB_WEIGHT_BF16)
        return __bfloat162float(static_cast<const bf16 *>(w.values)[index]);
    if (w.format == NB_WEIGHT_F16)
        return __half2float(static_cast<const __half *>(w.values)[index]);
    return w.format ? static_cast<const float *>(w.values)[index] : otherwise;
}

/* -- The host's side -- */

/* Whether each row is made of whole, aligned vectors. */
inline bool is_in_vectors(const nb_tensor &t)
{
    size_t stride_bytes = static_cast<size_t>(t.stride) * nb_dtype_size(t.dtype);
    return reinterpret_cast<uintptr_t>(t.data) % VECTOR_BYTES == 0 &&
           stride_bytes % VECTOR_BYTES == 0 && t.cols % VECTOR_VALUES == 0;
}

/* Norms and biases, which no model quantizes. */
inline void assert_unquantized(const nb_weight &w)
{
    NB_ASSERT(!nb_is_quantized(w.format));
}

} // namespace nb
