/* The parts that families build their layers from. */
#pragma once

#include "model/config/config.h"
#include "model/config/fields.h"
#include "model/config/rope.h"

/* Far above any published model, and low enough that no product of sizes overflows. */
enum { NB_MAX_HEAD_COUNT = 1 << 10, NB_MAX_MLP_WIDTH = 1 << 18, NB_MAX_EXPERT_COUNT = 1 << 10 };

/* A layer in a paper's words. The config's sizes make an nb_layer_kind of it. */
typedef struct {
    nb_mixer_kind mixer;
    nb_attention_kind attention;
    bool has_qkv_bias, has_o_bias;
    bool has_qk_norm; /* an RMSNorm of each head, before RoPE */
    nb_delta_heads delta;
    int32_t convolution_taps;

    nb_feed_kind feed;
    int32_t mlp_width;
    bool has_mlp_bias;
    nb_experts_kind experts;

    bool has_fused_modules; /* qkv_proj and gate_up_proj */
    bool has_output_norms;  /* after the mixer and the MLP, as well as before them */
    bool has_output_scale;
} nb_layer_design;

/* Layers that come out alike share a kind. */
void nb_set_layer(nb_model_config *config, int32_t layer, const nb_layer_design *design);
/* For layers that differ only in their windows[layer_count]. */
void nb_set_layers(nb_model_config *config, nb_layer_design design, const int32_t *windows);

/* -- Reading config.json. Each leaves what is absent or null as it is. -- */

/* Reads num_key_value_heads and head_dim, and checks them against the head count. */
bool nb_read_heads(nb_attention_kind *heads, const json_t *object, nb_error *err);
/* attention_bias, which puts one on q, k, v and o. */
bool nb_read_attention_bias(nb_layer_design *layer, const json_t *root, nb_error *err);
/* Sets the config's one RoPE. */
bool nb_read_rope(nb_model_config *config, const nb_layer_design *layer, nb_rope_reach reach,
                  const json_t *root, nb_error *err);

/* What config.json calls the sizes of the experts. */
typedef struct {
    const char *count, *chosen_count, *width;
    const char *other_count; /* a name that overrides `count`, or NULL */
} nb_expert_keys;

/* Gives the layer routed experts, with a softmax over the chosen and no MLP beside them. Their
 * sizes are required. Refuses the router's options that training would have to follow. */
bool nb_read_experts(nb_layer_design *layer, const nb_expert_naming *naming, nb_expert_keys keys,
                     const json_t *root, nb_error *err);

/* Sets is_full[layer_count] by layer_types, which may hold full_attention and `other_type`. */
bool nb_read_layer_types(bool *is_full, int32_t layer_count, const json_t *root,
                         const char *other_type, nb_error *err);

/* -- Sliding windows. A window of 0 is none. -- */

bool nb_read_window(int32_t *window, const json_t *root, nb_error *err);
/* Sets windows[layer_count] by layer_types: `window` for each layer that slides. */
bool nb_read_windows(int32_t *windows, int32_t layer_count, const json_t *root, int32_t window,
                     nb_error *err);
/* Qwen's rule: with use_sliding_window, the layers from max_window_layers on slide, unless there
 * are layer_types. */
bool nb_read_upper_windows(int32_t *windows, int32_t layer_count, const json_t *root,
                           nb_error *err);
