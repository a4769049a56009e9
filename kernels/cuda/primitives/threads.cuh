/* How threads share a matrix, and how they combine their results in a fixed order. */
#pragma once

#include "kernels/cuda/primitives/vector.cuh"

namespace nb
{

constexpr int WARP_LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffU;

struct launch_geometry {
    dim3 grid, block;
    size_t shared_bytes = 0;
};

/* Whole warps, enough for a thread an item, but at most `limit` threads. */
inline unsigned thread_count_for(int64_t item_count, int limit)
{
    return static_cast<unsigned>(NB_MIN(NB_ROUND_UP(NB_MAX(item_count, 1), WARP_LANES), limit));
}

/* Only a grid's x is used for sizes that grow, as its y and z end at 65,535. */
inline dim3 grid_of(int64_t block_count)
{
    NB_ASSERT(block_count <= INT32_MAX);
    return static_cast<unsigned>(block_count);
}

/* -- A thread for each vector of a matrix -- */

struct vector_grid {
    static constexpr int MAX_THREADS = 256;

    int64_t rows, cols;
    unsigned thread_count, blocks_per_row;

    vector_grid(int64_t row_count, int64_t col_count)
        : rows(row_count), cols(col_count),
          thread_count(thread_count_for(cols / VECTOR_VALUES, MAX_THREADS)),
          blocks_per_row(static_cast<unsigned>(NB_CEIL_DIV(cols / VECTOR_VALUES, thread_count)))
    {
    }
    launch_geometry geometry() const
    {
        return {grid_of(rows * blocks_per_row), thread_count};
    }

    __device__ int64_t row() const
    {
        return blockIdx.x / blocks_per_row;
    }
    /* Of this thread's first value. The last block of a row may reach past `cols`. */
    __device__ int64_t col() const
    {
        return (int64_t{blockIdx.x % blocks_per_row} * blockDim.x + threadIdx.x) * VECTOR_VALUES;
    }
};

/* -- A block for each row -- */

/* With the shared memory that block_reduce needs. */
inline launch_geometry block_per_row(int64_t rows, int64_t cols, int max_threads)
{
    return {grid_of(rows), thread_count_for(cols / VECTOR_VALUES, max_threads),
            WARP_LANES * sizeof(float)};
}

__device__ __forceinline__ int64_t first_col()
{
    return int64_t{threadIdx.x} * VECTOR_VALUES;
}

__device__ __forceinline__ int64_t col_step()
{
    return int64_t{blockDim.x} * VECTOR_VALUES;
}

/* For a value that all lanes have. The compiler then knows it, and may keep just one copy. */
__device__ __forceinline__ int as_uniform(int value)
{
    return __shfl_sync(ALL_LANES, value, 0);
}

/* -- Reductions. Every thread takes part, and every thread gets the result. -- */

struct sum_of {
    __device__ float operator()(float a, float b) const
    {
        return a + b;
    }
};

struct max_of {
    __device__ float operator()(float a, float b) const
    {
        return fmaxf(a, b);
    }
};

/* Within each run of `lane_count` lanes, a power of two. */
template <class Combine>
__device__ __forceinline__ float lane_reduce(Combine combine, float value, int lane_count)
{
    for (int distance = lane_count / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

template <class Combine> __device__ __forceinline__ float block_reduce(Combine combine, float value)
{
    float *of_warp = static_cast<float *>(shared_memory());
    value = lane_reduce(combine, value, WARP_LANES);
    if (threadIdx.x % WARP_LANES == 0)
        of_warp[threadIdx.x / WARP_LANES] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP_LANES; warp++)
        value = combine(value, of_warp[warp]);
    __syncthreads(); /* before the next reduction overwrites them */
    return value;
}

} // namespace nb
