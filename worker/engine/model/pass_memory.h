/* Every tensor of a pass, laid out once in one block of device memory, for the worst micro-batch.
 * Tensors have room for the limits' T rows. Letters are those of kernels.h. */
#pragma once

#include "engine/model/arena.h"
#include "engine/model/text_cache.h"
#include "kernels/dora.h"

/* How much of a layer's forward pass is kept for its backward pass, fastest first. The rest is
 * computed again by the very same calls, so every level gives the same bits. */
typedef enum { NB_KEEP_ALL, NB_RECOMPUTE_FEED, NB_KEEP_LAYER_INPUTS } nb_memory_level;

/* How long a branch of a layer needs a tensor, shortest first. */
typedef enum {
    NB_SCRATCH,      /* within its forward pass, or within its backward pass */
    NB_RECOMPUTABLE, /* until its backward pass, unless the level has it computed again */
    NB_KEPT,         /* until its backward pass, at every level */
    NB_LENT,         /* by the later layers too, so also without a backward pass */
    NB_CACHED,       /* from one pass to the next */
} nb_lifetime;

/* Where a branch takes its tensors from. Those that must outlast the other layers' work get memory
 * of their own. The rest overlay one region, which is sized for the largest kind of layer. */
typedef struct {
    nb_arena own, overlaid;
    nb_lifetime own_from;
} nb_branch_memory;

static inline nb_arena *nb_arena_for(nb_branch_memory *memory, nb_lifetime lifetime)
{
    return lifetime >= memory->own_from ? &memory->own : &memory->overlaid;
}

typedef enum {
    NB_MIXER_BRANCH,
    NB_FEED_BRANCH,
    NB_LAYER_INPUT_BRANCH,
    NB_MAX_BRANCHES
} nb_branch_id;

typedef struct {
    nb_tensor x;             /* [T, D], its input */
    nb_tensor unnormed;      /* [T, D], its output if that has a norm; else absent */
    nb_branch_memory memory; /* as it was before the branch took its tensors */
} nb_planned_branch;

typedef struct {
    nb_planned_branch branches[NB_MAX_BRANCHES];
    /* Each linear's memory, where the table has a preparation. */
    void *prepared[NB_LINEAR_COUNT], *decoded[NB_LINEAR_COUNT];
} nb_layer_memory;

/* A stage's part of the adapter. */
typedef struct {
    nb_tensor adapter;  /* [1, its values] */
    nb_tensor gradient; /* fp32, at least as many. The head and the layers take turns in one */
    nb_tensor sum;      /* int64, as many; within the plan's `sum` */
    /* fp32, with the outputs of one module after another's. The rows are DoRA's magnitudes, scales
     * and inverse norms. */
    nb_tensor dora;
} nb_stage_memory;

/* For a head that the adapter changes, and the logits also for generating. n is a chunk of
 * predictions, and K counts the trained tokens. V and r are rounded up to a multiple of 8. What is
 * not needed is absent. */
typedef struct {
    nb_tensor tokens;                       /* int32 [1, K] */
    nb_tensor logits, unscaled;             /* fp32 [n, V]; the second is DoRA's z */
    nb_tensor d_logits;                     /* [n, V] */
    nb_tensor token_logits, d_token_logits; /* [n, K]; the first in fp32 */
    nb_tensor u, du;                        /* [n, r] */
    nb_tensor dropped, rest, through;       /* [n, D], for dropout */
} nb_head_memory;

/* One row each, filled from the host before a pass. */
typedef struct {
    nb_tensor tokens, positions, limbs;    /* int32 */
    nb_tensor rotation_rows;               /* int32: each token's, in a table of rotations */
    nb_tensor query_scales;                /* fp32 */
    nb_tensor row_numbers;                 /* int32: 0, 1, 2 and on, filled once */
    nb_tensor predicting_rows, labels;     /* int32, for each prediction */
    nb_tensor loss_weights;                /* fp32, the same; only for training */
    nb_tensor token_keys, prediction_keys; /* int64; only for dropout */
    /* int32: where the trained tokens are, and their rows in the adapter; only if it has any */
    nb_tensor trained_places, trained_rows;
    /* Only for generating: int32 for an nb_texts, and fp32 for each prediction's draw. */
    nb_tensor text_indices, uniforms;
} nb_input_tensors;

/* Gradients and sums exist only for training. */
typedef struct {
    size_t size_bytes;
    nb_kernel_limits kernel_limits;
    int64_t spare_cols; /* after each tensor that is a linear's x or dy */

    nb_input_tensors inputs;
    nb_tensor rotations[NB_MAX_ROPES]; /* fp32, for each of the config's ropes */
    nb_layer_memory layers[NB_MAX_LAYERS];
    nb_tensor output;     /* [T, D], the last layer's */
    nb_tensor n, dn;      /* [T, D], the latest norm's output and its gradient */
    nb_tensor d_stream;   /* [T, D], the gradient of the residual stream */
    nb_tensor d_unnormed; /* [T, D], that of a branch's output, if any has a norm */

    nb_tensor losses; /* fp32 [1, T], one for each prediction */
    nb_head_memory head;

    nb_stage_memory stages[NB_MAX_STAGES];
    nb_dora_room dora_room;
    nb_tensor input_room, output_room; /* as in nb_linear */
    /* int64, one row: every stage's sum, each followed by zeros up to a multiple of 256 bytes, so
     * that one can be sent while the next is written. */
    nb_tensor sum;
    nb_tensor fault; /* int32 [1, 1] */
} nb_memory_plan;

static inline nb_tensor nb_layer_input(const nb_memory_plan *plan, int32_t layer)
{
    return plan->layers[layer].branches[NB_MIXER_BRANCH].x;
}

/* Lays the tensors out from `block`. With NULL, only sizes and limits are set: plan once to learn
 * how much to allocate, and again with the allocation. */
void nb_memory_plan_make(nb_memory_plan *plan, void *block, const nb_workload *workload,
                         const nb_kernels *kernels, nb_memory_level level);

/* Gives the first layers memory for their decoded weights, from a block of its own, and returns its
 * size. With a NULL plan it only counts. */
size_t nb_memory_plan_keep_decoded(nb_memory_plan *plan, void *block, const nb_workload *workload,
                                   const nb_kernels *kernels, int32_t layer_count);
