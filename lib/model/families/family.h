/* A family of models: what transformers assumes where config.json is silent, and how the layers
 * follow from it. A new family is a file like llama.c, and its name in the list below. */
#pragma once

#include "model/families/layers.h"

/* JSON as a string, without escaping its quotes. */
#define NB_JSON(...) #__VA_ARGS__

typedef struct {
    const char *name;          /* config.json's model_type */
    const char *class_name;    /* that of transformers, with the head */
    const char *defaults;      /* the members of config.json that may be left out, as an object */
    const char *mlp_width_key; /* or NULL for intermediate_size */
    nb_activation activation;
    const char *const *other_parts; /* as in nb_checkpoint_layout, or NULL */
    bool has_layer_configs;         /* reads per_layer_config */
    /* Its checkpoints name the Python code that they had before transformers had the family.
     * transformers runs its own, unless it is told to trust theirs. */
    bool ignores_auto_map;

    /* Reads the ropes, and calls nb_set_layer for every layer. By then `root` has the defaults, the
     * config has its sizes and Llama's scales, which this may change, and `layer` is Llama's. */
    bool (*describe_layers)(nb_model_config *config, nb_layer_design layer, json_t *root,
                            nb_error *err);
} nb_family;

/* A multimodal model. Its config.json describes the text model under text_config. */
typedef struct {
    const char *name, *class_name;
    const nb_family *families[2]; /* that the text model may be of; the first is the default */
    const char *const *other_parts;
    bool ties_embeddings; /* by default, whatever text_config says */
} nb_wrapper;

extern const nb_family nb_llama, nb_mistral, nb_ministral3, nb_mixtral, nb_qwen2, nb_qwen3,
    nb_qwen3_moe, nb_qwen3_5_text, nb_qwen3_5_moe_text, nb_gemma3_text, nb_gemma4_text,
    nb_gemma4_unified_text, nb_phi3, nb_smollm3, nb_granite, nb_granitemoe, nb_gpt_oss;
static const nb_family *const nb_families[] = {
    &nb_llama,       &nb_mistral,      &nb_ministral3,
    &nb_mixtral,     &nb_qwen2,        &nb_qwen3,
    &nb_qwen3_moe,   &nb_qwen3_5_text, &nb_qwen3_5_moe_text,
    &nb_gemma3_text, &nb_gemma4_text,  &nb_gemma4_unified_text,
    &nb_phi3,        &nb_smollm3,      &nb_granite,
    &nb_granitemoe,  &nb_gpt_oss};

extern const nb_wrapper nb_mistral3, nb_qwen3_5, nb_qwen3_5_moe, nb_gemma3, nb_gemma4,
    nb_gemma4_unified;
static const nb_wrapper *const nb_wrappers[] = {&nb_mistral3, &nb_qwen3_5, &nb_qwen3_5_moe,
                                                &nb_gemma3,   &nb_gemma4,  &nb_gemma4_unified};
