/* A LoRA adapter's settings, and which modules it adapts. */
#pragma once

#include "base/json.h"
#include "base/list.h"
#include "model/config/config.h"

enum { NB_MAX_RANK = 1024, NB_MAX_TRAINED_TOKENS = 4096 };

/* The tokens whose rows an adapter replaces in a table, in the order of its own rows. Ids beyond
 * the base's vocabulary make the table grow. */
typedef struct {
    int32_t count;
    int32_t ids[NB_MAX_TRAINED_TOKENS];
} nb_trained_tokens;

/* The token's row among the adapter's, or -1. */
int32_t nb_find_trained_token(const nb_trained_tokens *tokens, int32_t id);
bool nb_trained_tokens_equal(const nb_trained_tokens *a, const nb_trained_tokens *b);
/* False if there are too many. One that is there already stays where it is. */
bool nb_add_trained_token(nb_trained_tokens *tokens, int32_t id);

/* Plain data: copy it freely. */
typedef struct {
    int32_t rank;
    double alpha;
    bool use_rslora, use_dora;
    double dropout;
    nb_module_set targets; /* only modules that the model has */
    /* A tied head that has none of its own shares the embedding's rows. */
    nb_trained_tokens embedding_tokens, head_tokens;
} nb_lora;

/* Whether they have the same tensors and scale, so that one's values can stand for the other's. */
bool nb_loras_are_alike(const nb_lora *a, const nb_lora *b);

/* alpha / rank, or alpha / sqrt(rank) for rsLoRA. */
float nb_lora_scale(const nb_lora *lora);

/* Sets the targets from one name or more: a module's, "experts" for both stacks of routed experts,
 * "all-linear" for all the rest but lm_head, or its parts "all-attention" and "all-mlp". Refuses a
 * name that matches nothing, listing the valid ones. */
bool nb_lora_set_targets(nb_lora *lora, const nb_model_config *config, nb_list names,
                         nb_error *err);
bool nb_lora_adapts_experts(const nb_lora *lora);
bool nb_lora_adapts_head(const nb_lora *lora);
bool nb_lora_shares_rows(const nb_lora *lora, const nb_model_config *config);
/* Those whose rows are replaced in the head, be they its own or the embedding's. */
const nb_trained_tokens *nb_lora_tokens_in_head(const nb_lora *lora, const nb_model_config *config);
/* Whether the head is changed in any way. */
bool nb_lora_changes_head(const nb_lora *lora, const nb_model_config *config);
/* The base's, or more if the adapter has rows beyond it. */
int32_t nb_lora_vocab_size(const nb_lora *lora, const nb_model_config *config);
/* Refuses the combinations that PEFT cannot train or store. */
bool nb_lora_check(const nb_lora *lora, const nb_model_config *config, nb_error *err);
/* The modules that any layer adapts, as "q_proj, v_proj". The caller frees it. */
char *nb_lora_target_names(const nb_lora *lora, const nb_model_config *config);

/* The targets as a list: by its name a module that is adapted wherever
 * the model has it, and any other by its paths. The caller releases the array. */
json_t *nb_lora_list_targets(const nb_lora *lora, const nb_model_config *config);
/* Adds one entry of such a list. False if the model has no such module. */
bool nb_lora_add_target(nb_lora *lora, const nb_model_config *config, const char *entry);
