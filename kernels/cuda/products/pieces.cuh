/* A quantized weight, 32 values of one scale at a time. Fetching a piece only starts its loads, so
 * a product can do a step's arithmetic before it decodes what has arrived. */
#pragma once

#include "kernels/cuda/products/decoders.cuh"

namespace nb
{

constexpr int PIECE_VALUES = 32, PIECE_VECTORS = PIECE_VALUES / VECTOR_VALUES;
static_assert(PIECE_VALUES == NB_MXFP4_BLOCK_VALUES && PIECE_VALUES == NB_NF4_SHORT_BLOCK_VALUES);

inline bool is_in_pieces(const nb_weight &w)
{
    return nb_is_quantized(w.format) &&
           (w.format != NB_WEIGHT_FP8 || w.block.cols % PIECE_VALUES == 0);
}

struct piece {
    uint4 codes, more_codes; /* only FP8 has more */
    uint32_t scale_code;
    float scale; /* of the group, if the block's is quantized */

    __device__ __forceinline__ void fetch(const nb_weight &w, int64_t row, int col)
    {
        const auto index = static_cast<uint64_t>(row * w.cols + col) / PIECE_VALUES;
        const auto *all_codes = static_cast<const uint4 *>(w.values);
        if (w.format == NB_WEIGHT_FP8) {
            codes = all_codes[2 * index];
            more_codes = all_codes[2 * index + 1];
            scale = fp8_decoder::row_scales(
                w, row)[static_cast<uint32_t>(col) / static_cast<uint32_t>(w.block.cols)];
            return;
        }
        codes = all_codes[index];
        const uint64_t block =
            w.format == NB_WEIGHT_MXFP4 || w.has_short_blocks ? index : index / 2;
        if (w.scales) {
            scale = w.scales[block];
            return;
        }
        scale_code = w.scale_codes[block];
        if (w.format == NB_WEIGHT_NF4)
            scale = w.group_scales[block / NB_NF4_GROUP_BLOCKS];
    }

    /* to[PIECE_VECTORS] = the values of nb_weight_decode, rounded to bf16. */
    __device__ __forceinline__ void decode(uint4 *to, const nb_weight &w, const float *levels) const
    {
        if (w.format == NB_WEIGHT_FP8)
            decode_fp8(to);
        else
            decode_nibbles(to, w, levels);
    }

  private:
    __device__ __forceinline__ void decode_fp8(uint4 *to) const
    {
        const uint32_t words[] = {codes.x,      codes.y,      codes.z,      codes.w,
                                  more_codes.x, more_codes.y, more_codes.z, more_codes.w};
#pragma unroll
        for (int v = 0; v < PIECE_VECTORS; v++) {
            float8 x = fp8_decoder::values_of(uint64_t{words[2 * v + 1]} << 32 | words[2 * v]);
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++)
                x[i] *= scale;
            to[v] = narrow(x);
        }
    }

    __device__ __forceinline__ void decode_nibbles(uint4 *to, const nb_weight &w,
                                                   const float *levels) const
    {
        const bool is_nf4 = w.format == NB_WEIGHT_NF4;
        float block_scale = scale;
        if (!w.scales)
            block_scale = is_nf4 ? double_quantized_scale(w, scale_code, scale)
                                 : __uint_as_float(scale_code << 23);
        const int first_shift = is_nf4 ? 4 : 0;
        const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
        /* All levels are read before any store, which the compiler must fear could change one. */
        uint4 vectors[PIECE_VECTORS];
#pragma unroll
        for (int v = 0; v < PIECE_VECTORS; v++) {
            /* Each byte's first code, and each byte's second. */
            const uint32_t spread[] = {words[v] >> first_shift & 0x0f0f0f0fU,
                                       words[v] >> (4 - first_shift) & 0x0f0f0f0fU};
            float8 x;
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++)
                x[i] = levels[spread[i % 2] >> i / 2 * 8 & 0xff] * block_scale;
            vectors[v] = narrow(x);
        }
#pragma unroll
        for (int v = 0; v < PIECE_VECTORS; v++)
            to[v] = vectors[v];
    }
};

} // namespace nb
