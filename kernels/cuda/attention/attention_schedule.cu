/* Lists a micro-batch's tiles, the deepest first. A grid of examples by tiles would be nearly all
 * idle blocks when many short examples lie beside a long one, and could start the long one last. */
#include "kernels/cuda/attention/attention_schedule.cuh"

#include <algorithm>

namespace nb::flash
{
namespace
{

__device__ int example_length(const int32_t *starts, int example)
{
    return starts[example + 1] - starts[example];
}

/* The count, over all examples, of tiles deeper than `depth`. */
__device__ int count_deeper_tiles(const int32_t *starts, int example_count, int tile_rows,
                                  int depth)
{
    int count = 0;
    for (int example = lane_index(); example < example_count; example += WARP_LANES)
        count += max(NB_CEIL_DIV(example_length(starts, example), tile_rows) - 1 - depth, 0);
    for (int distance = WARP_LANES / 2; distance > 0; distance /= 2)
        count += __shfl_xor_sync(ALL_LANES, count, distance);
    return count;
}

/* A counting sort with one warp for each depth: its jobs follow all the deeper ones, in the order
 * of their examples. */
__global__ void list_attention_jobs(tile_job *jobs, int job_count, const int32_t *starts,
                                    int example_count, int tile_rows)
{
    int depth = static_cast<int>(blockIdx.x);
    int next = count_deeper_tiles(starts, example_count, tile_rows, depth);
    for (int first = 0; first < example_count; first += WARP_LANES) {
        int example = first + lane_index();
        int length = example < example_count ? example_length(starts, example) : 0;
        bool has_tile = length > depth * tile_rows;
        unsigned lanes_with_tile = __ballot_sync(ALL_LANES, has_tile);
        unsigned lower_lanes = (1U << lane_index()) - 1;
        if (has_tile)
            jobs[next + __popc(lanes_with_tile & lower_lanes)] = {starts[example], length, depth};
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
    /* The most tiles that there can be: each example may end in a tile of one row. */
    int64_t example_count = attention->example_starts.cols - 1;
    int job_count = static_cast<int>(
        std::min((token_count + example_count * (tile_rows - 1)) / tile_rows, token_count));
    auto *jobs =
        static_cast<tile_job *>(scratch.take(NB_I32, job_count, NB_CUDA_TILE_JOB_WORDS).data);
    int depth_count = NB_CEIL_DIV(attention->longest_example, tile_rows);
    enqueue(s, "attention schedule", list_attention_jobs, {grid_of(depth_count), WARP_LANES}, jobs,
            job_count, static_cast<const int32_t *>(attention->example_starts.data),
            static_cast<int>(example_count), tile_rows);

    int key_count = attention->cached_count + static_cast<int>(token_count);
    return {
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
