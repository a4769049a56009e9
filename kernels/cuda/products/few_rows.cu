/* With few rows, reading the weights sets the pace, and decoding them to memory first would move
 * nine times the bytes of NF4. So a lane decodes its piece of a weight into registers, which are
 * the tensor cores' left operand. The rows of x are the right one, eight at a time, from shared
 * memory.
 *
 * A sum may take its terms in any order, if both factors agree on it. A step has 128, and lane t of
 * each quad takes the 32 from 32 t on, so that it reads whole vectors of codes.
 *
 * A narrow weight would leave most of the card idle, so the sums are cut into parts, which a second
 * kernel adds in order. */
#include "kernels/cuda/products/few_rows.cuh"

#include "kernels/cuda/primitives/tile.cuh"
#include "kernels/cuda/products/pieces.cuh"
#include "kernels/cuda/rows/moves.cuh"

namespace nb
{
namespace
{

constexpr int THREADS = 4 * WARP_LANES, QUAD_LANES = 4;
constexpr int WARP_BANDS = 2, LANE_OUTPUTS = 2 * WARP_BANDS;
constexpr int BLOCK_OUTPUTS = THREADS / WARP_LANES * WARP_BANDS * BAND_ROWS;
constexpr int STEP = QUAD_LANES * PIECE_VALUES, STEP_VECTORS = STEP / VECTOR_VALUES;
constexpr int GROUP_ROWS = 8, ROW_GROUPS = NB_CUDA_FEW_ROWS / GROUP_ROWS;

/* Some rows of one weight. Its blocks follow those of the run before. */
struct weight_run {
    packed_weight packed = packed_weight(nb_weight{});
    int first_row = 0, row_count = 0;
    int first_output = 0, first_block = 0, end_block = 0;
    bool has_pieces = false;
};

struct few_rows_job {
    weight_run runs[NB_MAX_LINEAR_PARTS];
    nb_tensor x;
    nb_tensor parts; /* fp32 [parts x.rows, outputs] */
    int part_steps;
};

/* A row has each piece's first vector, then each one's second, and so on. With the padding, the two
 * rows that a quarter of a warp reads at once cover all 32 banks. */
struct x_stage {
    uint4 vectors[NB_CUDA_FEW_ROWS][STEP_VECTORS + QUAD_LANES];
};

struct few_rows_memory {
    float levels[16];
    x_stage stages[2];
};

/* With zeros past the end of x's rows, and of its last group of them. */
__device__ __forceinline__ void copy_step(x_stage &to, const nb_tensor &x, int first_col)
{
    const int vector = thread_index() % STEP_VECTORS, col = first_col + vector * VECTOR_VALUES;
    const int row_count = static_cast<int>(x.rows);
    for (int row = thread_index() / STEP_VECTORS; row < NB_ROUND_UP(row_count, GROUP_ROWS);
         row += THREADS / STEP_VECTORS) {
        const bool is_inside = row < row_count && col < x.cols;
        cp_async(&to.vectors[row][vector % PIECE_VECTORS * QUAD_LANES + vector / PIECE_VECTORS],
                 is_inside ? at<bf16>(x, row, col) : x.data, is_inside);
    }
}

using lane_sums = float[ROW_GROUPS][WARP_BANDS][4];
using lane_weights = uint4[LANE_OUTPUTS][PIECE_VECTORS];

__device__ __forceinline__ void multiply_step(lane_sums &sums, const lane_weights &w,
                                              const x_stage &from, int row_count)
{
#pragma unroll
    for (int group = 0; group < ROW_GROUPS; group++) {
        if (group * GROUP_ROWS >= row_count)
            break;
#pragma unroll
        for (int v = 0; v < PIECE_VECTORS; v++) {
            const uint4 x = from.vectors[group * GROUP_ROWS + lane_index() / QUAD_LANES]
                                        [v * QUAD_LANES + lane_index() % QUAD_LANES];
            const uint32_t b[] = {x.x, x.y, x.z, x.w};
#pragma unroll
            for (int band = 0; band < WARP_BANDS; band++) {
                const uint4 upper = w[2 * band][v], lower = w[2 * band + 1][v];
                const uint32_t a[] = {upper.x, lower.x, upper.y, lower.y,
                                      upper.z, lower.z, upper.w, lower.w};
                mma(sums[group][band], a, b);
                mma(sums[group][band], a + 4, b + 2);
            }
        }
    }
}

/* The grid's x counts the blocks of outputs, and y the parts of the sum. */
__global__ void __launch_bounds__(THREADS, 2) few_rows_kernel(const few_rows_job job)
{
    auto &memory = *static_cast<few_rows_memory *>(shared_memory());
    int index = 0;
    while (static_cast<int>(blockIdx.x) >= job.runs[index].end_block)
        index++;
    const weight_run &run = job.runs[index];
    const nb_weight &w = run.packed.w;
    run.packed.share_levels(memory.levels);

    const int row_count = static_cast<int>(job.x.rows), depth = static_cast<int>(job.x.cols);
    const int first_col = static_cast<int>(blockIdx.y) * job.part_steps * STEP;
    const int step_count = min(job.part_steps, NB_CEIL_DIV(depth - first_col, STEP));
    const int first_output = (static_cast<int>(blockIdx.x) - run.first_block) * BLOCK_OUTPUTS +
                             thread_index() / WARP_LANES * WARP_BANDS * BAND_ROWS +
                             lane_index() / QUAD_LANES;
    /* Past either edge a lane reads the weight's last values again, which meet zeros of x or are
     * never stored. */
    auto row_of = [&](int i) {
        return int64_t{run.first_row + min(first_output + i * BAND_ROWS / 2, run.row_count - 1)};
    };
    auto col_of = [&](int step) {
        return first_col + step * STEP + lane_index() % QUAD_LANES * PIECE_VALUES;
    };

    piece pieces[LANE_OUTPUTS] = {};
    auto fetch = [&](int step) {
#pragma unroll
        for (int i = 0; run.has_pieces && step < step_count && i < LANE_OUTPUTS; i++)
            pieces[i].fetch(w, row_of(i), min(col_of(step), depth - PIECE_VALUES));
    };
    lane_sums sums = {};
    fetch(0);
    pipeline(
        memory.stages, step_count,
        [&](x_stage &to, int step) { copy_step(to, job.x, first_col + step * STEP); },
        [&](const x_stage &from, int step) {
            lane_weights decoded;
            if (run.has_pieces) {
#pragma unroll
                for (int i = 0; i < LANE_OUTPUTS; i++)
                    pieces[i].decode(decoded[i], w, memory.levels);
            } else {
#pragma unroll
                for (int i = 0; i < LANE_OUTPUTS * PIECE_VECTORS; i++) {
                    const int col = min(col_of(step) + i % PIECE_VECTORS * VECTOR_VALUES,
                                        depth - VECTOR_VALUES);
                    decoded[i / PIECE_VECTORS][i % PIECE_VECTORS] =
                        load_bits(static_cast<const bf16 *>(w.values) +
                                  row_of(i / PIECE_VECTORS) * depth + col);
                }
                if (w.format == NB_WEIGHT_F16) {
#pragma unroll
                    for (int i = 0; i < LANE_OUTPUTS * PIECE_VECTORS; i++) {
                        uint4 &bits = decoded[i / PIECE_VECTORS][i % PIECE_VECTORS];
                        bits = narrow(widen_halves(bits));
                    }
                }
            }
            fetch(step + 1);
            multiply_step(sums, decoded, from, row_count);
        });

#pragma unroll
    for (int i = 0; i < ROW_GROUPS * WARP_BANDS * 4; i++) {
        const int group = i / (WARP_BANDS * 4), band = i / 4 % WARP_BANDS;
        const int row = group * GROUP_ROWS + lane_index() % QUAD_LANES * 2 + i % 2;
        const int output = first_output + i / 2 % LANE_OUTPUTS * BAND_ROWS / 2;
        if (row < row_count && output < run.row_count)
            *at<float>(job.parts, blockIdx.y * job.x.rows + row, run.first_output + output) =
                sums[group][band][i % 4];
    }
}

/* Blocks of NF4 run across the rows, unless those are whole blocks. */
bool has_pieces(const nb_weight &w)
{
    return is_in_pieces(w) && w.cols % NB_NF4_BLOCK_VALUES == 0;
}

/* y = scale * x times the stack's rows from `first_row` on. */
void multiply_run_of_rows(nb_stream *s, arena scratch, nb_tensor y, nb_tensor x,
                          const weight_stack &stack, int64_t first_row, float scale)
{
    few_rows_job job = {};
    int block_count = 0;
    int64_t top = -first_row; /* the weight's first row, as a column of y */
    for (int i = 0; i < stack.count; top += stack.weights[i++]->rows) {
        const nb_weight &w = *stack.weights[i];
        const int begin = static_cast<int>(NB_MAX(top, 0));
        const int count = static_cast<int>(NB_MAX(NB_MIN(top + w.rows, y.cols) - begin, 0));
        const int first_block = block_count;
        block_count += NB_CEIL_DIV(count, BLOCK_OUTPUTS);
        job.runs[i] = {
            packed_weight(w), static_cast<int>(begin - top), count, begin, first_block, block_count,
            has_pieces(w)};
    }
    const int64_t cols = NB_ROUND_UP(y.cols, VECTOR_VALUES), steps = NB_CEIL_DIV(x.cols, STEP);
    job.x = x;
    job.part_steps = static_cast<int>(NB_CEIL_DIV(steps, NB_CUDA_FEW_ROWS_OUTPUTS / cols));
    const int64_t part_count = NB_CEIL_DIV(steps, job.part_steps);
    job.parts = scratch.take(NB_F32, part_count * x.rows, cols);
    enqueue(s, "a linear of few rows", few_rows_kernel,
            {dim3(static_cast<unsigned>(block_count), static_cast<unsigned>(part_count)), THREADS,
             sizeof(few_rows_memory)},
            job);

    rearrangements sum;
    sum.add(sum_of_parts(y, nb_tensor_rows(job.parts, 0, x.rows), part_count,
                         x.rows * job.parts.stride, scale));
    rearrange(s, sum);
}

} // namespace

/* cuBLAS reads a single bf16 weight, such as the head, where it lies. */
bool suits_few_rows(const nb_stream *s, nb_tensor x, const weight_stack &stack)
{
    bool suits = s->limits.text_count > 0 && x.rows <= NB_CUDA_FEW_ROWS && !stack.scale &&
                 !is_used_in_place(stack);
    for (int i = 0; i < stack.count; i++)
        suits &= has_pieces(*stack.weights[i]) || nb_weight_bits(stack.weights[i]->format) == 16;
    return suits;
}

void multiply_few_rows(nb_stream *s, arena scratch, nb_tensor y, nb_tensor x,
                       const weight_stack &stack, float scale)
{
    const int64_t launch_count = NB_CEIL_DIV(y.cols, NB_CUDA_FEW_ROWS_OUTPUTS);
    const int64_t most_cols = NB_ROUND_UP(NB_CEIL_DIV(y.cols, launch_count), BLOCK_OUTPUTS);
    for (int64_t first = 0; first < y.cols; first += most_cols)
        multiply_run_of_rows(s, scratch,
                             nb_tensor_cols(y, first, NB_MIN(most_cols, y.cols - first)), x, stack,
                             first, scale);
}

} // namespace nb
