/* A kernel around each wrapper of ptx.cuh and ptx_sm90.cuh, or, given WITH_CUTE, around CuTe's. No
 * emulator executes the wrappers, so check.sh demands the same machine code from both. */
#include <cute/tensor.hpp>

#include "kernels/cuda/primitives/ptx_sm90.cuh"

#ifdef WITH_CUTE
#define EITHER(ours, theirs) cute::theirs
#else
#define EITHER(ours, theirs) ours
#endif

using cute::uint128_t;

static __device__ uint128_t *own_row()
{
    return static_cast<uint128_t *>(shared_memory()) + threadIdx.x;
}

extern "C" __global__ void use_mma(float4 *out, const uint4 *as, const uint2 *bs)
{
    uint4 x = as[threadIdx.x];
    uint2 y = bs[threadIdx.x];
    float4 z = out[threadIdx.x];
    uint32_t a[] = {x.x, x.y, x.z, x.w}, b[] = {y.x, y.y};
    float c[] = {z.x, z.y, z.z, z.w};
    EITHER(mma(c, a, b),
           SM80_16x8x16_F32BF16BF16F32_TN::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0],
                                               b[1], c[0], c[1], c[2], c[3]));
    out[threadIdx.x] = {c[0], c[1], c[2], c[3]};
}

extern "C" __global__ void use_ldmatrix(uint4 *out)
{
    uint32_t r[4];
    EITHER(ldmatrix(r, own_row()), SM75_U32x4_LDSM_N::copy(*own_row(), r[0], r[1], r[2], r[3]));
    out[threadIdx.x] = {r[0], r[1], r[2], r[3]};
}

extern "C" __global__ void use_ldmatrix_trans(uint4 *out)
{
    uint32_t r[4];
    EITHER(ldmatrix_trans(r, own_row()),
           SM75_U16x8_LDSM_T::copy(*own_row(), r[0], r[1], r[2], r[3]));
    out[threadIdx.x] = {r[0], r[1], r[2], r[3]};
}

extern "C" __global__ void use_cp_async(const uint128_t *from, bool inside)
{
    uint128_t *to = own_row();
    EITHER(cp_async(to, from, inside),
           SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint128_t>::copy(*from, *to, inside));
    EITHER(cp_async_commit(), cp_async_fence());
    EITHER(cp_async_wait<1>(), cp_async_wait<1>());
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
using cute::GMMA::Major;
#define SUMS_8(i) c[i], c[i + 1], c[i + 2], c[i + 3], c[i + 4], c[i + 5], c[i + 6], c[i + 7]
#define SUMS_32 SUMS_8(0), SUMS_8(8), SUMS_8(16), SUMS_8(24)
#define THEIRS(name, ...) SM90::GMMA::MMA_64x##name<Major::K, __VA_ARGS__>::fma

/* Stores the sums of start(c). */
template <class Start> __device__ void multiply(float (*out)[32], Start start)
{
    float c[32];
    memcpy(c, out[threadIdx.x], sizeof c);
    for (float &sum : c)
        pin_register(sum);
    EITHER(publish_to_wgmma(), tma_store_fence());
    EITHER(wgmma_fence(), warpgroup_arrive());
    start(c);
    EITHER(wgmma_commit(), warpgroup_commit_batch());
    EITHER(wgmma_wait<0>(), warpgroup_wait<0>());
    for (float &sum : c)
        pin_register(sum);
    memcpy(out[threadIdx.x], c, sizeof c);
}

extern "C" __global__ void use_wgmma(float (*out)[32], const uint32_t *own, uint64_t a, uint64_t b)
{
    multiply(out, [&](float *c) {
        EITHER((wgmma<64, false>(c, a, b)),
               THEIRS(64x16_F32BF16BF16_SS, Major::K)(a, b, SUMS_32, cute::GMMA::ScaleOut::Zero));
    });
    multiply(out, [&](float *c) {
        EITHER((wgmma<32, true>(c, a, b)),
               THEIRS(32x16_F32BF16BF16_SS, Major::K)(a, b, SUMS_8(0), SUMS_8(8)));
    });
    multiply(out, [&](float *c) {
        EITHER((wgmma_from_registers<true, false>(c, own, b)),
               THEIRS(64x16_F32BF16BF16_RS, Major::K)(own[0], own[1], own[2], own[3], b, SUMS_32));
    });
    multiply(out, [&](float *c) {
        EITHER((wgmma_from_registers<true, true>(c, own, b)),
               THEIRS(64x16_F32BF16BF16_RS, Major::MN)(own[0], own[1], own[2], own[3], b, SUMS_32));
    });
}
#endif
