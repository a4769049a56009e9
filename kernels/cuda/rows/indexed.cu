/* The rows and columns of the few tokens whose embeddings are trained. */
#include "kernels/cuda/primitives/threads.cuh"
#include "kernels/cuda/rows/operations.cuh"

namespace nb
{
namespace
{

/* A thread owns a vector of y and looks for its addends, so the order of the sum is fixed. */
__global__ void add_to_rows_kernel(vector_grid grid, nb_tensor y, nb_tensor x, const int32_t *rows)
{
    int64_t row = grid.row(), col = grid.col();
    if (col >= grid.cols)
        return;
    float8 sums = load(at<float>(y, row, col));
    for (int64_t i = 0; i < x.rows; i++) {
        if (rows[i] == row)
            add_scaled(sums, 1, load(at<bf16>(x, i, col)));
    }
    store(at<float>(y, row, col), sums);
}

/* A block for each row. */
template <class Bits>
__global__ void swap_cols_kernel(nb_tensor y, nb_tensor x, const int32_t *cols)
{
    for (int64_t i = threadIdx.x; i < y.cols; i += blockDim.x) {
        Bits *of_y = at<Bits>(y, blockIdx.x, i), *of_x = at<Bits>(x, blockIdx.x, cols[i]);
        const Bits held = *of_y;
        *of_y = *of_x;
        *of_x = held;
    }
}

} // namespace

void add_to_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor rows)
{
    vector_grid grid(y.rows, y.cols);
    if (require_vectors(s, "add_to_rows", {y, x}))
        enqueue(s, "add_to_rows", add_to_rows_kernel, grid.geometry(), grid, y, x,
                static_cast<const int32_t *>(rows.data));
}

void swap_cols(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor cols)
{
    enqueue(s, "swap_cols",
            y.dtype == NB_F32 ? swap_cols_kernel<uint32_t> : swap_cols_kernel<uint16_t>,
            {grid_of(y.rows), thread_count_for(y.cols, vector_grid::MAX_THREADS)}, y, x,
            static_cast<const int32_t *>(cols.data));
}

} // namespace nb
