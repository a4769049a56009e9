/* The causal convolution. A thread walks down a run of tokens in one vector of columns, and keeps
 * the taps and the latest inputs in its registers.
 *
 * Where there are forks, a run stays within a limb. What a child's first tokens add to the gradient
 * of its parent's last rows then comes in a launch of its own. */
#include "kernels/cuda/delta/limbs.cuh"
#include "kernels/cuda/delta/operations.cuh"
#include "kernels/cuda/rows/glu.cuh"

namespace nb
{
namespace
{

using namespace delta;

constexpr int TAPS = NB_MAX_CONVOLUTION_TAPS;
static_assert(TAPS - 1 <= NB_SHORTEST_FORK, "no token reaches past its parent");
/* The tokens whose sums a thread makes. It loads a batch of them before it uses any. */
constexpr int RUN = 16, BATCH = 4;
/* A gradient needs the sums of the tokens after it, so backward runs overlap. */
constexpr int BACKWARD_RUN = RUN - (TAPS - 1);

/* Tokens from `first` on, within a stretch in which each follows the one before or is a root's
 * first. That is a limb, or all of a forest without forks, which saves the search. */
struct run {
    int first, stretch_start, stretch_end;
    int parent_end; /* the tokens before the stretch end here */

    /* For a token at most TAPS - 1 before the stretch, the one in its place on the path. */
    __device__ int on_path(int t) const
    {
        return t < stretch_start ? t - stretch_start + parent_end : t;
    }
};

__device__ __forceinline__ run run_at(const nb_forest &forest, const nb_limb &limb, int first)
{
    return {first, limb.first_row, end_row(limb),
            limb.parent == NB_NO_LIMB ? limb.first_row : end_row(limb_at(forest, limb.parent))};
}

/* For an index below most_runs(). Some give a run that starts past its stretch. */
template <int Length>
__device__ __forceinline__ run find_run(const nb_convolution &c, int64_t index)
{
    if (c.forest.fork_count == 0)
        return {static_cast<int>(index) * Length, 0, static_cast<int>(c.positions.cols), 0};
    piece p = find_piece<Length>(c.forest, static_cast<int>(index));
    return run_at(c.forest, limb_at(c.forest, p.limb), p.first_row);
}

int64_t most_runs(const nb_convolution &c, int length)
{
    return most_pieces(c.forest.fork_count == 0 ? 1 : c.forest.limbs.rows, c.positions.cols,
                       length);
}

struct token {
    uint4 x;
    int position;
};

/* The tokens past the stretch are zeros, each an example of its own. */
__device__ __forceinline__ token load_token(const nb_tensor &x, const nb_convolution &c,
                                            const run &r, int t, int64_t col)
{
    if (t >= r.stretch_end)
        return {};
    return {load_bits(at<bf16>(x, t, col)), *at<int32_t>(c.positions, 0, t)};
}

struct filter {
    /* By how many tokens back they look. Those that the convolution lacks are zeros. */
    float8 taps[TAPS] = {}, inputs[TAPS] = {};

    __device__ __forceinline__ filter(const nb_weight &w, int64_t col)
    {
        load_taps<TAPS>(w, col);
    }

    /* Gets ready for the run's first token. */
    __device__ __forceinline__ void start(const nb_tensor &x, const nb_convolution &c, const run &r,
                                          int64_t col)
    {
        int earlier_count =
            min(*at<int32_t>(c.positions, 0, r.first), static_cast<int>(c.taps.cols) - 1);
#pragma unroll
        for (int back = 0; back < TAPS - 1; back++)
            inputs[back] = back < earlier_count
                               ? load(at<bf16>(x, r.on_path(r.first - 1 - back), col))
                               : float8{};
    }

    /* A column's taps lie side by side. Sorting them into registers takes a constant count. */
    template <int Count> __device__ __forceinline__ void load_taps(const nb_weight &w, int64_t col)
    {
        if constexpr (Count > 1) {
            if (w.cols < Count)
                return load_taps<Count - 1>(w, col);
        }
#pragma unroll
        for (int first = 0; first < Count * VECTOR_VALUES; first += VECTOR_VALUES) {
            float8 values = load(w, col * Count + first);
#pragma unroll
            for (int i = first; i < first + VECTOR_VALUES; i++)
                taps[Count - 1 - i % Count][i / Count] = values[i - first];
        }
    }

    /* Moves on by a token, and returns its sum. */
    __device__ __forceinline__ float8 advance(const token &next)
    {
#pragma unroll
        for (int back = TAPS - 1; back > 0; back--)
            inputs[back] = next.position > 0 ? inputs[back - 1] : float8{};
        inputs[0] = widen(next.x);
        float8 sum = {};
#pragma unroll
        for (int back = 0; back < TAPS; back++)
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++)
                sum[i] += taps[back][i] * inputs[back][i];
        return sum;
    }
};

__global__ void __launch_bounds__(vector_grid::MAX_THREADS, 2)
    convolve_kernel(vector_grid grid, nb_tensor y, nb_tensor x, nb_convolution c)
{
    const run r = find_run<RUN>(c, grid.row());
    const int first = r.first, end = min(first + RUN, r.stretch_end);
    const int64_t col = grid.col();
    if (col >= grid.cols || first >= end)
        return;
    filter f(c.taps, col);
    f.start(x, c, r, col);
#pragma unroll 1
    for (int t = first; t < end; t += BATCH) {
        token tokens[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; b++)
            tokens[b] = load_token(x, c, r, t + b, col);
#pragma unroll
        for (int b = 0; b < BATCH; b++) {
            float8 sum = f.advance(tokens[b]);
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++)
                sum[i] *= sigmoid(sum[i]);
            if (t + b < end)
                store(at<bf16>(y, t + b, col), sum);
        }
    }
}

