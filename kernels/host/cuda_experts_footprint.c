#include "kernels/cuda_experts_footprint.h"

static nb_cuda_sorted_rows take_sorted_rows(nb_cuda_arena *arena, int64_t row_count,
                                            int32_t expert_count)
{
    /* At worst, each expert has one row in its last tile. */
    int64_t busy_count = NB_MIN(expert_count, row_count);
    int64_t tile_count = busy_count + (row_count - busy_count) / NB_CUDA_EXPERTS_TILE_ROWS;

    nb_cuda_sorted_rows s = {.tile_count = (int32_t)tile_count, .expert_count = expert_count};
    s.starts = nb_cuda_take(arena, NB_I32, 1, expert_count + 1).data;
    s.tokens = nb_cuda_take(arena, NB_I32, 1, row_count).data;
    s.weights = nb_cuda_take(arena, NB_F32, 1, row_count).data;
    s.rows = nb_cuda_take(arena, NB_I32, 1, row_count).data;
    s.tiles = nb_cuda_take(arena, NB_I32, tile_count, sizeof *s.tiles / sizeof(int32_t)).data;
    return s;
}

nb_cuda_experts_scratch nb_cuda_take_experts_scratch(nb_cuda_arena *arena, int64_t token_count,
                                                     int64_t hidden_size, nb_expert_sizes sizes,
                                                     int64_t rank)
{
    int64_t rows = NB_MIN(token_count, NB_CUDA_EXPERTS_SEGMENT_TOKENS) * sizes.chosen_count;
    nb_cuda_experts_scratch s;
    s.sorted = take_sorted_rows(arena, rows, sizes.count);
    s.m = nb_cuda_take(arena, NB_BF16, rows, sizes.width);
    s.outputs = nb_cuda_take(arena, NB_BF16, rows, hidden_size);
    s.dots = nb_cuda_take(arena, NB_F32, rows, NB_CEIL_DIV(sizes.width, NB_CUDA_EXPERTS_TILE_COLS));
    s.u = nb_cuda_take(arena, NB_BF16, rows, NB_ROUND_UP(rank, NB_CUDA_VECTOR_VALUES));
    s.du = nb_cuda_take(arena, NB_BF16, rows, s.u.cols);
    return s;
}

nb_cuda_router_scratch nb_cuda_take_router_scratch(nb_cuda_arena *arena, int64_t token_count,
                                                   int64_t hidden_size, int64_t expert_count)
{
    int64_t padded_count = NB_ROUND_UP(expert_count, NB_CUDA_VECTOR_VALUES);
    nb_cuda_router_scratch s;
    s.d_logits = nb_cuda_take(arena, NB_BF16, token_count, padded_count);
    s.weight = nb_cuda_take(arena, NB_BF16, padded_count, hidden_size);
    return s;
}

size_t nb_cuda_experts_bytes(const nb_kernel_limits *limits)
{
    if (limits->experts.count == 0)
        return 0;
    nb_cuda_arena experts = {.size_bytes = SIZE_MAX}, router = experts;
    nb_cuda_take_experts_scratch(&experts, limits->token_count, limits->hidden_size,
                                 limits->experts, limits->rank);
    nb_cuda_take_router_scratch(&router, limits->token_count, limits->hidden_size,
                                limits->experts.count);
    return NB_MAX(experts.used_bytes, router.used_bytes);
}
