/* A warp makes 32 x 32 values of the output. */
#include "kernels/cuda/products/addends.cuh"

#include "kernels/cuda/products/addend_terms.cuh"

namespace nb
{
namespace
{

constexpr int ROW_TILES = 2; /* of 16 x 8 */
constexpr int WARP_ROWS = 16 * ROW_TILES, WARP_COLS = 8 * COL_TILES;
constexpr int LANE_ROWS = WARP_ROWS / 8;            /* g, g + 8 and so on, a vector in each */
constexpr int ADDENDS_MAX_THREADS = 4 * WARP_LANES; /* warps side by side */

/* Adds the lane's vectors of x, which has whole ones, each times scale(row). */
template <class Scale>
__device__ __forceinline__ void add_tensor(float8 (&sums)[LANE_ROWS], const nb_tensor &x,
                                           const lane_place &lane, Scale scale)
{
#pragma unroll
    for (int i = 0; i < LANE_ROWS; i++) {
        bool is_inside = lane.row(i) < x.rows && lane.col() < x.cols;
        uint4 bits = is_inside ? load_bits(at<bf16>(x, lane.row(i), lane.col())) : uint4{};
        add_scaled(sums[i], scale(NB_MIN(lane.row(i), x.rows - 1)), widen(bits));
    }
}

/* -- What becomes of a vector of sums. Each says whether those include a bf16 y. -- */

struct to_bf16 {
    bool adds_y;

    __device__ void operator()(const nb_tensor &y, int64_t row, int64_t col, const float8 &x) const
    {
        store(at<bf16>(y, row, col), x);
    }
};

/* Its rows may end within a vector. */
struct to_fp32 {
    static constexpr bool adds_y = false;
    output mode;

    __device__ void operator()(const nb_tensor &y, int64_t row, int64_t col, const float8 &x) const
    {
        float *values = at<float>(y, row, col);
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++) {
            if (col + i < y.cols)
                values[i] = mode == output::add ? values[i] + x[i] : x[i];
        }
    }
};

struct through_glu {
    static constexpr bool adds_y = true;
    glu_gradients out;
    glu_inputs in;

    __device__ void operator()(const nb_tensor &, int64_t row, int64_t col, const float8 &x) const
    {
        out.store_at(in, row, col, x);
    }
};

template <class Finish>
__global__ void __launch_bounds__(ADDENDS_MAX_THREADS)
    addends_kernel(nb_tensor y, const addends a, const Finish finish, unsigned blocks_across)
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
        add_tensor(sums, a.residual, lane, [](int64_t) { return 1.0F; });
    if (finish.adds_y)
        add_tensor(sums, y, lane, [&](int64_t row) { return scale_of(a.scales_of_y, row); });
    for (int i = 0; i < a.term_count; i++)
        add_term(sums, a.scale, a.terms[i], lane);

#pragma unroll
    for (int i = 0; i < LANE_ROWS; i++) {
        if (lane.row(i) < y.rows && lane.col() < y.cols)
            finish(y, lane.row(i), lane.col(), sums[i]);
    }
}

template <class Finish>
void enqueue_addends(nb_stream *s, nb_tensor y, const addends &a, Finish finish)
{
    assert_unquantized(a.bias);
    if (!require_vectors(s, "linear", {y.dtype == NB_F32 ? nb_tensor{} : y, a.residual}))
        return;
    int64_t warps_across = NB_CEIL_DIV(y.cols, WARP_COLS);
    unsigned thread_count = thread_count_for(warps_across * WARP_LANES, ADDENDS_MAX_THREADS);
    auto blocks_across =
        static_cast<unsigned>(NB_CEIL_DIV(warps_across * WARP_LANES, thread_count));
    enqueue(s, "a linear's addends", addends_kernel<Finish>,
            {grid_of(NB_CEIL_DIV(y.rows, WARP_ROWS) * blocks_across), thread_count}, y, a, finish,
            blocks_across);
}

} // namespace

void write_addends(nb_stream *s, nb_tensor y, output mode, const addends &a)
{
    if (y.dtype == NB_F32)
        enqueue_addends(s, y, a, to_fp32{mode});
    else
        enqueue_addends(s, y, a, to_bf16{mode == output::add});
}

void add_through_glu(nb_stream *s, const glu_gradients &out, nb_tensor dy, const glu_inputs &in,
                     const addends &a)
{
    enqueue_addends(s, dy, a, through_glu{out, in});
}

} // namespace nb