/* The gradient of a sum, given that of its output. */
__device__ __forceinline__ float8 through_silu(uint4 d_output, const float8 &sum)
{
    float8 d_sum = widen(d_output);
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++) {
        float open = sigmoid(sum[i]);
        d_sum[i] *= open * (1 + sum[i] * (1 - open));
    }
    return d_sum;
}

__global__ void __launch_bounds__(vector_grid::MAX_THREADS)
    convolve_backward_kernel(vector_grid grid, nb_tensor dx, nb_tensor dy, nb_tensor x,
                             nb_convolution c)
{
    const run r = find_run<BACKWARD_RUN>(c, grid.row());
    const int first = r.first, end = min(first + BACKWARD_RUN, r.stretch_end);
    const int64_t col = grid.col();
    if (col >= grid.cols || first >= end)
        return;
    filter f(c.taps, col);
    f.start(x, c, r, col);
    float8 d_inputs[TAPS] = {}; /* so far, of the filter's inputs */
#pragma unroll 1
    for (int t = first; t < end + TAPS - 1; t += BATCH) {
        token tokens[BATCH];
        uint4 d_outputs[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; b++) {
            tokens[b] = load_token(x, c, r, t + b, col);
            d_outputs[b] = load_token(dy, c, r, t + b, col).x;
        }
#pragma unroll
        for (int b = 0; b < BATCH; b++) {
            const float8 d_sum = through_silu(d_outputs[b], f.advance(tokens[b]));
#pragma unroll
            for (int back = TAPS - 1; back >= 0; back--) {
                d_inputs[back] = back > 0 ? d_inputs[back - 1] : float8{};
#pragma unroll
                for (int i = 0; i < VECTOR_VALUES; i++)
                    if (back <= tokens[b].position)
                        d_inputs[back][i] += f.taps[back][i] * d_sum[i];
            }
            int complete = t + b - (TAPS - 1);
            if (complete >= first && complete < end)
                store(at<bf16>(dx, complete, col), d_inputs[TAPS - 1]);
        }
    }
}

/* A row of the grid for each limb. A fork's last rows of dx gain the share of each child in turn.
 */
__global__ void __launch_bounds__(vector_grid::MAX_THREADS)
    add_children_kernel(vector_grid grid, nb_tensor dx, nb_tensor dy, nb_tensor x, nb_convolution c)
{
    const int index = static_cast<int>(grid.row());
    const nb_limb fork = limb_at(c.forest, index);
    const int64_t col = grid.col();
    if (col >= grid.cols || fork.fork == NB_NO_LIMB)
        return;
    filter f(c.taps, col);
    float8 d_inputs[TAPS - 1]; /* from the last row back */
#pragma unroll
    for (int back = 0; back < TAPS - 1; back++)
        d_inputs[back] = load(at<bf16>(dx, end_row(fork) - 1 - back, col));
    for (int child = index + 1; child < fork.end; child = limb_at(c.forest, child).end) {
        const nb_limb &limb = limb_at(c.forest, child);
        const run r = run_at(c.forest, limb, limb.first_row);
        f.start(x, c, r, col);
#pragma unroll
        for (int b = 0; b < TAPS - 1; b++) {
            const float8 sum = f.advance(load_token(x, c, r, r.first + b, col));
            const float8 d_sum = through_silu(load_token(dy, c, r, r.first + b, col).x, sum);
#pragma unroll
            for (int back = b + 1; back < TAPS; back++)
#pragma unroll
                for (int i = 0; i < VECTOR_VALUES; i++)
                    d_inputs[back - b - 1][i] += f.taps[back][i] * d_sum[i];
        }
    }
#pragma unroll
    for (int back = 0; back < TAPS - 1; back++)
        store(at<bf16>(dx, end_row(fork) - 1 - back, col), d_inputs[back]);
}

} // namespace

void convolve(nb_stream *s, nb_tensor y, nb_tensor x, const nb_convolution *convolution)
{
    assert_unquantized(convolution->taps);
    vector_grid grid(most_runs(*convolution, RUN), y.cols);
    if (require_vectors(s, "convolve", {y, x}))
        enqueue(s, "convolve", convolve_kernel, grid.geometry(), grid, y, x, *convolution);
}

void convolve_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                       const nb_convolution *convolution)
{
    assert_unquantized(convolution->taps);
    if (!require_vectors(s, "convolve_backward", {dx, dy, x}))
        return;
    vector_grid runs(most_runs(*convolution, BACKWARD_RUN), dx.cols);
    enqueue(s, "convolve_backward", convolve_backward_kernel, runs.geometry(), runs, dx, dy, x,
            *convolution);
    vector_grid limbs(convolution->forest.limbs.rows, dx.cols);
    if (convolution->forest.fork_count > 0)
        enqueue(s, "convolve_backward's forks", add_children_kernel, limbs.geometry(), limbs, dx,
                dy, x, *convolution);
}

} // namespace nb
