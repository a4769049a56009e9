/* The causal convolution. A thread walks down a run of tokens in one vector of columns, and keeps
 * the taps and the latest inputs in its registers. */
#include "kernels/cuda/delta/operations.cuh"
#include "kernels/cuda/rows/glu.cuh"

namespace nb
{
namespace
{

constexpr int TAPS = NB_MAX_CONVOLUTION_TAPS;
/* The tokens whose sums a thread makes. It loads a batch of them before it uses any. */
constexpr int RUN = 16, BATCH = 4;
/* A gradient needs the sums of the tokens after it, so backward runs overlap. */
constexpr int BACKWARD_RUN = RUN - (TAPS - 1);

struct token {
    uint4 x;
    int position;
};

/* The tokens past the last are zeros, each an example of its own. */
__device__ __forceinline__ token load_token(const nb_tensor &x, const nb_convolution &c, int64_t t,
                                            int64_t col)
{
    if (t >= c.positions.cols)
        return {};
    return {load_bits(at<bf16>(x, x.rows - c.positions.cols + t, col)),
            *at<int32_t>(c.positions, 0, t)};
}

struct filter {
    /* By how many tokens back they look. Those that the convolution lacks are zeros. */
    float8 taps[TAPS] = {}, inputs[TAPS] = {};

    /* Ready for token t. */
    __device__ __forceinline__ filter(const nb_tensor &x, const nb_convolution &c, int64_t t,
                                      int64_t col)
    {
        load_taps<TAPS>(c.taps, col);
        int earlier_count = min(*at<int32_t>(c.positions, 0, t), static_cast<int>(c.taps.cols) - 1);
#pragma unroll
        for (int back = 0; back < TAPS - 1; back++)
            if (back < earlier_count)
                inputs[back] = widen(load_token(x, c, t - 1 - back, col).x);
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
    const int64_t first = grid.row() * RUN, end = min(first + RUN, y.rows), col = grid.col();
    if (col >= grid.cols)
        return;
    filter f(x, c, first, col);
#pragma unroll 1
    for (int64_t t = first; t < end; t += BATCH) {
        token tokens[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; b++)
            tokens[b] = load_token(x, c, t + b, col);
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

__global__ void __launch_bounds__(vector_grid::MAX_THREADS)
    convolve_backward_kernel(vector_grid grid, nb_tensor dx, nb_tensor dy, nb_tensor x,
                             nb_convolution c)
{
    const int64_t first = grid.row() * BACKWARD_RUN, end = min(first + BACKWARD_RUN, dx.rows);
    const int64_t col = grid.col();
    if (col >= grid.cols)
        return;
    filter f(x, c, first, col);
    float8 d_inputs[TAPS] = {}; /* so far, of the filter's inputs */
#pragma unroll 1
    for (int64_t t = first; t < end + TAPS - 1; t += BATCH) {
        token tokens[BATCH];
        uint4 d_outputs[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; b++) {
            tokens[b] = load_token(x, c, t + b, col);
            d_outputs[b] = load_token(dy, c, t + b, col).x;
        }
#pragma unroll
        for (int b = 0; b < BATCH; b++) {
            float8 sum = f.advance(tokens[b]), d_sum = widen(d_outputs[b]);
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++) {
                float open = sigmoid(sum[i]);
                d_sum[i] *= open * (1 + sum[i] * (1 - open));
            }
#pragma unroll
            for (int back = TAPS - 1; back >= 0; back--) {
                d_inputs[back] = back > 0 ? d_inputs[back - 1] : float8{};
#pragma unroll
                for (int i = 0; i < VECTOR_VALUES; i++)
                    if (back <= tokens[b].position)
                        d_inputs[back][i] += f.taps[back][i] * d_sum[i];
            }
            int64_t complete = t + b - (TAPS - 1);
            if (complete >= first && complete < end)
                store(at<bf16>(dx, complete, col), d_inputs[TAPS - 1]);
        }
    }
}

} // namespace

void convolve(nb_stream *s, nb_tensor y, nb_tensor x, const nb_convolution *convolution)
{
    assert_unquantized(convolution->taps);
    vector_grid grid(NB_CEIL_DIV(y.rows, RUN), y.cols);
    if (require_vectors(s, "convolve", {y, x}))
        enqueue(s, "convolve", convolve_kernel, grid.geometry(), grid, y, x, *convolution);
}

void convolve_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                       const nb_convolution *convolution)
{
    assert_unquantized(convolution->taps);
    vector_grid grid(NB_CEIL_DIV(dx.rows, BACKWARD_RUN), dx.cols);
    if (require_vectors(s, "convolve_backward", {dx, dy, x}))
        enqueue(s, "convolve_backward", convolve_backward_kernel, grid.geometry(), grid, dx, dy, x,
                *convolution);
}

} // namespace nb
