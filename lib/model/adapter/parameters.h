/* The table of an adapter's trainable tensors. Their values lie end to end in one flat array, the
 * form in which an adapter is sent, summed and optimized: stage by stage, within a stage by the
 * modules' numbers, and within a module by role. */
#pragma once

#include "base/hash.h"
#include "model/adapter/lora.h"

/* A is [rank, inputs] and B is [outputs, rank]. A stack has one of each for every expert, one below
 * the other. DoRA's magnitudes are [1, outputs], and trained tokens' rows [tokens, hidden size]. */
typedef enum {
    NB_LORA_A,
    NB_LORA_B,
    NB_DORA_MAGNITUDES,
    NB_TOKEN_ROWS,
    NB_PARAMETER_ROLE_COUNT
} nb_parameter_role;

typedef struct {
    nb_tensor_name name;  /* in PEFT's files, for the class that the checkpoint names */
    int32_t stage, layer; /* the layer is 0 for the embedding and the head */
    nb_module_id module;
    nb_parameter_role role;
    int64_t offset, rows, cols; /* row-major, from `offset` in the flat array */
    int32_t expert_count;       /* 1 for a module that is no stack */
    bool is_interleaved;        /* PEFT has gate's and up's outputs alternate */
} nb_parameter;

/* It never changes. A copy of the struct borrows the items, and a zeroed one is empty. */
typedef struct {
    nb_parameter *items;
    int32_t count;
    int64_t value_count;
} nb_parameters;

nb_parameters nb_parameters_new(const nb_lora *lora, const nb_model_config *config);
void nb_parameters_free(nb_parameters *table); /* accepts a zeroed struct */

/* What PEFT puts before a module's path. */
#define NB_PEFT_PREFIX "base_model.model."

/* What PEFT puts after it, such as ".lora_A.weight". */
const char *nb_role_suffix(nb_parameter_role role);

/* "base_model.model.model.layers.3.mlp.up_proj.lora_A.weight", for the text prefix "model.". That
 * of a stack depends on whether the layer's other stack is among the targets. */
nb_tensor_name nb_parameter_name(const char *prefix, const nb_model_config *config,
                                 const nb_module_set *targets, int32_t layer, nb_module_id module,
                                 nb_parameter_role role);
/* A part of the table, which borrows the items. */
nb_parameters nb_stage_parameters(const nb_parameters *table, int32_t stage);
/* NULL if it is not trained. */
const nb_parameter *nb_find_parameter(const nb_parameters *table, int32_t stage,
                                      nb_module_id module, nb_parameter_role role);

/* PEFT holds a stack's B as [outputs, rank * experts], with the expert running fastest and the
 * outputs in the checkpoint's order. All else it holds as the flat array does. */
nb_shape nb_peft_shape(const nb_parameter *parameter);
/* Both arrays hold the parameter's values alone. */
void nb_to_peft_order(float *out, const float *values, const nb_parameter *parameter);
void nb_from_peft_order(float *out, const float *values, const nb_parameter *parameter);

/* Of the values that one token meets, which leaves out the experts that it does not choose. */
int64_t nb_active_value_count(const nb_parameters *table, const nb_model_config *config);

/* A run of the flat array. */
typedef struct {
    int64_t first, count;
} nb_span;

/* For a stage that trains nothing, the empty span where its values would be. */
nb_span nb_stage_span(const nb_parameters *table, int32_t stage);

/* Of the names, places and shapes. Programs that agree on it read the flat array alike. */
nb_hash nb_parameters_hash(const nb_parameters *table);
