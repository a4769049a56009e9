/* A stable counting sort by one block. Each warp takes a run of the choices, and counts its own. */
#include "kernels/cuda/experts/grouped.cuh"

namespace nb::grouped
{
namespace
{

constexpr int MAX_THREADS = 1024;

struct sort_memory {
    int row_counts[MAX_EXPERTS], first_rows[MAX_EXPERTS], first_tiles[MAX_EXPERTS], used_tile_count;
    /* For each warp and expert: first its count, then how many of the expert's rows come before. */
    int of_warps[MAX_THREADS / WARP_LANES * MAX_EXPERTS];
};

/* Calls visit(choice, token, j, expert, place) for each of the warp's choices, where `place` is
 * counts[expert] before that choice adds one to it. */
template <class Visit>
__device__ __forceinline__ void count_choices(int *counts, const nb_tensor &choices, Visit visit)
{
    const int chosen_count = static_cast<int>(choices.cols);
    const int total = static_cast<int>(choices.rows) * chosen_count;
    const int round_count = NB_CEIL_DIV(total, static_cast<int>(blockDim.x));
    int choice = thread_index() / WARP_LANES * round_count * WARP_LANES + lane_index();
    for (int round = 0; round < round_count; round++, choice += WARP_LANES) {
        const bool exists = choice < total;
        const int token = choice / chosen_count, j = choice % chosen_count;
        const int expert = exists ? *at<int32_t>(choices, token, j) : 0;

        unsigned alike = __ballot_sync(ALL_LANES, exists);
#pragma unroll
        for (int bit = 1; bit < MAX_EXPERTS; bit *= 2) {
            unsigned having_bit = __ballot_sync(ALL_LANES, expert & bit);
            alike &= expert & bit ? having_bit : ~having_bit;
        }
        const int place = counts[expert] + __popc(alike & ((1U << lane_index()) - 1));
        __syncwarp();
        if (alike >> lane_index() == 1) /* the last of them */
            counts[expert] = place + 1;
        __syncwarp();
        if (exists)
            visit(choice, token, j, expert, place);
    }
}

/* Returns `total` plus the counts of the lanes before this one, and adds all of them to `total`. */
__device__ __forceinline__ int take_in_turn(int &total, int count)
{
    int sum = count;
    for (int distance = 1; distance < WARP_LANES; distance *= 2) {
        int earlier = __shfl_up_sync(ALL_LANES, sum, static_cast<unsigned>(distance));
        sum += lane_index() >= distance ? earlier : 0;
    }
    int first = total + sum - count;
    total += __shfl_sync(ALL_LANES, sum, WARP_LANES - 1);
    return first;
}

/* By one warp. */
__device__ __forceinline__ void place_experts(sort_memory &memory, const sorted_rows &sorted)
{
    int row_total = 0, tile_total = 0;
    for (int first = 0; first < sorted.expert_count; first += WARP_LANES) {
        int expert = first + lane_index();
        int count = expert < sorted.expert_count ? memory.row_counts[expert] : 0;
        memory.first_rows[expert] = take_in_turn(row_total, count);
        memory.first_tiles[expert] = take_in_turn(tile_total, NB_CEIL_DIV(count, TILE_ROWS));
    }
    if (lane_index() == 0) {
        sorted.starts[sorted.expert_count] = row_total;
        memory.used_tile_count = tile_total;
    }
}

__global__ void __launch_bounds__(MAX_THREADS)
    sort_rows_kernel(const sorted_rows sorted, const nb_routing routing)
{
    sort_memory &memory = *static_cast<sort_memory *>(shared_memory());
    const int thread_count = static_cast<int>(blockDim.x), expert_count = sorted.expert_count;
    int *own = memory.of_warps + thread_index() / WARP_LANES * expert_count;
    for (int expert = lane_index(); expert < expert_count; expert += WARP_LANES)
        own[expert] = 0;
    __syncwarp();
    count_choices(own, routing.choices, [](int, int, int, int, int) {});
    __syncthreads();

    for (int expert = thread_index(); expert < expert_count; expert += thread_count) {
        int before = 0;
        for (int warp = 0; warp < thread_count / WARP_LANES; warp++) {
            int count = memory.of_warps[warp * expert_count + expert];
            memory.of_warps[warp * expert_count + expert] = before;
            before += count;
        }
        memory.row_counts[expert] = before;
    }
    __syncthreads();
    if (thread_index() < WARP_LANES)
        place_experts(memory, sorted);
    __syncthreads();

    for (int expert = thread_index(); expert < expert_count; expert += thread_count) {
        const int first = memory.first_rows[expert], count = memory.row_counts[expert];
        sorted.starts[expert] = first;
        for (int row = 0, i = memory.first_tiles[expert]; row < count; row += TILE_ROWS)
            sorted.tiles[i++] = {expert, first + row, min(count - row, TILE_ROWS)};
    }
    for (int i = memory.used_tile_count + thread_index(); i < sorted.tile_count; i += thread_count)
        sorted.tiles[i] = {};
    count_choices(own, routing.choices, [&](int choice, int token, int j, int expert, int place) {
        int row = memory.first_rows[expert] + place;
        sorted.rows[choice] = row;
        sorted.tokens[row] = token;
        sorted.weights[row] = *at<float>(routing.weights, token, j);
    });
}

} // namespace

void sort_rows(nb_stream *s, const sorted_rows &sorted, const nb_routing &routing)
{
    int64_t item_count = NB_MAX(routing.choices.rows * routing.choices.cols, sorted.expert_count);
    enqueue(s, "sorting tokens by expert", sort_rows_kernel,
            {1, thread_count_for(item_count, MAX_THREADS), sizeof(sort_memory)}, sorted, routing);
}

} // namespace nb::grouped
