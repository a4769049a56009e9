/* The gradients of the experts' LoRAs. Both are wide^T narrow, summed over an expert's rows. A
 * block owns some columns and ranks of one expert's, and goes through its rows in order. */
#include "kernels/cuda/experts/grouped.cuh"

namespace nb::grouped
{
namespace
{

constexpr int THREADS = 128, BLOCK_COLS = 128, BLOCK_RANKS = 32, STEP_ROWS = 32;
constexpr int BANDS = BLOCK_COLS / (THREADS / WARP_LANES * BAND_ROWS);

struct gradient_job {
    sorted_rows sorted;
    row_values wide, narrow;
    int rank;
    float *gradient;
    int64_t expert_stride, col_stride, rank_stride;
    bool adds;
};

struct stage {
    shared_block<STEP_ROWS, BLOCK_COLS> wide;
    shared_block<STEP_ROWS, BLOCK_RANKS> narrow;
};

/* Rows from `end` on become zeros, as do columns past the last. */
template <int Cols, int Stride>
__device__ __forceinline__ void copy_step(shared_rows<STEP_ROWS, Cols, Stride> to,
                                          const row_values &from, const sorted_rows &sorted,
                                          int first_row, int end, int first_col)
{
    for_each_vector<THREADS, STEP_ROWS, Cols>([&](int row, int col) {
        const bool has_col = first_col + col < from.t.cols;
        const int index = from.index_of(sorted, min(first_row + row, end - 1));
        cp_async(to.at(row, col), at<bf16>(from.t, index, has_col ? first_col + col : 0),
                 has_col && first_row + row < end);
    });
}

__global__ void __launch_bounds__(THREADS) grouped_gradient_kernel(const gradient_job job)
{
    const int first_col = static_cast<int>(blockIdx.x) * BLOCK_COLS;
    const int first_rank = static_cast<int>(blockIdx.y) * BLOCK_RANKS;
    const int first = job.sorted.starts[blockIdx.z], end = job.sorted.starts[blockIdx.z + 1];
    if (first == end && job.adds)
        return;

    accumulator<BLOCK_RANKS, BANDS> sums = {};
    pipeline(
        *static_cast<stage(*)[2]>(shared_memory()), NB_CEIL_DIV(end - first, STEP_ROWS),
        [&](stage &to, int step) {
            copy_step(to.wide[0], job.wide, job.sorted, first + step * STEP_ROWS, end, first_col);
            copy_step(to.narrow[0], job.narrow, job.sorted, first + step * STEP_ROWS, end,
                      first_rank);
        },
        [&](stage &from, int) {
            add_weighted_rows(sums, shared_transpose<decltype(from.wide[0])>{from.wide[0]},
                              from.narrow[0]);
        });

    float *gradient = job.gradient + blockIdx.z * job.expert_stride;
    for_each_value(sums, [&](int i, int half, int own_rank) {
        const int col = first_col + warp_row<BANDS>() + half_row(half),
                  rank = first_rank + own_rank;
        if (col >= job.wide.t.cols || rank >= job.rank)
            return;
        float &value = gradient[col * job.col_stride + rank * job.rank_stride];
        value = job.adds ? value + sums.values[i] : sums.values[i];
    });
}

void run(nb_stream *s, const gradient_job &job)
{
    const dim3 grid(static_cast<unsigned>(NB_CEIL_DIV(job.wide.t.cols, BLOCK_COLS)),
                    static_cast<unsigned>(NB_CEIL_DIV(job.rank, BLOCK_RANKS)),
                    static_cast<unsigned>(job.sorted.expert_count));
    enqueue(s, "a gradient of the experts' LoRA", grouped_gradient_kernel,
            {grid, THREADS, 2 * sizeof(stage)}, job);
}

} // namespace

void make_lora_gradients(nb_stream *s, const sorted_rows &sorted, const nb_linear_part &part,
                         row_values x, nb_tensor u, row_values dy, nb_tensor du, bool adds)
{
    const nb_tensor da = part.a_gradient, db = part.b_gradient;
    const int rank = static_cast<int>(db.cols);
    run(s, {sorted,
            x,
            {du},
            rank,
            static_cast<float *>(da.data),
            rank * da.stride,
            1,
            da.stride,
            adds});
    run(s, {sorted,
            dy,
            {u},
            rank,
            static_cast<float *>(db.data),
            dy.t.cols * db.stride,
            db.stride,
            1,
            adds});
}

} // namespace nb::grouped
