/* DoRA's scaling of a linear's columns, and the dropout that it needs apart from any product. A
 * layer's z is bf16, and the head's is fp32. */
#include "kernels/cuda/primitives/threads.cuh"
#include "kernels/cuda/rows/dropout.cuh"
#include "kernels/cuda/rows/operations.cuh"

namespace nb
{
namespace
{

/* y = residual + x_scale x + kept_scale (x under the mask) */
__global__ void drop_kernel(vector_grid grid, nb_tensor y, nb_tensor x, nb_tensor residual,
                            dropout_mask mask, float x_scale, float kept_scale)
{
    int64_t row = grid.row(), col = grid.col();
    if (col >= grid.cols)
        return;
    const float8 values = load(at<bf16>(x, row, col));
    float8 sums = residual.data ? load(at<bf16>(residual, row, col)) : float8{};
    add_scaled(sums, x_scale, values);
    add_scaled(sums, kept_scale, mask.apply(values, row, col));
    store(at<bf16>(y, row, col), sums);
}

struct forward_job {
    nb_tensor y, z, residual;
    const float *scales;
    nb_weight bias;
    bool has_rest;
};

template <class T> __global__ void dora_kernel(vector_grid grid, const forward_job job)
{
    int64_t row = grid.row(), col = grid.col();
    if (col >= grid.cols)
        return;
    float8 z = load(at<T>(job.z, row, col));
    float8 y = job.residual.data ? load(at<bf16>(job.residual, row, col)) : float8{};
    if (job.has_rest) {
        const float8 rest = load(at<T>(job.y, row, col));
        add_scaled(y, 1, rest);
        add_scaled(z, -1, rest);
        store(at<T>(job.z, row, col), z);
    }
    if (job.bias.format)
        add_scaled(y, 1, load(job.bias, col));
    if (job.scales) {
        const float8 scales = load(job.scales + col);
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            z[i] *= scales[i];
    }
    add_scaled(y, 1, z);
    store(at<T>(job.y, row, col), y);
}

/* A block has a strip of columns in all the rows, so that it sums them alone. A narrow strip makes
 * blocks enough for a card, and still reads whole sectors. */
constexpr int STRIP_VECTORS = 4, STRIP_COLS = STRIP_VECTORS * VECTOR_VALUES;
constexpr int STRIP_THREADS = 512, ROWS_AT_ONCE = STRIP_THREADS / STRIP_VECTORS;

struct backward_job {
    nb_tensor dz, d_rest, dy, z;
    nb_dora dora;
};

template <class T>
__global__ void __launch_bounds__(STRIP_THREADS) dora_backward_kernel(const backward_job job)
{
    const int64_t first = int64_t{blockIdx.x} * STRIP_COLS;
    const int64_t col = first + int64_t{threadIdx.x % STRIP_VECTORS} * VECTOR_VALUES;
    float8 sums = {};
    if (col < job.dy.cols) {
        const float8 scales = load(at<float>(job.dora.scales, 0, col));
        for (int64_t row = threadIdx.x / STRIP_VECTORS; row < job.dy.rows; row += ROWS_AT_ONCE) {
            const float8 dy = load(at<bf16>(job.dy, row, col)), z = load(at<T>(job.z, row, col));
            float8 dz, d_rest;
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++) {
                sums[i] += dy[i] * z[i];
                dz[i] = scales[i] * dy[i];
                d_rest[i] = (1 - scales[i]) * dy[i];
            }
            store(at<bf16>(job.dz, row, col), dz);
            if (job.d_rest.data)
                store(at<bf16>(job.d_rest, row, col), d_rest);
        }
    }

    float *parts = static_cast<float *>(shared_memory()); /* [ROWS_AT_ONCE, STRIP_COLS] */
    store(parts + size_t{threadIdx.x} * VECTOR_VALUES, sums);
    __syncthreads();
    const int64_t own_col = first + threadIdx.x;
    if (threadIdx.x >= STRIP_COLS || own_col >= job.dy.cols)
        return;
    float sum = 0;
    for (unsigned part = 0; part < ROWS_AT_ONCE; part++)
        sum += parts[part * STRIP_COLS + threadIdx.x];
    *at<float>(job.dora.gradient, 0, own_col) +=
        sum * *at<float>(job.dora.inverse_norms, 0, own_col);
}

} // namespace

void drop(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual, const nb_dropout *dropout,
          uint32_t site, bool the_rest)
{
    const dropout_mask mask = {static_cast<const int64_t *>(dropout->token_keys.data), site,
                               nb_dropout_threshold(dropout->probability)};
    const float kept_scale = kept_scale_of(*dropout);
    vector_grid grid(y.rows, y.cols);
    if (require_vectors(s, "drop", {y, x, residual}))
        enqueue(s, "drop", drop_kernel, grid.geometry(), grid, y, x, residual, mask,
                the_rest ? 1.0F : 0.0F, the_rest ? -kept_scale : kept_scale);
}

void dora(nb_stream *s, nb_tensor y, nb_tensor z, nb_tensor residual, const nb_linear_part *part,
          bool has_rest)
{
    assert_unquantized(part->bias);
    const forward_job job = {
        y, z, residual, static_cast<const float *>(part->dora.scales.data), part->bias, has_rest};
    vector_grid grid(y.rows, y.cols);
    if (require_vectors(s, "dora", {y, z, residual}))
        enqueue(s, "dora", z.dtype == NB_F32 ? dora_kernel<float> : dora_kernel<bf16>,
                grid.geometry(), grid, job);
}

void dora_backward(nb_stream *s, nb_tensor dz, nb_tensor d_rest, nb_tensor dy, nb_tensor z,
                   const nb_dora *dora)
{
    if (require_vectors(s, "dora_backward", {dz, d_rest, dy, z}))
        enqueue(s, "dora_backward",
                z.dtype == NB_F32 ? dora_backward_kernel<float> : dora_backward_kernel<bf16>,
                {grid_of(NB_CEIL_DIV(dy.cols, STRIP_COLS)), STRIP_THREADS,
                 STRIP_THREADS * sizeof(float8)},
                backward_job{dz, d_rest, dy, z, *dora});
}

} // namespace nb
