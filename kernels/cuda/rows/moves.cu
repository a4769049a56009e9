/* Zeroing, copying and converting. */
#include "kernels/cuda/rows/moves.cuh"

#include "kernels/cuda/primitives/threads.cuh"
#include "kernels/cuda/rows/operations.cuh"

namespace nb
{
namespace
{

/* -- Whole vectors -- */

/* y[y_rows[i]] = x[x_rows[i]]. Absent rows stand for i. */
__global__ void move_rows_kernel(vector_grid grid, nb_tensor y, const int32_t *y_rows, nb_tensor x,
                                 const int32_t *x_rows)
{
    int64_t i = grid.row(), col = grid.col();
    if (col < grid.cols)
        store(at<bf16>(y, y_rows ? y_rows[i] : i, col),
              load(at<bf16>(x, x_rows ? x_rows[i] : i, col)));
}

void enqueue_move(nb_stream *s, const char *name, int64_t row_count, nb_tensor y,
                  const void *y_rows, nb_tensor x, const void *x_rows)
{
    vector_grid grid(row_count, y.cols);
    if (require_vectors(s, name, {y, x}))
        enqueue(s, name, move_rows_kernel, grid.geometry(), grid, y,
                static_cast<const int32_t *>(y_rows), x, static_cast<const int32_t *>(x_rows));
}

/* -- Any alignment -- */

constexpr int REARRANGE_THREADS = 256;

/* A thread makes eight values of a row, with one load and one store where the tensors allow. */
struct rearrange_job {
    rearrangement what;
    unsigned end_block; /* its blocks follow those of the job before */
    unsigned row_vectors;
    bool loads_vectors, stores_vectors;
};

struct rearrange_jobs {
    rearrange_job list[NB_COUNT(rearrangements{}.list)];
};

__device__ __forceinline__ float value_or_zero(const nb_tensor &t, int64_t row, int64_t col)
{
    if (row >= t.rows || col < 0 || col >= t.cols)
        return 0;
    return t.dtype == NB_F32 ? *at<float>(t, row, col) : __bfloat162float(*at<bf16>(t, row, col));
}

__device__ __forceinline__ void set_value(const nb_tensor &t, int64_t row, int64_t col, float value)
{
    if (t.dtype == NB_F32)
        *at<float>(t, row, col) = value;
    else
        *at<bf16>(t, row, col) = __float2bfloat16_rn(value);
}

__device__ __forceinline__ float8 read_values(const rearrange_job &job, int64_t row, int64_t col)
{
    const rearrangement &r = job.what;
    float8 x = {};
    if (!job.loads_vectors) {
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            x[i] =
                value_or_zero(r.from, r.transposes ? col + i : row, r.transposes ? row : col + i);
    } else if (row < r.from.rows && col >= 0 && col < r.from.cols) {
        x = r.from.dtype == NB_F32 ? load(at<float>(r.from, row, col))
                                   : load(at<bf16>(r.from, row, col));
#pragma unroll 4
        for (int64_t part = 1; part < r.part_count; part++)
            add_scaled(x, 1, load(at<float>(r.from, row, col) + part * r.part_stride));
    }
    return x;
}

__device__ __forceinline__ void write_values(const rearrange_job &job, int64_t row, int64_t col,
                                             const float8 &x)
{
    const nb_tensor &to = job.what.to;
    if (!job.stores_vectors) {
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++) {
            if (col + i < to.cols)
                set_value(to, row, col + i, x[i]);
        }
    } else if (to.dtype == NB_F32) {
        store(at<float>(to, row, col), x);
    } else {
        store(at<bf16>(to, row, col), x);
    }
}

__global__ void rearrange_kernel(const rearrange_jobs jobs)
{
    unsigned index = 0, first_block = 0;
    while (blockIdx.x >= jobs.list[index].end_block)
        first_block = jobs.list[index++].end_block;
    const rearrange_job job = jobs.list[index];
    unsigned vector = (blockIdx.x - first_block) * REARRANGE_THREADS + threadIdx.x;
    int64_t row = vector / job.row_vectors, col = int64_t{vector % job.row_vectors} * VECTOR_VALUES;
    if (row >= job.what.to.rows)
        return;
    float8 x = read_values(job, row, col - job.what.first_col);
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++)
        x[i] *= job.what.scale;
    write_values(job, row, col, x);
}

} // namespace

void rearrange(nb_stream *s, const rearrangements &all)
{
    rearrange_jobs jobs = {};
    unsigned block_count = 0;
    for (unsigned i = 0; i < all.count; i++) {
        const rearrangement &r = all.list[i];
        int64_t row_vectors = NB_CEIL_DIV(r.to.cols, VECTOR_VALUES);
        NB_ASSERT(r.to.rows * row_vectors <= INT32_MAX && !(r.transposes && r.first_col));
        NB_ASSERT(r.part_count == 1 || (r.from.dtype == NB_F32 && is_in_vectors(r.from)));
        block_count +=
            static_cast<unsigned>(NB_CEIL_DIV(r.to.rows * row_vectors, REARRANGE_THREADS));
        jobs.list[i] = {r, block_count, static_cast<unsigned>(row_vectors),
                        !r.transposes && is_in_vectors(r.from), is_in_vectors(r.to)};
    }
    enqueue(s, "rearrange", rearrange_kernel, {block_count, REARRANGE_THREADS}, jobs);
}

void zero(nb_stream *s, nb_tensor t)
{
    size_t rows = static_cast<size_t>(t.rows);
    size_t row_bytes = static_cast<size_t>(t.cols) * nb_dtype_size(t.dtype);
    size_t pitch_bytes = static_cast<size_t>(t.stride) * nb_dtype_size(t.dtype);
    if (rows * row_bytes == 0 || !enter(s))
        return;
    /* Cards limit a pitch to 2 GiB, which the one row of a large adapter's sum exceeds. */
    if (rows == 1 || pitch_bytes == row_bytes)
        check(s, cudaMemsetAsync(t.data, 0, rows * row_bytes, s->queue), "zero");
    else
        check(s, cudaMemset2DAsync(t.data, pitch_bytes, 0, row_bytes, rows, s->queue), "zero");
}

void copy(nb_stream *s, nb_tensor y, nb_tensor x)
{
    rearrangements one;
    one.add({y, x});
    rearrange(s, one);
}

void gather_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor rows)
{
    enqueue_move(s, "gather_rows", y.rows, y, nullptr, x, rows.data);
}

void scatter_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor rows)
{
    enqueue_move(s, "scatter_rows", x.rows, y, rows.data, x, nullptr);
}

void move_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor y_rows, nb_tensor x_rows)
{
    enqueue_move(s, "move_rows", y_rows.cols, y, y_rows.data, x, x_rows.data);
}

} // namespace nb
