/* The exact sum of gradients. Each value has one thread, so it needs no atomics. */
#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/threads.cuh"

namespace nb
{
namespace
{

constexpr int ACCUMULATE_THREADS = 256;

__global__ void accumulate_kernel(int64_t *sum, int32_t *fault, const float *gradient,
                                  int64_t count, float limit)
{
    int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (i >= count)
        return;
    int64_t total = sum[i];
    float value = gradient[i];
    if (fabsf(value) < limit)
        sum[i] = total + __float2ll_rn(value * NB_GRADIENT_SCALE);
    else
        *fault = 1; /* threads that race here all write the same */
}

} // namespace

void accumulate(nb_stream *s, nb_tensor sum, nb_tensor fault, nb_tensor gradient, float limit)
{
    enqueue(s, "accumulate", accumulate_kernel,
            {grid_of(NB_CEIL_DIV(gradient.cols, ACCUMULATE_THREADS)), ACCUMULATE_THREADS},
            static_cast<int64_t *>(sum.data), static_cast<int32_t *>(fault.data),
            static_cast<const float *>(gradient.data), gradient.cols, limit);
}

} // namespace nb
