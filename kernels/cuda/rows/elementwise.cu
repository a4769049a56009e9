/* Scaling and adding in place, a thread for each vector. */
#include "kernels/cuda/primitives/threads.cuh"
#include "kernels/cuda/rows/operations.cuh"

namespace nb
{
namespace
{

/* Row t *= weights[t], or without weights, *= factor. */
__global__ void scale_rows_kernel(vector_grid grid, nb_tensor x, const float *weights, float factor)
{
    int64_t row = grid.row(), col = grid.col();
    if (col >= grid.cols)
        return;
    const float weight = weights ? weights[row] : factor;
    float8 values = load(at<bf16>(x, row, col));
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++)
        values[i] *= weight;
    store(at<bf16>(x, row, col), values);
}

__global__ void add_rows_kernel(vector_grid grid, nb_tensor y, nb_tensor x)
{
    int64_t row = grid.row(), col = grid.col();
    if (col >= grid.cols)
        return;
    float8 sums = load(at<bf16>(y, row, col));
    add_scaled(sums, 1, load(at<bf16>(x, row, col)));
    store(at<bf16>(y, row, col), sums);
}

} // namespace

void scale(nb_stream *s, nb_tensor x, float factor)
{
    vector_grid grid(x.rows, x.cols);
    if (require_vectors(s, "scale", {x}))
        enqueue(s, "scale", scale_rows_kernel, grid.geometry(), grid, x, nullptr, factor);
}

void scale_rows(nb_stream *s, nb_tensor x, nb_tensor weights)
{
    vector_grid grid(x.rows, x.cols);
    if (require_vectors(s, "scale_rows", {x}))
        enqueue(s, "scale_rows", scale_rows_kernel, grid.geometry(), grid, x,
                static_cast<const float *>(weights.data), 1.0F);
}

void add(nb_stream *s, nb_tensor y, nb_tensor x)
{
    vector_grid grid(y.rows, y.cols);
    if (require_vectors(s, "add", {y, x}))
        enqueue(s, "add", add_rows_kernel, grid.geometry(), grid, y, x);
}

} // namespace nb
