/* One micro-batch on one device, and the views of the model that the mathematics takes from it. */
#pragma once

#include "engine/model/pass_memory.h"
#include "model/shards/shard.h"

/* What a pass tells its owner, who may enqueue work of its own on the stream. If one returns false,
 * the pass skips the rest of that loop, and its results are nonsense. */
typedef struct {
    /* Before a layer's work, forward or backward. `next` is the layer that is likely to follow,
     * which may be one past either end. */
    bool (*before_layer)(void *context, int32_t layer, int32_t next);
    /* Before the first work that reads the embedding's or the head's part of the adapter. */
    void (*before_table)(void *context, int32_t stage);
    bool (*before_loss_chunk)(void *context);
    /* After all the work that adds to a stage's sum. */
    void (*after_gradient)(void *context, int32_t stage);
    void *context;
} nb_pass_hooks;

typedef struct nb_pass {
    const nb_kernels *kernels;
    nb_stream *stream;
    const nb_workload *workload;
    const nb_model_weights *weights;
    const nb_memory_plan *memory;
    const nb_pass_hooks *hooks; /* or NULL */

    /* The micro-batch, whose inputs are in memory->inputs. */
    nb_tensor embedding_rows; /* one of those inputs: each token's row in weights->embedding */
    bool training;
    bool is_weighted;    /* when training: inputs.loss_weights has this micro-batch's */
    bool scales_queries; /* some of inputs.query_scales are not 1 */
    int32_t token_count; /* its rows */
    nb_forest forest;
    int32_t prediction_count;
    /* Of inputs.trained_places: all, and the first ones, which give their rows a gradient. */
    int32_t trained_count, learning_count;
    const nb_texts *texts;       /* when generating; else NULL */
    const struct nb_pass *whole; /* of a narrowed pass; else NULL */
} nb_pass;

/* After the last mixer no row reads another, so only those that predict matter. From there on the
 * pass is narrowed: it has a row for each prediction. It borrows the whole one. */
nb_pass nb_narrow_pass(const nb_pass *whole);

/* The row of the whole pass that each row of the narrowed one comes from. */
static inline nb_tensor nb_predicting_rows(const nb_pass *p)
{
    return nb_tensor_cols(p->memory->inputs.predicting_rows, 0, p->prediction_count);
}

/* The rows of a planned tensor that this micro-batch fills. An absent one stays so. */
static inline nb_tensor nb_pass_rows(const nb_pass *p, nb_tensor planned)
{
    return planned.data ? nb_tensor_rows(planned, 0, p->token_count) : planned;
}

/* The part of a planned input that this micro-batch fills, with a value for each token. */
static inline nb_tensor nb_pass_values(const nb_pass *p, nb_tensor planned)
{
    return nb_tensor_cols(planned, 0, p->token_count);
}

/* In place: x *= factor. Most models' factors are 1, which costs nothing. */
void nb_pass_scale(const nb_pass *p, nb_tensor x, float factor);

/* For a linear's u, with `rank_count` columns for its LoRA and any that DoRA needs. */
nb_tensor nb_take_u(nb_arena *a, const nb_workload *workload, int32_t layer, nb_layer_linear linear,
                    int64_t rank_count);

/* A branch that takes its tensors from this again finds them where it planned them, with this
 * micro-batch's rows. */
nb_branch_memory nb_bind_memory(const nb_pass *p, int32_t layer, nb_branch_id branch);
/* A parameter's values on the device, and when training the place for their gradient. */
nb_tensor nb_bind_values(const nb_pass *p, const nb_parameter *parameter);
nb_tensor nb_bind_gradient(const nb_pass *p, const nb_parameter *parameter);
nb_dora nb_bind_dora(const nb_pass *p, const nb_parameter *magnitudes);
/* With the layer's weights and adapter values, and when training the places for their gradient. */
nb_linear_part nb_bind_module(const nb_pass *p, int32_t layer, nb_module_id module);
nb_linear_part nb_bind_head(const nb_pass *p);
nb_linear nb_bind_linear(const nb_pass *p, int32_t layer, nb_layer_linear which);
nb_dropout nb_bind_dropout(const nb_pass *p);
/* y = linear(rms_norm(x)), with which most branches begin. */
nb_norm_linear nb_bind_norm_linear(const nb_pass *p, int32_t layer, nb_norm_id norm,
                                   nb_layer_linear which, nb_tensor y, nb_tensor u, nb_tensor x);
