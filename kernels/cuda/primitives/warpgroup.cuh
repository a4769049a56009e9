/* The products of tile.cuh on sm_90, where a warpgroup makes them for its four bands at once.
 *
 * They only start. Until await_products has covered one, its sums may not be touched, and the
 * shared memory that it reads may not be written. */
#pragma once

#include "kernels/cuda/primitives/ptx_sm90.cuh"
#include "kernels/cuda/primitives/tile.cuh"

namespace nb
{

constexpr int WARPGROUP_ROWS = 4 * BAND_ROWS;

/* -- Shared memory as wgmma reads it -- */

constexpr int SWIZZLED = 0; /* in place of a stride */
constexpr int PANEL_COLS = 64, PANEL_ROW_BYTES = PANEL_COLS * sizeof(bf16);
constexpr int SWIZZLE_BYTES = 8 * PANEL_ROW_BYTES;

/* Panels of 64 columns, one after the other. Vector v of a panel's row r lies at place v ^ r % 8,
 * which keeps the banks apart without any padding. */
template <int Rows, int Cols> struct shared_rows<Rows, Cols, SWIZZLED> {
    static_assert(Cols % PANEL_COLS == 0 && Rows % 8 == 0);
    bf16 *data;

    __device__ __forceinline__ bf16 *at(int row, int col) const
    {
        int place = (col ^ (row & 7) * VECTOR_VALUES) & (PANEL_COLS - 1);
        return data + (col & -PANEL_COLS) * Rows + row * PANEL_COLS + place;
    }

    /* wgmma's descriptor of the part from a row and a column on, which are multiples of 8 and 16.
     * It has the address, the distances of two vectors and of two runs of eight rows, and the kind
     * of swizzle. */
    __device__ __forceinline__ uint64_t describe(int row, int col) const
    {
        constexpr uint64_t LAYOUT =
            uint64_t{1} << 16 | uint64_t{SWIZZLE_BYTES / 16} << 32 | uint64_t{1} << 62;
        int offset = (col & -PANEL_COLS) * Rows + row * PANEL_COLS + col % PANEL_COLS;
        return LAYOUT | (shared_address(data) / 16 + static_cast<uint32_t>(offset) / VECTOR_VALUES);
    }
};

template <int Rows, int Cols> using swizzled_rows = shared_rows<Rows, Cols, SWIZZLED>;

/* As shared_block. The swizzle is one of addresses, hence the alignment. */
template <int Rows, int Cols, int Count = 1> struct alignas(SWIZZLE_BYTES) swizzled_block {
    bf16 values[Count][Rows * Cols];
    uint4 paddings[Rows];

    __device__ __forceinline__ swizzled_rows<Rows, Cols> operator[](int matrix)
    {
        return {values[matrix]};
    }

    template <class T> __device__ __forceinline__ T *padding(int row)
    {
        return reinterpret_cast<T *>(&paddings[row]);
    }
};

/* As await_copies, for memory that wgmma reads next. It covers ordinary stores too. */
__device__ __forceinline__ void await_copies_for_wgmma()
{
    cp_async_commit();
    cp_async_wait<0>();
    publish_to_wgmma();
    __syncthreads();
}

/* -- Products -- */

template <int Cols> __device__ __forceinline__ void pin_sums(accumulator<Cols> &c)
{
    for_each_value(c, [&](int i, int, int) { pin_register(c.values[i]); });
}

/* Waits for all but the `Pending` products that started last. `sums` are those that it frees. */
template <int Pending, class... Sums> __device__ __forceinline__ void await_products(Sums &...sums)
{
    wgmma_wait<Pending>();
    (pin_sums(sums), ...);
}

/* c = dot_rows(own, step), where `own` is in registers. */
template <int Rows, int Cols>
__device__ __forceinline__ void start_dot_rows(accumulator<Rows> &c, const operand<Cols> &own,
                                               swizzled_rows<Rows, Cols> step)
{
    static_assert(Rows % 64 == 0);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < Cols; k += 16) {
#pragma unroll
        for (int n = 0; n < Rows; n += 64) {
            const uint32_t *a = own.fragments[0][k / 16].registers;
            if (k == 0)
                wgmma_from_registers<false, false>(&c.values[n / 2], a, step.describe(n, k));
            else
                wgmma_from_registers<true, false>(&c.values[n / 2], a, step.describe(n, k));
        }
    }
    wgmma_commit();
}

/* The same, where it is the warpgroup's rows of a shared tile. */
template <int TileRows, int Rows, int Cols>
__device__ __forceinline__ void start_dot_rows(accumulator<Rows> &c,
                                               swizzled_rows<TileRows, Cols> tile,
                                               swizzled_rows<Rows, Cols> step)
{
    const int first = as_uniform(warp_row() & -WARPGROUP_ROWS);
    wgmma_fence();
    wgmma<Rows, false>(c.values, tile.describe(first, 0), step.describe(0, 0));
#pragma unroll
    for (int k = 16; k < Cols; k += 16)
        wgmma<Rows, true>(c.values, tile.describe(first, k), step.describe(0, k));
    wgmma_commit();
}

/* As add_weighted_rows. */
template <int Rows, int Cols>
__device__ __forceinline__ void start_adding_rows(accumulator<Cols> &c, operand<Rows> weights,
                                                  swizzled_rows<Rows, Cols> step)
{
#pragma unroll
    for (int i = 0; i < Rows / 4; i++)
        pin_register(weights.fragments[0][i / 4].registers[i % 4]);
    pin_sums(c);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < Rows; k += 16) {
#pragma unroll
        for (int n = 0; n < Cols; n += PANEL_COLS)
            wgmma_from_registers<true, true>(
                &c.values[n / 2], weights.fragments[0][k / 16].registers, step.describe(k, n));
    }
    wgmma_commit();
}

} // namespace nb
