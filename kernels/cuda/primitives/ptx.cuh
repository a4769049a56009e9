/* PTX for every card, and the one launch in angle brackets. Without nvcc, the emulator supplies the
 * same names. Kernels use dynamic shared memory only, so that the emulator can watch it.
 *
 * Fragments. Lane = 4 g + t; i is a register and h its half, 0 being the low 16 bits.
 *
 *                                 row              column
 *   A 16 x 16 (m, k), 4 registers g + 8 (i % 2)    2 t + h + 8 (i / 2)
 *   B 16 x 8  (k, n), 2 registers 2 t + h + 8 i    g
 *   C 16 x 8  (m, n), 4 floats    g + 8 (i / 2)    2 t + i % 2 */
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <stdint.h>

#ifndef __CUDACC__
#include "emulator/intrinsics.h"
#else

/* The block's shared memory: the launch's shared_bytes, aligned to 1024. */
__device__ __forceinline__ void *shared_memory()
{
    extern __shared__ __align__(1024) unsigned char shared_bytes[];
    return shared_bytes;
}

__device__ __forceinline__ uint32_t shared_address(const void *pointer)
{
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/* The whole warp loads four 8 x 8 matrices M of 16-bit values. Lane l gives the 16-byte-aligned
 * shared address of row l % 8 of matrix l / 8, and r[i] receives M_i[g][2 t + h]. */
__device__ __forceinline__ void ldmatrix(uint32_t r[4], const void *row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* As ldmatrix, but r[i] receives M_i[2 t + h][g]. */
__device__ __forceinline__ void ldmatrix_trans(uint32_t r[4], const void *row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* The whole warp computes fp32 C += A B for bf16 A and B. */
__device__ __forceinline__ void mma(float c[4], const uint32_t a[4], const uint32_t b[2])
{
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/* Starts to copy 16 bytes from global to shared memory, both aligned to 16. Unless `inside`, it
 * reads nothing and writes zeros. */
__device__ __forceinline__ void cp_async(void *shared, const void *global, bool inside)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)),
                   "r"(inside ? 16 : 0)
                 : "memory");
}

/* Closes a group, which may be empty, of this thread's copies. */
__device__ __forceinline__ void cp_async_commit()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all but this thread's newest `Pending` groups. Other threads need a barrier as well. */
template <int Pending> __device__ __forceinline__ void cp_async_wait()
{
    asm volatile("cp.async.wait_group %0;" : : "n"(Pending) : "memory");
}

/* 2^x in one instruction, to 2 ulp. Results below 2^-126 become 0. */
__device__ __forceinline__ float exp2_approx(float x)
{
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* Enqueues kernel(arguments...) and returns the runtime's last error, which it clears. */
template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                   cudaStream_t stream, Arguments... arguments)
{
    kernel<<<grid, block, shared_bytes, stream>>>(arguments...);
    return cudaGetLastError();
}

#endif
