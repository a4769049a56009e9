/* Takes a tile of queries through RoPE on its way to or from shared memory, which saves a trip
 * through global memory. A pair may lie in two strips, so here the block works on whole heads. */
#pragma once

#include "kernels/cuda/attention/attention_schedule.cuh"
#include "kernels/cuda/rows/rope.cuh"

namespace nb::flash
{

/* Calls visit(row, slice) for this thread's share of the tile. Rows past the limb's end repeat
 * its last, and are not inside. */
template <class Tiling, class Visit>
__device__ __forceinline__ void for_each_slice(const nb_rope &rope, tile_job job, int head,
                                               Visit visit)
{
    constexpr int LANES = head_lanes(Tiling::HEAD_SIZE);
    int thread = Tiling::strip_index() * Tiling::STRIP_THREADS + thread_index();
#pragma unroll 4
    for (int first = 0; first < Tiling::TILE_ROWS; first += Tiling::THREADS / LANES) {
        int row = first + thread / LANES, query = job.first_query<Tiling>() + row;
        visit(row,
              head_slice(rope, Tiling::HEAD_SIZE, job.first_row + min(query, job.row_count - 1),
                         head, thread % LANES, query < job.row_count));
    }
}

/* As rope and then copy_rows. */
template <class Tiling, class Shared>
__device__ __forceinline__ void load_through_rope(Shared to, const nb_tensor &x,
                                                  const nb_rope &rope, tile_job job, int head)
{
    for_each_slice<Tiling>(rope, job, head, [&](int row, const head_slice &slice) {
        slice.write_shared(to, row, rope_of(slice, x, rope));
    });
}

/* As store_tile and then rope_backward. */
template <class Tiling, class Shared>
__device__ __forceinline__ void
store_through_rope(const nb_tensor &dx, const typename Tiling::sum &dq, Shared via,
                   const nb_tensor &x, const nb_rope &rope, tile_job job, int head)
{
    share_tile(Tiling::strip(via), dq);
    for_each_slice<Tiling>(rope, job, head, [&](int row, const head_slice &slice) {
        slice.write(dx, rope_gradient(slice, slice.read_shared(via, row), x, rope));
    });
}

} // namespace nb::flash
