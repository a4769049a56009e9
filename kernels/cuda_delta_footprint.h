/* The scratch memory of the gated delta rule on CUDA, as cuda_footprint.h has the rest.
 * kernels/cuda/delta/chunks.cuh has the algebra. */
#pragma once

#include "kernels/cuda_arena.h"
#include "kernels/kernels.h"

enum {
    /* Of keys and of values. */
    NB_CUDA_DELTA_HEAD_SIZE = 128,
    NB_CUDA_DELTA_CHUNK_TOKENS = 64,
    /* The chunks that start within this many tokens are in scratch memory at once. */
    NB_CUDA_DELTA_SEGMENT_TOKENS = 4096,
};

typedef struct {
    /* Each value head has n rows, one for each token that a chunk of the segment could have. */
    int64_t head_row_count;           /* n */
    nb_tensor k_decayed, q_net, w, r; /* K~, Q~, W and R: [H n, d] */
    nb_tensor n, m;                   /* N, and D * M in fp32: [H n, chunk] */
    nb_tensor decays;                 /* fp32 [H n, 1]: a whole chunk's, in its first row */
    /* The transposes of S and of its gradient: [forks + n / chunk, H d d]. First come those at the
     * end of each fork, and then those between two chunks of a limb. Short leaves take none,
     * however many there are. */
    nb_tensor states, d_states;
    /* fp32 states [H d, d], one below the other, of a limb that passes from one segment to the
     * next: S at each such border, and its gradient at the latest two. */
    nb_tensor carried, d_carried;
    /* The same at the end of each fork. They last from one segment to the next. */
    nb_tensor forks, d_forks;
} nb_cuda_delta_scratch;

nb_cuda_delta_scratch nb_cuda_take_delta_scratch(nb_cuda_arena *arena, int64_t token_count,
                                                 int64_t head_count, int64_t fork_count);

/* The most that it takes within the limits. */
size_t nb_cuda_delta_bytes(const nb_kernel_limits *limits);
