/* PTX that only sm_90 has. A warpgroup, which is four warps from a multiple of four on, starts
 * fp32 C[64, N] = A[64, 16] B[16, N], and goes on while the tensor cores read shared memory
 * themselves. Each warp has 16 rows of A and of C, as the fragments of ptx.cuh side by side.
 *
 * Without nvcc, the emulator supplies the same names. */
#pragma once

#include "kernels/cuda/primitives/ptx.cuh"

#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr bool COMPILES_WGMMA = true;
#define SM90_ASM(...) asm volatile(__VA_ARGS__)
#else
constexpr bool COMPILES_WGMMA = false;
#define SM90_ASM(...)
#endif

#ifdef __CUDACC__

/* Precedes a wgmma whose registers have been touched since the last one. */
__device__ __forceinline__ void wgmma_fence()
{
    SM90_ASM("wgmma.fence.sync.aligned;" :: : "memory");
}

/* Closes a group of products. */
__device__ __forceinline__ void wgmma_commit()
{
    SM90_ASM("wgmma.commit_group.sync.aligned;" :: : "memory");
}

/* Waits for all but the newest `Pending` groups. */
template <int Pending> __device__ __forceinline__ void wgmma_wait()
{
    SM90_ASM("wgmma.wait_group.sync.aligned %0;" : : "n"(Pending) : "memory");
}

/* Lets wgmma see what this thread has put in shared memory. A barrier must follow. */
__device__ __forceinline__ void publish_to_wgmma()
{
    SM90_ASM("fence.proxy.async.shared::cta;" :: : "memory");
}

/* Keeps the compiler from moving a use of the register past a fence or a wait. */
__device__ __forceinline__ void pin_register(float &x)
{
    asm volatile("" : "+f"(x) : : "memory");
}

__device__ __forceinline__ void pin_register(uint32_t &x)
{
    asm volatile("" : "+r"(x) : : "memory");
}

#define SUMS_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 \
    NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"

/* C = A B, or with `Adds`, C += A B. `a` and `b` describe A and B^T in shared memory. */
template <int N, bool Adds> __device__ __forceinline__ void wgmma(float *c, uint64_t a, uint64_t b)
{
    static_assert(N == 32 || N == 64);
    if constexpr (N == 32) {
        SM90_ASM("wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 "
                 "{" NAMES_16 "}, %16, %17, %18, 1, 1, 0, 0;" : SUMS_16(0) : "l"(a),
                 "l"(b), "n"(int{Adds}));
    } else {
        SM90_ASM("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
                 "{" NAMES_32 "}, %32, %33, %34, 1, 1, 0, 0;" : SUMS_16(0),
                 SUMS_16(16) : "l"(a), "l"(b), "n"(int{Adds}));
    }
}

/* The same for N = 64 and an A in registers. With `DescribesB`, `b` describes B itself. */
template <bool Adds, bool DescribesB>
__device__ __forceinline__ void wgmma_from_registers(float *c, const uint32_t a[4], uint64_t b)
{
    SM90_ASM("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
             "{" NAMES_32 "}, {%32, %33, %34, %35}, %36, %37, 1, 1, %38;" : SUMS_16(0),
             SUMS_16(16) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{Adds}),
             "n"(int{DescribesB}));
}

#undef SUMS_4
#undef SUMS_16
#undef NAMES_16
#undef NAMES_32

#endif
#undef SM90_ASM
