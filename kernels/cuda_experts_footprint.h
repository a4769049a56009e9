/* The scratch memory of a mixture of experts on CUDA, as cuda_footprint.h has the rest. A "row" is
 * one choice of one token. */
#pragma once

#include "kernels/cuda_arena.h"
#include "kernels/kernels.h"

enum {
    /* The rows of this many tokens are in scratch memory at once. Fixed, as it sets the order in
     * which the LoRA's gradients are summed. */
    NB_CUDA_EXPERTS_SEGMENT_TOKENS = 4096,
    /* A block multiplies at most this many of one expert's rows, for this many outputs. */
    NB_CUDA_EXPERTS_TILE_ROWS = 128,
    NB_CUDA_EXPERTS_TILE_COLS = 128,
};

typedef struct {
    int32_t expert, first_row, row_count;
} nb_cuda_expert_tile;

/* A segment's rows, sorted by expert and then by token. */
typedef struct {
    int32_t *starts; /* [E + 1]: each expert's first row, then the number of rows */
    int32_t *tokens; /* of each row */
    float *weights;  /* of each row */
    int32_t *rows;   /* [tokens, k]: the row of each choice */
    /* As many as any routing can need. Those to spare come last, and have no rows. */
    nb_cuda_expert_tile *tiles;
    int32_t tile_count, expert_count;
} nb_cuda_sorted_rows;

typedef struct {
    nb_cuda_sorted_rows sorted;
    nb_tensor m;       /* [rows, F] */
    nb_tensor outputs; /* [rows, D]: each row's term of y or of dx */
    nb_tensor dots;    /* fp32 [rows, F in tiles]: the parts of its weight's gradient */
    nb_tensor u, du;   /* [rows, r in whole vectors] */
} nb_cuda_experts_scratch;

/* For the first segment of that many tokens. */
nb_cuda_experts_scratch nb_cuda_take_experts_scratch(nb_cuda_arena *arena, int64_t token_count,
                                                     int64_t hidden_size, nb_expert_sizes sizes,
                                                     int64_t rank);

/* Both in bf16, with zeros that bring E to whole vectors. */
typedef struct {
    nb_tensor d_logits; /* [T, E] */
    nb_tensor weight;   /* [E, D] */
} nb_cuda_router_scratch;

nb_cuda_router_scratch nb_cuda_take_router_scratch(nb_cuda_arena *arena, int64_t token_count,
                                                   int64_t hidden_size, int64_t expert_count);

/* The most that either takes within the limits. */
size_t nb_cuda_experts_bytes(const nb_kernel_limits *limits);
