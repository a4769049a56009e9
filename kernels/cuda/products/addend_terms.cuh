/* A warp's share of a linear's addends: some rows of 32 columns, with the low-rank terms on the
 * tensor cores. There is so little arithmetic that the output's bytes set the pace, so fragments
 * come straight from global memory. Two freedoms make those loads and the stores wide. For lane
 * 4 g + t:
 *
 * - A sum may take its terms in any order. So where mma expects k = 2 t, 2 t + 1, 2 t + 8 and
 *   2 t + 9, both factors supply 4 t to 4 t + 3: one load.
 * - A tile may stand for any eight columns. So column c of tile j stands for
 *   8 (c / 2) + 2 j + c % 2, and the four tiles leave a lane with 8 t to 8 t + 7: one vector. */
#pragma once

#include "kernels/cuda/primitives/threads.cuh"
#include "kernels/cuda/products/addends.cuh"

namespace nb
{

constexpr int COL_TILES = 4; /* of 16 x 8 */

/* Where a lane works. */
struct lane_place {
    int64_t warp_row, warp_col;
    int g, t;

    __device__ int64_t row(int i) const
    {
        return warp_row + g + 8 * i;
    }
    __device__ int64_t col() const
    {
        return warp_col + VECTOR_VALUES * t;
    }
};

/* Four adjacent values. A row past the end repeats the last, and its results are never stored. */
__device__ __forceinline__ uint2 load_quad(const nb_tensor &factor, int64_t row, int64_t col)
{
    return *reinterpret_cast<const uint2 *>(at<bf16>(factor, NB_MIN(row, factor.rows - 1), col));
}

/* c += the term's 16 ranks from `first_rank` on. */
template <int RowTiles>
__device__ __forceinline__ void multiply_step(float (&c)[RowTiles][COL_TILES][4],
                                              const low_rank_term &term, const lane_place &lane,
                                              int64_t first_rank)
{
    int64_t k = first_rank + 4 * lane.t;
    uint2 left[2 * RowTiles], right[COL_TILES];
#pragma unroll
    for (int i = 0; i < 2 * RowTiles; i++)
        left[i] = load_quad(term.left, lane.row(i), k);
#pragma unroll
    for (int j = 0; j < COL_TILES; j++)
        right[j] = load_quad(term.right, lane.warp_col + 8 * (lane.g / 2) + 2 * j + lane.g % 2, k);
#pragma unroll
    for (int i = 0; i < RowTiles; i++) {
        const uint2 upper = left[2 * i], lower = left[2 * i + 1];
        const uint32_t a[] = {upper.x, lower.x, upper.y, lower.y};
#pragma unroll
        for (int j = 0; j < COL_TILES; j++) {
            const uint32_t b[] = {right[j].x, right[j].y};
            mma(c[i][j], a, b);
        }
    }
}

/* For the lane's vectors in rows g, g + 8 and so on. */
template <int LaneRows>
__device__ __forceinline__ void add_term(float8 (&sums)[LaneRows], float scale,
                                         const low_rank_term &term, const lane_place &lane)
{
    float c[LaneRows / 2][COL_TILES][4] = {};
#pragma unroll 1 /* there are one or two steps as a rule, and more would cost registers */
    for (int64_t rank = 0; rank < term.left.cols; rank += NB_CUDA_RANK_MULTIPLE)
        multiply_step(c, term, lane, rank);
#pragma unroll
    for (int i = 0; i < LaneRows; i++) {
        float8 x;
#pragma unroll
        for (int n = 0; n < VECTOR_VALUES; n++)
            x[n] = c[i / 2][n / 2][2 * (i % 2) + n % 2];
        int64_t token = NB_MIN(lane.row(i), term.left.rows - 1);
        add_scaled(sums[i], scale, term.mask.apply(x, token, lane.col()));
    }
}

/* Value by value, as an fp32 output may end within a vector. */
__device__ __forceinline__ float8 load_bias(const nb_weight &bias, int64_t first)
{
    float8 x;
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++)
        x[i] = value_or(bias, static_cast<int>(NB_MIN(first + i, bias.cols - 1)), 0);
    return x;
}

/* What a row of a product, which exists, is yet to be multiplied by. */
__device__ __forceinline__ float scale_of(fp8_scales scales, int64_t row)
{
    return OFF_GRID_FACTOR * (scales.of_tokens ? scales.of_tokens[row] * *scales.of_weights : 1);
}

} // namespace nb
