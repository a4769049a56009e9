#include "kernels/cuda_delta_footprint.h"

nb_cuda_delta_scratch nb_cuda_take_delta_scratch(nb_cuda_arena *arena, int64_t token_count,
                                                 int64_t head_count, int64_t fork_count)
{
    const int64_t size = NB_CUDA_DELTA_HEAD_SIZE, chunk = NB_CUDA_DELTA_CHUNK_TOKENS;
    const int64_t width = head_count * size;
    int64_t segment_tokens = NB_MIN(token_count, NB_CUDA_DELTA_SEGMENT_TOKENS);
    int64_t state_count = fork_count + NB_CEIL_DIV(segment_tokens, chunk);
    int64_t border_count = NB_MAX(token_count - 1, 0) / NB_CUDA_DELTA_SEGMENT_TOKENS;

    nb_cuda_delta_scratch s = {.head_row_count = segment_tokens + chunk - 1};
    int64_t rows = head_count * s.head_row_count;
    s.k_decayed = nb_cuda_take(arena, NB_BF16, rows, size);
    s.q_net = nb_cuda_take(arena, NB_BF16, rows, size);
    s.w = nb_cuda_take(arena, NB_BF16, rows, size);
    s.r = nb_cuda_take(arena, NB_BF16, rows, size);
    s.n = nb_cuda_take(arena, NB_BF16, rows, chunk);
    s.m = nb_cuda_take(arena, NB_F32, rows, chunk);
    s.decays = nb_cuda_take(arena, NB_F32, rows, 1);
    s.states = nb_cuda_take(arena, NB_BF16, state_count, width * size);
    s.d_states = nb_cuda_take(arena, NB_BF16, state_count, width * size);
    s.carried = nb_cuda_take(arena, NB_F32, border_count * width, size);
    s.d_carried = nb_cuda_take(arena, NB_F32, NB_MIN(border_count, 2) * width, size);
    s.forks = nb_cuda_take(arena, NB_F32, fork_count * width, size);
    s.d_forks = nb_cuda_take(arena, NB_F32, fork_count * width, size);
    return s;
}

size_t nb_cuda_delta_bytes(const nb_kernel_limits *limits)
{
    nb_cuda_arena counter = {.size_bytes = SIZE_MAX};
    nb_cuda_take_delta_scratch(&counter, limits->token_count, limits->delta.value_head_count,
                               limits->fork_count);
    return counter.used_bytes;
}
