/* Lists a micro-batch's tiles, the deepest first. A grid of limbs by tiles would be nearly all
 * idle blocks when many short limbs lie beside a long one, and could start the long one last. */
#include "kernels/cuda/attention/attention_schedule.cuh"

#include <algorithm>

namespace nb::flash
{
namespace
{

/* The count, over all limbs, of tiles deeper than `depth`. */
__device__ int count_deeper_tiles(const nb_limb *limbs, int limb_count, int tile_rows, int depth)
{
    int count = 0;
    for (int limb = lane_index(); limb < limb_count; limb += WARP_LANES)
        count += max(NB_CEIL_DIV(limbs[limb].row_count, tile_rows) - 1 - depth, 0);
    for (int distance = WARP_LANES / 2; distance > 0; distance /= 2)
        count += __shfl_xor_sync(ALL_LANES, count, distance);
    return count;
}

/* A counting sort with one warp for each depth: its jobs follow all the deeper ones, in the order
 * of their limbs. */
__global__ void list_attention_jobs(tile_job *jobs, int job_count, const nb_limb *limbs,
                                    int limb_count, int tile_rows)
{
    int depth = static_cast<int>(blockIdx.x);
    int next = count_deeper_tiles(limbs, limb_count, tile_rows, depth);
    for (int first = 0; first < limb_count; first += WARP_LANES) {
        int limb = first + lane_index();
        int length = limb < limb_count ? limbs[limb].row_count : 0;
        bool has_tile = length > depth * tile_rows;
        unsigned lanes_with_tile = __ballot_sync(ALL_LANES, has_tile);
        unsigned lower_lanes = (1U << lane_index()) - 1;
        if (has_tile)
            jobs[next + __popc(lanes_with_tile & lower_lanes)] = {
                {limbs[limb].first_row, length}, depth, limb};
        next += __popc(lanes_with_tile);
    }
    if (depth == 0)
        for (int spare = next + lane_index(); spare < job_count; spare += WARP_LANES)
            jobs[spare] = {};
}

} // namespace

schedule make_schedule(nb_stream *s, arena &scratch, const nb_attention *attention,
                       int64_t token_count, int tile_rows)
{
    /* The most tiles that there can be: each limb may end in a tile of one row. */
    int64_t limb_count = attention->forest.limbs.rows;
    const auto *limbs = static_cast<const nb_limb *>(attention->forest.limbs.data);
    int job_count = static_cast<int>(
        std::min((token_count + limb_count * (tile_rows - 1)) / tile_rows, token_count));
    auto *jobs =
        static_cast<tile_job *>(scratch.take(NB_I32, job_count, NB_CUDA_TILE_JOB_WORDS).data);
    int depth_count = NB_CEIL_DIV(attention->forest.longest_limb, tile_rows);
    enqueue(s, "attention schedule", list_attention_jobs, {grid_of(depth_count), WARP_LANES}, jobs,
            job_count, limbs, static_cast<int>(limb_count), tile_rows);

    int key_count = attention->cached_count + static_cast<int>(token_count);
    return {
        limbs,
        jobs,
        job_count,
        attention->head_count / attention->kv_head_count,
        attention->kv_head_count,
        attention->window ? std::min(attention->window, key_count) : key_count,
        attention->cached_count,
        attention->softmax_scale,
    };
}

} // namespace nb::flash
