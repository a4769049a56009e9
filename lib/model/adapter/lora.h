/* A LoRA adapter's settings, and which modules it adapts. */
#pragma once

#include "base/json.h"
#include "base/list.h"
#include "model/config/config.h"

enum { NB_MAX_RANK = 1024 };

/* Plain data: copy it freely. */
typedef struct {
    int32_t rank;
    double alpha;
    bool use_rslora;
    double dropout;
    nb_module_set targets; /* only modules that the model has */
} nb_lora;

/* alpha / rank, or alpha / sqrt(rank) for rsLoRA. */
float nb_lora_scale(const nb_lora *lora);

/* Sets the targets from one name or more: a module's, "experts" for both stacks of routed experts,
 * or "all-linear" for all the rest. Refuses a name that matches nothing, listing the valid ones. */
bool nb_lora_set_targets(nb_lora *lora, const nb_model_config *config, nb_list names,
                         nb_error *err);
bool nb_lora_adapts_experts(const nb_lora *lora);
/* Refuses dropout in an adapter on the experts, as PEFT does. */
bool nb_lora_check_dropout(const nb_lora *lora, nb_error *err);
/* The modules that any layer adapts, as "q_proj, v_proj". The caller frees it. */
char *nb_lora_target_names(const nb_lora *lora, const nb_model_config *config);

/* The targets as a list: by its name a module that is adapted wherever
 * the model has it, and any other by its paths. The caller releases the array. */
json_t *nb_lora_list_targets(const nb_lora *lora, const nb_model_config *config);
/* Adds one entry of such a list. False if the model has no such module. */
bool nb_lora_add_target(nb_lora *lora, const nb_model_config *config, const char *entry);
