/* A block multiplies a tile of one expert's rows by two panels of that expert's matrix, which give
 * 64 outputs each. A step of the sum goes through shared memory:
 *
 *   rows of x, gathered  --cp.async-------------------->  stage  --mma-->  sums
 *   a panel's codes      --fetch-->  registers  --decode-->
 *
 * While one stage is multiplied, the other fills, and the codes for the step after are on their
 * way. Every format is bf16 by then, so the format is no parameter of the template, and a LoRA is
 * just some more steps.
 *
 * Two warps share a panel, and take the tile's bands of 16 rows in turn. Bands without rows are
 * left out. No sum depends on where its row lies. */
#include "kernels/cuda/experts/grouped_finish.cuh"
#include "kernels/cuda/products/pieces.cuh"

namespace nb::grouped
{
namespace
{

constexpr int PANEL_THREADS = THREADS / PANEL_COUNT, PANEL_WARPS = PANEL_THREADS / WARP_LANES;
constexpr int TILE_BANDS = TILE_ROWS / BAND_ROWS, WARP_BANDS = TILE_BANDS / PANEL_WARPS;
constexpr int STEP_VECTORS = STEP / VECTOR_VALUES, STEP_PIECES = STEP / PIECE_VALUES;
constexpr int THREAD_PIECES = PANEL_COLS * STEP_PIECES / PANEL_THREADS;
static_assert(THREADS == BAND_ROWS * STEP_VECTORS, "a thread copies one vector of each band");
static_assert(PANEL_COLS == STEP, "a panel has one shape in both directions");

/* Each expert's matrix, one below the other. */
struct stack {
    nb_tensor values; /* if they are bf16, and else just their shape */
    int rows;         /* of one */
    bool has_vectors;

