/* Eight values of a weight at a time, from each format. A whole block makes a decoder together. */
#pragma once

#include "kernels/cuda/primitives/threads.cuh"

namespace nb
{

/* A weight, as a kernel's argument. */
struct packed_weight {
    nb_weight w;
    float levels[16]; /* of the codes, if they have four bits */

    explicit packed_weight(const nb_weight &weight) : w(weight)
    {
        memcpy(levels, w.format == NB_WEIGHT_MXFP4 ? nb_mxfp4_levels : nb_nf4_levels,
               sizeof levels);
    }

    /* In shared memory they lie one to a bank, whereas constant memory serves a warp one address at
     * a time. A barrier must follow. */
    __device__ void share_levels(float *to) const
    {
        if (threadIdx.x == 0) {
#pragma unroll
            for (unsigned code = 0; code < NB_COUNT(levels); code++)
                to[code] = levels[code];
        }
    }
};

/* A decoder's shared memory follows that of block_reduce. */
constexpr size_t DECODER_SHARED_BYTES = WARP_LANES * sizeof(float) + sizeof nb_nf4_levels;

struct unquantized_decoder {
    __device__ explicit unquantized_decoder(const packed_weight &)
    {
    }
    __device__ float8 operator()(const nb_weight &w, int64_t row, int64_t col) const
    {
        return load(w, row * w.cols + col);
    }
};

struct fp8_decoder {
    __device__ explicit fp8_decoder(const packed_weight &)
    {
    }

    /* As nb_fp8_to_float. */
    __device__ static float8 values_of(uint64_t codes)
    {
        float8 x;
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++) {
            auto half = static_cast<uint16_t>(static_cast<int8_t>(codes >> 8 * i) * 128 & 0xbf80);
            x[i] = __half2float(__half_raw{half}) * 256;
        }
        return x;
    }

    /* As nb_fp8_row_scales. Rows and columns fit 32 bits, in which division is far cheaper. */
    __device__ static const float *row_scales(const nb_weight &w, int64_t row)
    {
        uint64_t row_blocks =
            NB_CEIL_DIV(static_cast<uint32_t>(w.cols), static_cast<uint32_t>(w.block.cols));
        return w.scales +
               static_cast<uint32_t>(row) / static_cast<uint32_t>(w.block.rows) * row_blocks;
    }

    __device__ float8 operator()(const nb_weight &w, int64_t row, int64_t col) const
    {
        auto block_cols = static_cast<uint32_t>(w.block.cols), first = static_cast<uint32_t>(col);
        const float *scales = row_scales(w, row);
        float8 x = values_of(
            static_cast<const uint64_t *>(w.values)[(row * w.cols + col) / VECTOR_VALUES]);
        if (block_cols % VECTOR_VALUES == 0) {
            float scale = scales[first / block_cols];
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++)
                x[i] *= scale;
        } else {
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++)
                x[i] *= scales[(first + static_cast<uint32_t>(i)) / block_cols];
        }
        return x;
    }
};

/* As nb_nf4_block_scale. The intrinsics keep the product and the sum from being fused. */
__device__ __forceinline__ float double_quantized_scale(const nb_weight &w, uint32_t scale_code,
                                                        float group_scale)
{
    return __fadd_rn(__fmul_rn(w.scale_levels[scale_code], group_scale), w.scale_offset);
}

template <bool is_double_quantized> struct nf4_decoder {
    float *levels;

    __device__ explicit nf4_decoder(const packed_weight &packed)
        : levels(static_cast<float *>(shared_memory()) + WARP_LANES)
    {
        packed.share_levels(levels);
        __syncthreads();
    }

    __device__ static float block_scale(const nb_weight &w, uint64_t block)
    {
        if (!is_double_quantized)
            return w.scales[block];
        return double_quantized_scale(w, w.scale_codes[block],
                                      w.group_scales[block / NB_NF4_GROUP_BLOCKS]);
    }

    __device__ float8 operator()(const nb_weight &w, int64_t row, int64_t col) const
    {
        auto index = static_cast<uint64_t>(row * w.cols + col);
        uint32_t codes = static_cast<const uint32_t *>(w.values)[index / VECTOR_VALUES];
        bool has_short_blocks = !is_double_quantized && w.has_short_blocks;
        float scale = block_scale(w, (has_short_blocks ? 2 * index : index) / NB_NF4_BLOCK_VALUES);
        float8 x;
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            x[i] = levels[codes >> 4 * (i ^ 1) & 15] * scale; /* a byte's high half comes first */
        return x;
    }
};

template <class Decoder> struct decoder_tag {
    using type = Decoder;
};

/* Returns pick(tag) for the weight's decoder, such as the instance of a kernel. */
template <class Pick> auto for_format(const nb_weight &w, Pick pick)
{
    if (w.format == NB_WEIGHT_NF4)
        return w.scales ? pick(decoder_tag<nf4_decoder<false>>())
                        : pick(decoder_tag<nf4_decoder<true>>());
    return w.format == NB_WEIGHT_FP8 ? pick(decoder_tag<fp8_decoder>())
                                     : pick(decoder_tag<unquantized_decoder>());
}

} // namespace nb
