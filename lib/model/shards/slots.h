/* The frozen weights that a config calls for: their names, shapes and order in the shards. */
#pragma once

#include "model/config/config.h"
#include "model/formats/safetensors.h"

enum { NB_MAX_SHARD_WEIGHTS = NB_NORM_COUNT + NB_CONSTANT_COUNT + 2 * NB_MODULE_COUNT };

typedef enum {
    NB_ROLE_EMBEDDING,
    NB_ROLE_LAYER_INPUT_TABLE,
    NB_ROLE_NORM,
    NB_ROLE_CONSTANT,
    NB_ROLE_LINEAR,
    NB_ROLE_BIAS,
    NB_ROLE_HEAD
} nb_slot_role;

/* A weight that a config calls for. */
typedef struct {
    char name[NB_TENSOR_NAME_BYTES]; /* in a text-only checkpoint; see layout.h */
    nb_slot_role role;
    int32_t stage;
    nb_module_id module; /* of a linear weight or a bias */
    nb_norm_id norm;     /* of a layer's norm */
    nb_constant_id constant;
    bool is_stored_less_one; /* see nb_norm */
    nb_shape shape;          /* in a checkpoint */
    uint32_t rows, cols;     /* in a shard, where every weight is a matrix */

    /* Of a stack of experts, or of its biases, when one tensor holds them all. */
    int32_t expert_count; /* 0 for any other weight */
    bool is_transposed;   /* floats are stored as [E, I, O] */
    bool is_interleaved;  /* the outputs of gate and up alternate */
} nb_slot;

/* Of one expert, in a stack or in its biases. */
static inline int64_t nb_expert_outputs(const nb_slot *slot)
{
    return slot->role == NB_ROLE_BIAS ? slot->cols : slot->rows / (uint32_t)slot->expert_count;
}

/* A router or a shared expert's gate: linear in a checkpoint, but never quantized in a shard. */
static inline bool nb_slot_routes(const nb_slot *slot)
{
    return slot->role == NB_ROLE_CONSTANT &&
           (slot->constant == NB_ROUTER || slot->constant == NB_SHARED_GATE);
}

static inline bool nb_slot_may_be_quantized(const nb_slot *slot)
{
    return slot->role == NB_ROLE_LINEAR || slot->role == NB_ROLE_HEAD;
}

static inline bool nb_slot_is_stack(const nb_slot *slot)
{
    return slot->role == NB_ROLE_LINEAR && slot->expert_count > 0;
}

/* How many tensors a stack is, where each expert has its own for gate, up and down. */
static inline uint32_t nb_separate_count(const nb_slot *slot)
{
    return (uint32_t)slot->expert_count * (slot->module == NB_EXPERTS_GATE_UP ? 2 : 1);
}

/* Lists the weights of a stage's shard in their stored order, and returns their count. The head
 * comes last; a tied model's shard may leave it out. */
int nb_shard_slots(nb_slot slots[NB_MAX_SHARD_WEIGHTS], const nb_model_config *config,
                   int32_t stage);

/* Whether a checkpoint may hold this tensor though training does not use it: it is of another part
 * of the model, or of the k or v that older checkpoints store for a layer that borrows them. */
bool nb_is_passed_over(const nb_model_config *config, const char *prefix, const char *stored_name);
