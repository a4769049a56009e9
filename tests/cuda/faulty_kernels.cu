/* Kernels with one fault each, to show that machine_code.py finds it. None is ever run. */
#include "kernels/cuda/primitives/ptx_sm90.cuh"

extern "C" {

__global__ void adds_floats_atomically(float *sum)
{
    atomicAdd(sum, 1.0F);
}

/* On sm_80 this is a loop around an integer compare-and-swap. */
__global__ void adds_bf16_atomically(__nv_bfloat16 *sum, __nv_bfloat16 value)
{
    atomicAdd(sum, value);
}

__global__ void reads_a_sum_too_early(float *y, uint64_t a, uint64_t b)
{
    float c[16];
    wgmma_fence();
    wgmma<32, false>(c, a, b);
    c[0] *= y[0];
    wgmma<32, true>(c, b, a);
    wgmma_commit();
    y[1] = c[1];
    wgmma_wait<0>();
    y[0] = c[0];
}

__global__ void keeps_an_array_in_memory(float *y, const int *indices)
{
    float bins[64] = {};
    for (int i = 0; i < indices[0]; i++)
        bins[indices[i] % 64] += 1;
    *y = bins[indices[1] % 64];
}

/* Its bounds leave it 32 registers, for 64 values that are all live at once. */
__global__ void __launch_bounds__(1024, 2) spills(volatile float *x)
{
    float values[64];
#pragma unroll
    for (int i = 0; i < 64; i++)
        values[i] = x[i];
#pragma unroll
    for (int i = 0; i < 64; i++)
        x[i] = values[63 - i];
}

__global__ void has_no_tensor_cores_or_wide_stores(float *y, const float *x)
{
    y[threadIdx.x] = x[threadIdx.x] * 2;
}
}
