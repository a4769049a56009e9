#include "kernels/cuda/product.cuh"

#include <math.h>

#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/vector.cuh"

namespace nb
{
namespace
{

int narrow(int64_t size)
{
    NB_ASSERT(size <= INT32_MAX);
    return static_cast<int>(size);
}

/* A single row has no use for its stride, but an odd one would cost it the fast kernels. */
int leading_dimension(const nb_tensor &t)
{
    return narrow(t.rows == 1 ? NB_ROUND_UP(t.cols, VECTOR_VALUES) : t.stride);
}

int64_t rows_of(const factor &f)
{
    return f.is_transposed ? f.stored.cols : f.stored.rows;
}

int64_t cols_of(const factor &f)
{
    return f.is_transposed ? f.stored.rows : f.stored.cols;
}

cublasOperation_t operation_of(const factor &f)
{
    return f.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

/* The best time of a product of n x n matrices, or infinity if the device cannot make it. */
double product_seconds(nb_stream *s, int64_t n)
{
    constexpr int ROUNDS = 4;           /* the first also loads the kernel */
    constexpr int ABOUT_0_01_BYTE = 60; /* twice over, it is a bf16 of 0.0115 */
    nb_error ignored;
    size_t size_bytes = static_cast<size_t>(3 * n * n) * sizeof(bf16);
    nb_tensor all = nb_matrix(allocate(s->device, size_bytes, &ignored), NB_BF16, 3 * n, n);
    if (!all.data)
        return INFINITY;

    double best = INFINITY;
    check(s, cudaMemsetAsync(all.data, ABOUT_0_01_BYTE, size_bytes, s->queue), "measuring");
    for (int round = 0; round < ROUNDS; round++) {
        double start = nb_now_seconds();
        multiply(s, nb_tensor_rows(all, 0, n), output::replace, {nb_tensor_rows(all, n, n)},
                 transposed(nb_tensor_rows(all, 2 * n, n)));
        if (synchronize(s, &ignored))
            best = fmin(best, nb_now_seconds() - start);
    }
    release(s->device, all.data);
    return best;
}

} // namespace

/* cuBLAS is column-major, so it sees each matrix transposed and is asked for c^T = b^T a^T. */
void multiply(nb_stream *s, nb_tensor c, output mode, factor a, factor b, float scale)
{
    NB_ASSERT(rows_of(a) == c.rows && cols_of(a) == rows_of(b) && cols_of(b) == c.cols);
    if (c.rows == 0 || c.cols == 0 || !enter(s))
        return;
    float beta = mode == output::add ? 1 : 0;
    check(s,
          cublasGemmEx(s->cublas, operation_of(b), operation_of(a), narrow(c.cols), narrow(c.rows),
                       narrow(cols_of(a)), &scale, b.stored.data, CUDA_R_16BF,
                       leading_dimension(b.stored), a.stored.data, CUDA_R_16BF,
                       leading_dimension(a.stored), &beta, c.data,
                       c.dtype == NB_F32 ? CUDA_R_32F : CUDA_R_16BF, leading_dimension(c),
                       CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
          "a matrix product");
}

/* Sizes double until a product fills the card or takes long enough to time well. */
double measure_peak_flops(nb_device *device)
{
    constexpr int64_t SMALLEST = 128, LARGEST = 8192;
    constexpr double LONG_ENOUGH_SECONDS = 5e-3;
    const nb_kernel_limits no_scratch = {};
    nb_error ignored;
    nb_stream *s = stream_open(device, &no_scratch, &ignored);
    double best = 0, seconds = 0;
    for (int64_t n = SMALLEST; s && n <= LARGEST && seconds < LONG_ENOUGH_SECONDS; n *= 2) {
        seconds = product_seconds(s, n);
        best = fmax(best, static_cast<double>(2 * n * n * n) / seconds);
    }
    stream_close(s);
    return best;
}

} // namespace nb
