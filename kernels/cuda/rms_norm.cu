/* RMSNorm, a block for each row. The second pass over a row finds it in the cache. */
#include <cfloat>

#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/threads.cuh"

namespace nb
{
namespace
{

constexpr int NORM_MAX_THREADS = 256;

__global__ void rms_norm_kernel(nb_tensor y, nb_tensor x, nb_weight w, float eps)
{
    int64_t row = blockIdx.x;
    float squares = 0;
    for (int64_t col = first_col(); col < x.cols; col += col_step()) {
        float8 xs = load(at<bf16>(x, row, col));
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            squares += xs[i] * xs[i];
    }
    squares = block_reduce(sum_of(), squares);
    float scale = squares > FLT_MAX ? NAN : rsqrtf(squares / static_cast<float>(x.cols) + eps);

    for (int64_t col = first_col(); col < x.cols; col += col_step()) {
        float8 xs = load(at<bf16>(x, row, col)), ws = load(w, col);
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            xs[i] = ws[i] * (xs[i] * scale);
        store(at<bf16>(y, row, col), xs);
    }
}

/* dx += scale * (w dy - x * scale^2 * mean(w dy x)) */
__global__ void rms_norm_backward_kernel(nb_tensor dx, nb_tensor dy, nb_tensor x, nb_weight w,
                                         float eps)
{
    int64_t row = blockIdx.x;
    float squares = 0, products = 0;
    for (int64_t col = first_col(); col < x.cols; col += col_step()) {
        float8 xs = load(at<bf16>(x, row, col)), dys = load(at<bf16>(dy, row, col));
        float8 ws = load(w, col);
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++) {
            squares += xs[i] * xs[i];
            products += ws[i] * dys[i] * xs[i];
        }
    }
    float count = static_cast<float>(x.cols);
    float scale = rsqrtf(block_reduce(sum_of(), squares) / count + eps);
    float along_x = block_reduce(sum_of(), products) / count * scale * scale;

    for (int64_t col = first_col(); col < x.cols; col += col_step()) {
        float8 xs = load(at<bf16>(x, row, col)), dys = load(at<bf16>(dy, row, col));
        float8 dxs = load(at<bf16>(dx, row, col)), ws = load(w, col);
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            dxs[i] += scale * (ws[i] * dys[i] - xs[i] * along_x);
        store(at<bf16>(dx, row, col), dxs);
    }
}

} // namespace

void rms_norm(nb_stream *s, nb_tensor y, nb_tensor x, const nb_weight *w, float eps)
{
    assert_unquantized(*w);
    if (require_vectors(s, "rms_norm", {y, x}))
        enqueue(s, "rms_norm", rms_norm_kernel, block_per_row(x.rows, x.cols, NORM_MAX_THREADS), y,
                x, *w, eps);
}

void rms_norm_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x, const nb_weight *w,
                       float eps)
{
    assert_unquantized(*w);
    if (require_vectors(s, "rms_norm_backward", {dx, dy, x}))
        enqueue(s, "rms_norm_backward", rms_norm_backward_kernel,
                block_per_row(x.rows, x.cols, NORM_MAX_THREADS), dx, dy, x, *w, eps);
}

} // namespace nb
