#include "kernels/cuda/primitives/threads.cuh"
#include "kernels/cuda/rows/operations.cuh"

namespace nb
{
namespace
{

/* A thread owns a vector of dx, and finds the first of its addends by bisection. */
__global__ void gather_rows_backward_kernel(vector_grid grid, nb_tensor dx, nb_tensor dy,
                                            const int32_t *rows)
{
    int64_t row = grid.row(), col = grid.col();
    if (col >= grid.cols)
        return;
    int64_t first = 0;
    for (int64_t end = dy.rows; first < end;) {
        int64_t middle = (first + end) / 2;
        if (rows[middle] < row)
            first = middle + 1;
        else
            end = middle;
    }
    float8 sums = {};
    for (int64_t i = first; i < dy.rows && rows[i] == row; i++)
        add_scaled(sums, 1, load(at<bf16>(dy, i, col)));
    store(at<bf16>(dx, row, col), sums);
}

} // namespace

void gather_rows_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor rows)
{
    vector_grid grid(dx.rows, dx.cols);
    if (require_vectors(s, "gather_rows_backward", {dx, dy}))
        enqueue(s, "gather_rows_backward", gather_rows_backward_kernel, grid.geometry(), grid, dx,
                dy, static_cast<const int32_t *>(rows.data));
}

} // namespace nb
