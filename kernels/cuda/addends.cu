/* A warp makes 32 x 32 values of the output, with the low-rank terms on the tensor cores. There is
 * so little arithmetic that the output's bytes set the pace, so fragments come straight from global
 * memory. Two freedoms make those loads and the stores wide. For lane 4 g + t:
 *
 * - A sum may take its terms in any order. So where mma expects k = 2 t, 2 t + 1, 2 t + 8 and
 *   2 t + 9, both factors supply 4 t to 4 t + 3: one load.
 * - A tile may stand for any eight columns. So column c of tile j stands for
 *   8 (c / 2) + 2 j + c % 2, and the four tiles leave a lane with 8 t to 8 t + 7: one vector. */
#include "kernels/cuda/addends.cuh"

#include "kernels/cuda/threads.cuh"

namespace nb
{
namespace
{

constexpr int ROW_TILES = 2, COL_TILES = 4; /* of 16 x 8 */
constexpr int WARP_ROWS = 16 * ROW_TILES, WARP_COLS = 8 * COL_TILES;
constexpr int LANE_ROWS = WARP_ROWS / 8;            /* g, g + 8 and so on, a vector in each */
constexpr int ADDENDS_MAX_THREADS = 4 * WARP_LANES; /* warps side by side */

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
__device__ __forceinline__ void multiply_step(float (&c)[ROW_TILES][COL_TILES][4],
                                              const low_rank_term &term, const lane_place &lane,
                                              int64_t first_rank)
{
    int64_t k = first_rank + 4 * lane.t;
    uint2 left[LANE_ROWS], right[COL_TILES];
#pragma unroll
    for (int i = 0; i < LANE_ROWS; i++)
        left[i] = load_quad(term.left, lane.row(i), k);
#pragma unroll
    for (int j = 0; j < COL_TILES; j++)
        right[j] = load_quad(term.right, lane.warp_col + 8 * (lane.g / 2) + 2 * j + lane.g % 2, k);
#pragma unroll
    for (int i = 0; i < ROW_TILES; i++) {
        const uint2 upper = left[2 * i], lower = left[2 * i + 1];
        const uint32_t a[] = {upper.x, lower.x, upper.y, lower.y};
#pragma unroll
        for (int j = 0; j < COL_TILES; j++) {
            const uint32_t b[] = {right[j].x, right[j].y};
            mma(c[i][j], a, b);
        }
    }
}

__device__ __forceinline__ void add_scaled(float8 &sum, float scale, const float8 &x)
{
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++)
        sum[i] += scale * x[i];
}

__device__ __forceinline__ void add_term(float8 (&sums)[LANE_ROWS], float scale,
                                         const low_rank_term &term, const lane_place &lane)
{
    float c[ROW_TILES][COL_TILES][4] = {};
    for (int64_t rank = 0; rank < term.left.cols; rank += RANK_MULTIPLE)
        multiply_step(c, term, lane, rank);
#pragma unroll
    for (int i = 0; i < LANE_ROWS; i++) {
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
    for (int i = 0; i < VECTOR_VALUES; i++) {
        int64_t col = NB_MIN(first + i, bias.cols - 1);
        if (bias.format == NB_WEIGHT_BF16)
            x[i] = __bfloat162float(static_cast<const bf16 *>(bias.values)[col]);
        else if (bias.format == NB_WEIGHT_F16)
            x[i] = __half2float(static_cast<const __half *>(bias.values)[col]);
        else
            x[i] = static_cast<const float *>(bias.values)[col];
    }
    return x;
}

/* Adds the lane's vectors of x, which has whole ones. */
__device__ __forceinline__ void add_tensor(float8 (&sums)[LANE_ROWS], const nb_tensor &x,
                                           const lane_place &lane)
{
#pragma unroll
    for (int i = 0; i < LANE_ROWS; i++) {
        bool is_inside = lane.row(i) < x.rows && lane.col() < x.cols;
        uint4 bits = is_inside ? load_bits(at<bf16>(x, lane.row(i), lane.col())) : uint4{};
        add_scaled(sums[i], 1, widen(bits));
    }
}

__device__ __forceinline__ void write_fp32(float *y, int64_t room, output mode, const float8 &x)
{
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++) {
        if (i < room)
            y[i] = mode == output::add ? y[i] + x[i] : x[i];
    }
}

template <nb_dtype Output>
__global__ void __launch_bounds__(ADDENDS_MAX_THREADS)
    addends_kernel(nb_tensor y, output mode, const addends a, unsigned blocks_across)
{
    int64_t warp_across =
        (int64_t{blockIdx.x % blocks_across} * blockDim.x + threadIdx.x) / WARP_LANES;
    int lane_index = static_cast<int>(threadIdx.x % WARP_LANES);
    const lane_place lane = {int64_t{blockIdx.x / blocks_across} * WARP_ROWS,
                             warp_across * WARP_COLS, lane_index / 4, lane_index % 4};
    if (lane.warp_col >= y.cols)
        return;

    float8 bias = a.bias.format ? load_bias(a.bias, lane.col()) : float8{};
    float8 sums[LANE_ROWS] = {bias, bias, bias, bias};
    if (a.residual.data)
        add_tensor(sums, a.residual, lane);
    if (Output == NB_BF16 && mode == output::add)
        add_tensor(sums, y, lane);
    for (int i = 0; i < a.term_count; i++)
        add_term(sums, a.scale, a.terms[i], lane);

#pragma unroll
    for (int i = 0; i < LANE_ROWS; i++) {
        if (lane.row(i) >= y.rows || lane.col() >= y.cols)
            continue;
        if (Output == NB_BF16)
            store(at<bf16>(y, lane.row(i), lane.col()), sums[i]);
        else
            write_fp32(at<float>(y, lane.row(i), lane.col()), y.cols - lane.col(), mode, sums[i]);
    }
}

} // namespace

void write_addends(nb_stream *s, nb_tensor y, output mode, const addends &a)
{
    bool is_fp32 = y.dtype == NB_F32;
    assert_unquantized(a.bias);
    if (!require_vectors(s, "linear", {is_fp32 ? nb_tensor{} : y, a.residual}))
        return;
    int64_t warps_across = NB_CEIL_DIV(y.cols, WARP_COLS);
    unsigned thread_count = thread_count_for(warps_across * WARP_LANES, ADDENDS_MAX_THREADS);
    auto blocks_across =
        static_cast<unsigned>(NB_CEIL_DIV(warps_across * WARP_LANES, thread_count));
    enqueue(s, "a linear's addends", is_fp32 ? addends_kernel<NB_F32> : addends_kernel<NB_BF16>,
            {grid_of(NB_CEIL_DIV(y.rows, WARP_ROWS) * blocks_across), thread_count}, y, mode, a,
            blocks_across);
}

} // namespace nb
