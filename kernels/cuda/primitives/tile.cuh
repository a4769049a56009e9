/* The moves that kernels on the tensor cores are made of.
 *
 * A block works on a tile of rows, and each of its warps owns one or two bands of 16 of them. The
 * rows that they are multiplied with pass through shared memory, a step at a time:
 *
 *   global_rows --copy_rows--> shared_rows --load_operand--> operand --products--> accumulator
 *
 * Every loop here has constant bounds and is unrolled, which keeps the arrays in registers. */
#pragma once

#include "kernels/cuda/primitives/threads.cuh"

namespace nb
{

constexpr int BAND_ROWS = 16;

/* The least that is not below `count`. */
__host__ __device__ constexpr int power_of_two_from(int count)
{
    int power = 1;
    while (power < count)
        power *= 2;
    return power;
}

__device__ __forceinline__ int thread_index()
{
    return static_cast<int>(threadIdx.x);
}

/* threadIdx.x is divided while it is unsigned, as a signed division costs registers. */
__device__ __forceinline__ int lane_index()
{
    return static_cast<int>(threadIdx.x % WARP_LANES);
}

/* The first of this warp's rows in the block's tile. */
template <int Bands = 1> __device__ __forceinline__ int warp_row()
{
    return static_cast<int>(threadIdx.x / WARP_LANES) * Bands * BAND_ROWS;
}

/* -- Global and shared memory -- */

/* Some columns of a tensor's rows, such as one head's up to the end of their example. */
template <class T> struct global_rows {
    T *data;
    int stride, count;

    __device__ __forceinline__ T *operator[](int row) const
    {
        return data + int64_t{row} * stride;
    }

    __device__ __forceinline__ global_rows from(int row) const
    {
        return {(*this)[row], stride, count - row};
    }
};

/* Some columns of a shared_block. */
template <int Rows, int Cols, int Stride> struct shared_rows {
    bf16 *data;

    __device__ __forceinline__ bf16 *at(int row, int col) const
    {
        return data + row * Stride + col;
    }
};

/* Matrices [Rows, Cols], side by side. A vector of padding starts each row four banks after the one
 * above. So the same vector of eight rows, which is what ldmatrix reads at once, covers all 32. */
template <int Rows, int Cols, int Count = 1> struct alignas(16) shared_block {
    static constexpr int STRIDE = Count * Cols + VECTOR_VALUES;
    bf16 values[Rows * STRIDE];

    __device__ __forceinline__ shared_rows<Rows, Cols, STRIDE> operator[](int matrix)
    {
        return {values + matrix * Cols};
    }

    /* A row's padding is free for 16 bytes of anything else. */
    template <class T> __device__ __forceinline__ T *padding(int row)
    {
        return reinterpret_cast<T *>(values + row * STRIDE + Count * Cols);
    }
};

/* Calls visit(row, col) for this thread's share of the block's vectors, neighbours side by side. A
 * row gets a power of two of threads, so that a thread keeps its column; some may then be idle. */
template <int Threads, int Rows, int Cols, class Visit>
__device__ __forceinline__ void for_each_vector(Visit visit)
{
    constexpr int ROW_THREADS = power_of_two_from(Cols / VECTOR_VALUES);
    static_assert(Threads % ROW_THREADS == 0 && Rows % (Threads / ROW_THREADS) == 0);
    int col = static_cast<int>(threadIdx.x % ROW_THREADS) * VECTOR_VALUES;
    if (ROW_THREADS * VECTOR_VALUES > Cols && col >= Cols)
        return;
#pragma unroll
    for (int row = 0; row < Rows; row += Threads / ROW_THREADS)
        visit(row + static_cast<int>(threadIdx.x / ROW_THREADS), col);
}

/* Starts to copy. Rows past the end become zeros, so nothing of the next example, not even a NaN,
 * can reach this one. So do the columns from `col_count` on. */
template <class T>
__device__ __forceinline__ void copy_vector(T *to, global_rows<T> from, int row, int col = 0,
                                            int col_count = INT32_MAX)
{
    bool has_col = col < col_count;
    cp_async(to, from[min(row, from.count - 1)] + (has_col ? col : 0), row < from.count && has_col);
}

template <int Threads, int Rows, int Cols, int Stride>
__device__ __forceinline__ void copy_rows(shared_rows<Rows, Cols, Stride> to,
                                          global_rows<bf16> from, int col_count = INT32_MAX)
{
    for_each_vector<Threads, Rows, Cols>(
        [&](int row, int col) { copy_vector(to.at(row, col), from, row, col, col_count); });
}

/* Waits until all of the block's copies have arrived. */
__device__ __forceinline__ void await_copies()
{
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
}

/* Double buffering: runs compute(stage, step) for each step while load(stage, step + 1) fills the
 * other stage. The stages may overlay anything that the block uses before or after. */
template <class Stage, class Load, class Compute>
__device__ __forceinline__ void pipeline(Stage (&stages)[2], int step_count, Load load,
                                         Compute compute)
{
    /* The first load is inside the loop, as a second copy of its addresses would cost registers. */
    for (int step = -1; step < step_count; step++) {
        /* One barrier says both that this stage is full and that all have left the other. */
        await_copies();
        if (step + 1 < step_count)
            load(stages[(step + 1) & 1], step + 1);
        if (step >= 0)
            compute(stages[step & 1], step);
    }
    __syncthreads();
}

/* -- Registers -- */

/* A warp's bf16 [16, 16], as mma's A fragment or as two of its B fragments. */
struct fragment {
    uint32_t registers[4];
};

/* A warp's bf16 [16 Bands, Cols], as A fragments. */
template <int Cols, int Bands = 1> struct operand {
    fragment fragments[Bands][Cols / 16];
};

/* A warp's fp32 [16 Bands, Cols], as mma's C fragments side by side, a band after the other. Of
 * each band a lane holds part of two rows, its "halves". The four lanes of a quad hold all of those
 * rows. */
template <int Cols, int Bands = 1> struct accumulator {
    static constexpr int COLS = Cols, BAND_VALUES = Cols / 2;
    float values[Bands * BAND_VALUES];
};

/* Which of the warp's rows a half is. */
__device__ __forceinline__ int half_row(int half)
{
    return lane_index() / 4 + 8 * half;
}

/* Calls visit(i, half, col) for each values[i] that this lane has of such an accumulator. */
template <int Cols, int Bands, class Visit>
__device__ __forceinline__ void for_each_value(const accumulator<Cols, Bands> &, Visit visit)
{
#pragma unroll
    for (int i = 0; i < Bands * Cols / 2; i++) {
        int band = i / (Cols / 2), j = i % (Cols / 2);
        visit(i, 2 * band + j / 2 % 2, j / 4 * 8 + lane_index() % 4 * 2 + j % 2);
    }
}

/* The same for pairs: values[i] and values[i + 1] are neighbours in a row. */
template <int Cols, int Bands, class Visit>
__device__ __forceinline__ void for_each_pair(const accumulator<Cols, Bands> &c, Visit visit)
{
    for_each_value(c, [&](int i, int half, int col) {
        if (i % 2 == 0)
            visit(i, half, col);
    });
}

__device__ __forceinline__ float quad_max(float x)
{
    return lane_reduce(max_of{}, x, 4);
}

__device__ __forceinline__ float quad_sum(float x)
{
    return lane_reduce(sum_of{}, x, 4);
}

/* The transpose of a shared matrix, whose columns are then the rows that warps own. */
template <class Shared> struct shared_transpose {
    Shared stored;
};

/* Columns k to k + 15 of one of the warp's own bands, from its registers or from a shared tile. */
template <int Bands, int Cols>
__device__ __forceinline__ fragment own_fragment(const operand<Cols, Bands> &a, int band, int k)
{
    return a.fragments[band][k / 16];
}

template <int Bands, int Rows, int Cols, int Stride>
__device__ __forceinline__ fragment own_fragment(shared_rows<Rows, Cols, Stride> tile, int band,
                                                 int k)
{
    int first = warp_row<Bands>() + band * BAND_ROWS;
    fragment a;
    ldmatrix(a.registers, tile.at(first + lane_index() % 16, k + lane_index() / 16 * 8));
    return a;
}

template <int Bands, class Shared>
__device__ __forceinline__ fragment own_fragment(shared_transpose<Shared> tile, int band, int k)
{
    int first = warp_row<Bands>() + band * BAND_ROWS, lane = lane_index();
    fragment a;
    ldmatrix_trans(a.registers,
                   tile.stored.at(k + lane % 8 + lane / 16 * 8, first + lane / 8 % 2 * 8));
    return a;
}

template <int Bands, int Rows, int Cols, int Stride>
__device__ __forceinline__ operand<Cols, Bands> load_operand(shared_rows<Rows, Cols, Stride> tile)
{
    operand<Cols, Bands> a;
#pragma unroll
    for (int i = 0; i < Bands * Cols / 16; i++)
        a.fragments[i % Bands][i / Bands] = own_fragment<Bands>(tile, i % Bands, i / Bands * 16);
    return a;
}

/* Two C fragments side by side have the layout of an A fragment. So one product feeds the next
 * without a value leaving its lane, and scores never reach memory. */
template <int Cols, int Bands>
__device__ __forceinline__ operand<Cols, Bands> to_operand(const accumulator<Cols, Bands> &c)
{
    operand<Cols, Bands> a;
    for_each_pair(c, [&](int i, int half, int) {
        a.fragments[half / 2][i % (Cols / 2) / 8].registers[i / 2 % 4] =
            round_pair(c.values[i], c.values[i + 1]);
    });
    return a;
}

/* c += own[16 Bands, Length] b[Length, Cols], where load_b(registers, k, n) gives 16 x 16 of b.
 * Each load of b serves all the bands, which is what a second one gains. */
template <int Length, int Cols, int Bands, class Own, class LoadB>
__device__ __forceinline__ void add_product(accumulator<Cols, Bands> &c, const Own &own,
                                            LoadB load_b)
{
#pragma unroll
    for (int k = 0; k < Length; k += 16) {
        fragment a[Bands], b;
#pragma unroll
        for (int band = 0; band < Bands; band++)
            a[band] = own_fragment<Bands>(own, band, k);
#pragma unroll
        for (int n = 0; n < Cols; n += 16) {
            load_b(b.registers, k, n);
#pragma unroll
            for (int band = 0; band < Bands; band++) {
                float *sums = &c.values[band * c.BAND_VALUES + n / 2];
                mma(sums, a[band].registers, &b.registers[0]);
                mma(sums + 4, a[band].registers, &b.registers[2]);
            }
        }
    }
}

/* own step^T: the dot product of each of the warp's rows with each of the step's. */
template <int Bands, class Own, int Rows, int Cols, int Stride>
__device__ __forceinline__ accumulator<Rows, Bands> dot_rows(const Own &own,
                                                             shared_rows<Rows, Cols, Stride> step)
{
    int row = lane_index() % 8 + lane_index() / 16 * 8, col = lane_index() / 8 % 2 * 8;
    accumulator<Rows, Bands> c = {};
    add_product<Cols>(c, own,
                      [&](uint32_t *b, int k, int n) { ldmatrix(b, step.at(n + row, k + col)); });
    return c;
}

/* c += weights step, where `weights` are the warp's own rows. */
template <int Bands, class Own, int Rows, int Cols, int Stride>
__device__ __forceinline__ void add_weighted_rows(accumulator<Cols, Bands> &c, const Own &weights,
                                                  shared_rows<Rows, Cols, Stride> step)
{
    int row = lane_index() % 16, col = lane_index() / 16 * 8;
    add_product<Rows>(c, weights, [&](uint32_t *b, int k, int n) {
        ldmatrix_trans(b, step.at(k + row, n + col));
    });
}

/* The block rounds its tile to bf16, and leaves it where any thread can read whole vectors. */
template <int Bands, int Rows, int Cols, int Stride>
__device__ __forceinline__ void share_tile(shared_rows<Rows, Cols, Stride> to,
                                           const accumulator<Cols, Bands> &c)
{
    for_each_pair(c, [&](int i, int half, int col) {
        *reinterpret_cast<uint32_t *>(to.at(warp_row<Bands>() + half_row(half), col)) =
            round_pair(c.values[i], c.values[i + 1]);
    });
    __syncthreads();
}

/* A lane's values are scattered, so they go by way of shared memory and leave as whole vectors. */
template <int Bands, int Rows, int Cols, int Stride>
__device__ __forceinline__ void store_tile(global_rows<bf16> to, const accumulator<Cols, Bands> &c,
                                           shared_rows<Rows, Cols, Stride> via)
{
    share_tile(via, c);
    for_each_vector<Rows / (Bands * BAND_ROWS) * WARP_LANES, Rows, Cols>([&](int row, int col) {
        if (row < to.count)
            *reinterpret_cast<uint4 *>(to[row] + col) = load_bits(via.at(row, col));
    });
}

/* The block stores its tile unrounded. A quad's pairs are 32 bytes in a row, a whole sector. */
template <int Cols, int Bands>
__device__ __forceinline__ void store_part(global_rows<float> to, const accumulator<Cols, Bands> &c)
{
    to = to.from(warp_row<Bands>());
    float *rows[2 * Bands];
#pragma unroll
    for (int half = 0; half < 2 * Bands; half++)
        rows[half] = to[half_row(half)];
    for_each_pair(c, [&](int i, int half, int col) {
        if (half_row(half) < to.count)
            *reinterpret_cast<float2 *>(rows[half] + col) = {c.values[i], c.values[i + 1]};
    });
}

} // namespace nb
