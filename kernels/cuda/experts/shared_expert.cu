/* The gate of a shared expert, with a block for each token. */
#include "kernels/cuda/experts/operations.cuh"
#include "kernels/cuda/primitives/vector.cuh"
#include "kernels/cuda/rows/glu.cuh"

namespace nb
{
namespace
{

constexpr int MAX_THREADS = 256;

__device__ __forceinline__ float gate_of_token(const nb_tensor &x, const nb_weight &w)
{
    float sum = 0;
    for (int64_t col = first_col(); col < x.cols; col += col_step())
        sum += dot(load(at<bf16>(x, blockIdx.x, col)), load(w, col));
    return sigmoid(block_reduce(sum_of{}, sum));
}

__global__ void add_gated_kernel(nb_tensor y, nb_tensor z, nb_tensor x, const nb_weight w)
{
    const float gate = gate_of_token(x, w);
    for (int64_t col = first_col(); col < x.cols; col += col_step()) {
        float8 sum = load(at<bf16>(y, blockIdx.x, col));
        add_scaled(sum, gate, load(at<bf16>(z, blockIdx.x, col)));
        store(at<bf16>(y, blockIdx.x, col), sum);
    }
}

__global__ void add_gated_backward_kernel(nb_tensor dz, nb_tensor dx, nb_tensor dy, nb_tensor z,
                                          nb_tensor x, const nb_weight w)
{
    const float gate = gate_of_token(x, w);
    float d_gate = 0;
    for (int64_t col = first_col(); col < x.cols; col += col_step()) {
        const float8 dys = load(at<bf16>(dy, blockIdx.x, col));
        d_gate += dot(dys, load(at<bf16>(z, blockIdx.x, col)));
        float8 dzs = {};
        add_scaled(dzs, gate, dys);
        store(at<bf16>(dz, blockIdx.x, col), dzs);
    }
    const float d_logit = block_reduce(sum_of{}, d_gate) * gate * (1 - gate);
    for (int64_t col = first_col(); col < x.cols; col += col_step()) {
        float8 sum = load(at<bf16>(dx, blockIdx.x, col));
        add_scaled(sum, d_logit, load(w, col));
        store(at<bf16>(dx, blockIdx.x, col), sum);
    }
}

} // namespace

void add_gated(nb_stream *s, nb_tensor y, nb_tensor z, nb_tensor x, const nb_weight *w)
{
    assert_unquantized(*w);
    if (require_vectors(s, "add_gated", {y, z, x}))
        enqueue(s, "add_gated", add_gated_kernel, block_per_row(x.rows, x.cols, MAX_THREADS), y, z,
                x, *w);
}

void add_gated_backward(nb_stream *s, nb_tensor dz, nb_tensor dx, nb_tensor dy, nb_tensor z,
                        nb_tensor x, const nb_weight *w)
{
    assert_unquantized(*w);
    if (require_vectors(s, "add_gated_backward", {dz, dx, dy, z, x}))
        enqueue(s, "add_gated_backward", add_gated_backward_kernel,
                block_per_row(x.rows, x.cols, MAX_THREADS), dz, dx, dy, z, x, *w);
}

} // namespace nb
