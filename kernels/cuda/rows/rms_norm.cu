/* RMSNorm, a team of threads for each run of columns. Its second pass finds the run in the cache.
 */
#include "kernels/cuda/rows/rms_norm.cuh"

#include "kernels/cuda/primitives/threads.cuh"
#include "kernels/cuda/rows/operations.cuh"

namespace nb
{
namespace
{

constexpr int NORM_MAX_THREADS = 256;

/* What one thread reads: the columns start + i of a row, for i = first, first + step, ... < end. */
struct share {
    int64_t row, start;
    int first, step, end;

    __device__ bf16 *in(const nb_tensor &t, int i) const
    {
        return at<bf16>(t, row, start + i);
    }
};

/* For long rows. */
struct block_teams {
    launch_geometry geometry(const nb_tensor &x) const
    {
        return block_per_row(x.rows, x.cols, NORM_MAX_THREADS);
    }
    __device__ share own_share(const nb_tensor &, int width) const
    {
        return {blockIdx.x, 0, static_cast<int>(first_col()), static_cast<int>(col_step()), width};
    }
    __device__ float sum(float value) const
    {
        return block_reduce(sum_of(), value);
    }
};

/* For heads: a warp or a part of one, which needs no barrier. */
struct lane_teams {
    unsigned runs_per_row;
    int lane_count = 1; /* a power of two */

    lane_teams(const nb_tensor &x, const nb_weight &w)
        : runs_per_row(static_cast<unsigned>(x.cols / w.cols))
    {
        NB_ASSERT(x.rows * runs_per_row <= INT32_MAX);
        while (lane_count < WARP_LANES && int64_t{lane_count} * VECTOR_VALUES < w.cols)
            lane_count *= 2;
    }
    launch_geometry geometry(const nb_tensor &x) const
    {
        return {grid_of(NB_CEIL_DIV(x.rows * runs_per_row * lane_count, NORM_MAX_THREADS)),
                NORM_MAX_THREADS};
    }
    /* Lanes past the last run get no columns, but stay for their warp's shuffles. */
    __device__ share own_share(const nb_tensor &x, int width) const
    {
        const auto lanes = static_cast<unsigned>(lane_count);
        const unsigned run = blockIdx.x * (NORM_MAX_THREADS / lanes) + threadIdx.x / lanes;
        const int64_t row = run / runs_per_row;
        return {row, int64_t{run % runs_per_row} * width,
                static_cast<int>(threadIdx.x % lanes) * VECTOR_VALUES, lane_count * VECTOR_VALUES,
                row < x.rows ? width : 0};
    }
    __device__ float sum(float value) const
    {
        return lane_reduce(sum_of(), value, lane_count);
    }
};

bool is_for_blocks(const nb_tensor &x, const nb_weight &w)
{
    return x.cols == w.cols && x.cols > int64_t{WARP_LANES} * VECTOR_VALUES;
}

template <class Teams>
__global__ void rms_norm_kernel(Teams teams, nb_tensor y, nb_tensor x, nb_tensor residual,
                                nb_weight w, float eps)
{
    const share own = teams.own_share(x, static_cast<int>(w.cols));
    float squares = 0;
    for (int i = own.first; i < own.end; i += own.step)
        squares = add_squares(squares, load(own.in(x, i)));
    float scale = scale_for(teams.sum(squares), w.cols, eps);
    for (int i = own.first; i < own.end; i += own.step) {
        float8 ys = normed(load(own.in(x, i)), load_norm_weights(w, i), scale);
        if (residual.data)
            add_scaled(ys, 1, load(own.in(residual, i)));
        store(own.in(y, i), ys);
    }
}

/* dx = residual + scale * (w dy - x * scale^2 * mean(w dy x)), and y again if it is present. */
template <class Teams>
__global__ void rms_norm_backward_kernel(Teams teams, nb_tensor dx, nb_tensor y, nb_tensor dy,
                                         nb_tensor x, nb_tensor residual, nb_weight w, float eps)
{
    const share own = teams.own_share(x, static_cast<int>(w.cols));
    float squares = 0, products = 0;
    for (int i = own.first; i < own.end; i += own.step) {
        float8 xs = load(own.in(x, i)), dys = load(own.in(dy, i)), ws = load_norm_weights(w, i);
#pragma unroll
        for (int j = 0; j < VECTOR_VALUES; j++) {
            squares += xs[j] * xs[j];
            products += ws[j] * dys[j] * xs[j];
        }
    }
    float scale = scale_for(teams.sum(squares), w.cols, eps);
    float along_x = teams.sum(products) / static_cast<float>(w.cols) * scale * scale;

    for (int i = own.first; i < own.end; i += own.step) {
        float8 xs = load(own.in(x, i)), dys = load(own.in(dy, i)), ws = load_norm_weights(w, i);
        float8 dxs = residual.data ? load(own.in(residual, i)) : float8{};
#pragma unroll
        for (int j = 0; j < VECTOR_VALUES; j++)
            dxs[j] += scale * (ws[j] * dys[j] - xs[j] * along_x);
        store(own.in(dx, i), dxs);
        if (y.data)
            store(own.in(y, i), normed(xs, ws, scale));
    }
}

} // namespace

void rms_norm(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual, const nb_weight *w,
              float eps)
{
    assert_unquantized(*w);
    if (!require_vectors(s, "rms_norm", {y, nb_tensor_cols(x, 0, w->cols), residual}))
        return;
    auto launch = [&](auto teams) {
        enqueue(s, "rms_norm", rms_norm_kernel<decltype(teams)>, teams.geometry(x), teams, y, x,
                residual, *w, eps);
    };
    if (is_for_blocks(x, *w))
        launch(block_teams{});
    else
        launch(lane_teams(x, *w));
}

void rms_norm_both_ways(nb_stream *s, nb_tensor dx, nb_tensor y, nb_tensor dy, nb_tensor x,
                        nb_tensor residual, const nb_weight *w, float eps)
{
    assert_unquantized(*w);
    if (!require_vectors(s, "rms_norm_backward",
                         {dx, y, dy, nb_tensor_cols(x, 0, w->cols), residual}))
        return;
    auto launch = [&](auto teams) {
        enqueue(s, "rms_norm_backward", rms_norm_backward_kernel<decltype(teams)>,
                teams.geometry(x), teams, dx, y, dy, x, residual, *w, eps);
    };
    if (is_for_blocks(x, *w))
        launch(block_teams{});
    else
        launch(lane_teams(x, *w));
}

void rms_norm_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x, nb_tensor residual,
                       const nb_weight *w, float eps)
{
    rms_norm_both_ways(s, dx, {}, dy, x, residual, w, eps);
}

} // namespace nb