    stack(nb_tensor all, int expert_count)
        : values(all), rows(static_cast<int>(all.rows / expert_count)),
          has_vectors(is_in_vectors(all))
    {
    }
};

struct product_job {
    sorted_rows sorted;
    row_values x, u;
    stack matrix, lora;   /* for x and for u */
    packed_weight packed; /* the matrix, unless it is bf16 */
    bool has_pieces;
    outputs out;
};

using panel = shared_rows<STEP, STEP, shared_block<STEP, STEP>::STRIDE>;

struct stage {
    shared_block<TILE_ROWS, STEP> x;
    shared_block<STEP, STEP> panels[PANEL_COUNT]; /* as the matrix stores them */
};

struct product_memory {
    float levels[16];
    union {
        stage stages[2];
        tile_sums sums;
    };
};

__device__ __forceinline__ int panel_index()
{
    return thread_index() / PANEL_THREADS;
}

/* A place in one expert's matrix. */
struct corner {
    int row, col;
};

/* -- Filling a stage -- */

/* `indices` are those in x.t of this thread's row in each band. */
__device__ __forceinline__ void copy_step(stage &to, const nb_tensor &x,
                                          const int (&indices)[TILE_BANDS], int row_count, int k)
{
    const int row = thread_index() / STEP_VECTORS,
              col = thread_index() % STEP_VECTORS * VECTOR_VALUES;
    const bool has_col = k + col < x.cols;
    const int rows_inside = has_col ? row_count - row : 0;
    /* So that a row's address takes one instruction. */
    const auto *from = reinterpret_cast<const char *>(at<bf16>(x, 0, has_col ? k + col : 0));
    const auto stride_bytes = static_cast<uint32_t>(x.stride * int64_t{sizeof(bf16)});
#pragma unroll
    for (int band = 0; band < TILE_BANDS; band++) {
        /* A branch for each band would cost more than the zeros that it saves. */
        if (band == TILE_BANDS / 2 && row_count <= band * BAND_ROWS)
            break;
        cp_async(to.x[0].at(band * BAND_ROWS + row, col),
                 from + uint64_t{static_cast<uint32_t>(indices[band])} * stride_bytes,
                 band * BAND_ROWS < rows_inside);
    }
}

/* Calls visit(vector, row, col) for this thread's vectors of the panel that starts at `first`. */
template <class Visit>
__device__ __forceinline__ void for_panel_vectors(panel to, corner first, Visit visit)
{
    const int col = thread_index() % STEP_VECTORS * VECTOR_VALUES;
#pragma unroll 1
    for (int row = thread_index() % PANEL_THREADS / STEP_VECTORS; row < STEP;
         row += PANEL_THREADS / STEP_VECTORS)
        visit(to.at(row, col), first.row + row, first.col + col);
}

/* With zeros beyond the edges of the expert's matrix, which may be a LoRA's of any rank. */
__device__ __forceinline__ void copy_panel(panel to, const stack &from, int expert, corner first)
{
    const int cols = static_cast<int>(from.values.cols);
    const bf16 *matrix = at<bf16>(from.values, int64_t{expert} * from.rows, 0);
    for_panel_vectors(to, first, [&](bf16 *vector, int row, int col) {
        const bool is_inside = row < from.rows && col < cols;
        const bf16 *values = is_inside ? matrix + row * from.values.stride + col : matrix;
        if (from.has_vectors) {
            cp_async(vector, values, is_inside);
            return;
        }
        float8 x;
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            x[i] = is_inside && col + i < cols ? __bfloat162float(values[i]) : 0;
        *reinterpret_cast<uint4 *>(vector) = narrow(x);
    });
}

/* For fp16, fp32, and FP8 whose scale can change within a piece. It waits for its loads. */
__device__ __forceinline__ void convert_panel(panel to, const packed_weight &packed,
                                              int64_t expert_row, corner first)
{
    for_panel_vectors(to, first, [&](bf16 *vector, int row, int col) {
        *reinterpret_cast<uint4 *>(vector) =
            narrow(packed.w.format == NB_WEIGHT_FP8
                       ? fp8_decoder(packed)(packed.w, expert_row + row, col)
                       : unquantized_decoder(packed)(packed.w, expert_row + row, col));
    });
}

/* Where in its panel one of this thread's pieces lies. Two lanes read a sector of 4-bit codes. */
__device__ __forceinline__ corner piece_corner(int i)
{
    const int index = i * PANEL_THREADS + thread_index() % PANEL_THREADS;
    return {index / STEP_PIECES, index % STEP_PIECES * PIECE_VALUES};
}

/* -- Multiplying it -- */

using warp_sums = accumulator<PANEL_COLS, WARP_BANDS>;

/* The first row in the tile of one of the warp's bands. */
__device__ __forceinline__ int band_row(int band)
{
    return (band * PANEL_WARPS + thread_index() / WARP_LANES % PANEL_WARPS) * BAND_ROWS;
}

template <direction Way, int Bands>
__device__ __forceinline__ void multiply_bands(warp_sums &sums, stage &from)
{
    const panel w = from.panels[panel_index()][0];
    const int lane = lane_index();
#pragma unroll
    for (int k = 0; k < STEP; k += 16) {
        fragment a[Bands], b;
#pragma unroll
        for (int band = 0; band < Bands; band++)
            ldmatrix(a[band].registers,
                     from.x[0].at(band_row(band) + lane % 16, k + lane / 16 * 8));
#pragma unroll
        for (int n = 0; n < PANEL_COLS; n += 16) {
            if (Way == direction::forward)
                ldmatrix(b.registers, w.at(n + lane % 8 + lane / 16 * 8, k + lane / 8 % 2 * 8));
            else
                ldmatrix_trans(b.registers, w.at(k + lane % 16, n + lane / 16 * 8));
#pragma unroll
            for (int band = 0; band < Bands; band++) {
                float *c = &sums.values[band * sums.BAND_VALUES + n / 2];
                mma(c, a[band].registers, &b.registers[0]);
                mma(c + 4, a[band].registers, &b.registers[2]);
            }
        }
    }
}

/* One branch for a whole step, as branches within it would keep loads from running ahead. */
template <direction Way, int Bands = WARP_BANDS>
__device__ __forceinline__ void multiply_step(warp_sums &sums, stage &from, int row_count)
{
    if (band_row(Bands - 1) < row_count)
        multiply_bands<Way, Bands>(sums, from);
    else if constexpr (Bands > 1)
        multiply_step<Way, Bands - 1>(sums, from, row_count);
}

__device__ __forceinline__ void share_sums(tile_sums &to, const warp_sums &sums, int row_count)
{
    for_each_pair(sums, [&](int i, int half, int col) {
        const int first = band_row(half / 2);
        if (first < row_count)
            *reinterpret_cast<float2 *>(
                to.at(first + half_row(half % 2), panel_index() * PANEL_COLS + col)) = {
                sums.values[i], sums.values[i + 1]};
    });
    __syncthreads();
}

template <direction Way>
__global__ void __launch_bounds__(THREADS, 2) grouped_product_kernel(const product_job job)
{
    /* Blocks that run together share their rows of x. */
    const int across = static_cast<int>(blockIdx.x) % job.out.tiles_across;
    const tile own = job.sorted.tiles[static_cast<int>(blockIdx.x) / job.out.tiles_across];
    if (own.row_count == 0)
        return;
    product_memory &memory = *static_cast<product_memory *>(shared_memory());
    job.packed.share_levels(memory.levels);

    const int first_output = job.out.first_of(across, panel_index());
    const bool has_panel = first_output < job.out.count;
    const int64_t expert_row = int64_t{own.expert} * job.matrix.rows;
    const int x_steps = NB_CEIL_DIV(static_cast<int>(job.x.t.cols), STEP);
    const int u_steps = NB_CEIL_DIV(static_cast<int>(job.u.t.cols), STEP);
    auto corner_at = [&](int k) {
        return Way == direction::forward ? corner{first_output, k} : corner{k, first_output};
    };

    int indices[TILE_BANDS];
    auto find_rows = [&](const row_values &values) {
#pragma unroll
        for (int band = 0; band < TILE_BANDS; band++) {
            int row = min(band * BAND_ROWS + thread_index() / STEP_VECTORS, own.row_count - 1);
            indices[band] = values.index_of(job.sorted, own.first_row + row);
        }
    };
    piece pieces[THREAD_PIECES] = {};
    auto fetch = [&](int step) {
        if (!job.has_pieces || !has_panel || step >= x_steps)
            return;
        const corner first = corner_at(step * STEP);
#pragma unroll
        for (int i = 0; i < THREAD_PIECES; i++)
            pieces[i].fetch(job.packed.w, expert_row + first.row + piece_corner(i).row,
                            first.col + piece_corner(i).col);
    };
    auto fill_for_x = [&](stage &to, int step) {
        const panel w = to.panels[panel_index()][0];
        copy_step(to, job.x.t, indices, own.row_count, step * STEP);
        if (!has_panel)
            return;
        if (job.has_pieces) {
#pragma unroll
            for (int i = 0; i < THREAD_PIECES; i++)
                pieces[i].decode(
                    reinterpret_cast<uint4 *>(w.at(piece_corner(i).row, piece_corner(i).col)),
                    job.packed.w, memory.levels);
            fetch(step + 1);
        } else if (job.matrix.values.data) {
            copy_panel(w, job.matrix, own.expert, corner_at(step * STEP));
        } else {
            convert_panel(w, job.packed, expert_row, corner_at(step * STEP));
        }
    };
    auto fill_for_u = [&](stage &to, int step) {
        find_rows(job.u);
        copy_step(to, job.u.t, indices, own.row_count, step * STEP);
        if (has_panel)
            copy_panel(to.panels[panel_index()][0], job.lora, own.expert, corner_at(step * STEP));
    };

    warp_sums sums = {};
    fetch(0);
    find_rows(job.x);
    pipeline(
        memory.stages, x_steps + u_steps,
        [&](stage &to, int step) {
            if (step < x_steps)
                fill_for_x(to, step);
            else
                fill_for_u(to, step - x_steps);
        },
        [&](stage &from, int) {
            if (has_panel)
                multiply_step<Way>(sums, from, own.row_count);
        });
    share_sums(memory.sums, sums, own.row_count);

    if (!job.out.has_glu)
        store_sums(job.out, memory.sums, own, across);
    else if (Way == direction::forward)
        store_through_glu(job.out, memory.sums, own, across);
    else
        store_through_glu_backward(job.out, memory.sums, own, across, job.sorted.weights);
}

void run(nb_stream *s, direction way, const product_job &job)
{
    NB_ASSERT(job.x.t.stride <= INT32_MAX);
    enqueue(s, "a product of the experts",
            way == direction::forward ? grouped_product_kernel<direction::forward>
                                      : grouped_product_kernel<direction::backward>,
            {grid_of(int64_t{job.sorted.tile_count} * job.out.tiles_across), THREADS,
             sizeof(product_memory)},
            job);
}

} // namespace

void multiply(nb_stream *s, direction way, const sorted_rows &sorted, nb_tensor y, row_values x,
              const nb_linear_part &part, nb_tensor u, const fused_glu *glu)
{
    const nb_weight &w = part.weight;
    const bool is_forward = way == direction::forward;
    void *bf16_values = w.format == NB_WEIGHT_BF16 ? const_cast<void *>(w.values) : nullptr;
    const stack matrix(nb_matrix(bf16_values, NB_BF16, w.rows, w.cols), sorted.expert_count);
    const stack lora(is_forward ? part.b : part.a, sorted.expert_count);
    assert_unquantized(part.bias);
    outputs out(way, y, is_forward ? matrix.rows : w.cols, glu);
    if (is_forward)
        out.bias = part.bias;
    run(s, way,
        {sorted,
         x,
         {part.a.data ? u : nb_tensor{}},
         matrix,
         lora,
         packed_weight(w),
         is_in_pieces(w),
         out});
}

void project(nb_stream *s, direction way, const sorted_rows &sorted, nb_tensor u, row_values x,
             const nb_linear_part &part, float scale)
{
    const stack matrix(way == direction::forward ? part.a : part.b, sorted.expert_count);
    outputs out(way, u, u.cols, nullptr);
    out.scale = scale;
    run(s, way, {sorted, x, {}, matrix, matrix, packed_weight(nb_weight{}), false, out});
}

} // namespace nb::grouped
