#include "model/families/layers.h"

#include <string.h>

/* -- From a design to a kind -- */

static void add_module(nb_layer_kind *kind, nb_module_id id, nb_layer_linear linear, int32_t inputs,
                       int32_t outputs, bool has_bias)
{
    NB_ASSERT(!nb_find_module(kind, id));
    kind->modules[kind->module_count++] = (nb_module){id, linear, inputs, outputs, has_bias};
}

static nb_norm norm_of(const nb_model_config *c, const char *name, int32_t size)
{
    return (nb_norm){name, size, c->stores_norms_less_one};
}

static void add_attention(nb_layer_kind *kind, const nb_model_config *c, const nb_layer_design *d)
{
    nb_attention_kind a = kind->attention = d->attention;
    int32_t width = c->hidden_size;
    int32_t q_width = a.head_count * a.head_size, kv_width = a.kv_head_count * a.head_size;
    bool has_keys = a.sharing != NB_KV_BORROWED;
    if (d->has_fused_modules) {
        add_module(kind, NB_QKV_PROJ, NB_QKV, width, q_width + 2 * kv_width, d->has_qkv_bias);
    } else {
        add_module(kind, NB_Q_PROJ, NB_QKV, width, a.has_output_gate ? 2 * q_width : q_width,
                   d->has_qkv_bias);
        if (has_keys)
            add_module(kind, NB_K_PROJ, NB_QKV, width, kv_width, d->has_qkv_bias);
        if (has_keys && !a.values_are_keys)
            add_module(kind, NB_V_PROJ, NB_QKV, width, kv_width, d->has_qkv_bias);
    }
    if (d->has_qk_norm)
        kind->norms[NB_Q_NORM] = norm_of(c, "self_attn.q_norm", a.head_size);
    if (d->has_qk_norm && has_keys)
        kind->norms[NB_K_NORM] = norm_of(c, "self_attn.k_norm", a.head_size);
    add_module(kind, NB_O_PROJ, NB_O, q_width, width, d->has_o_bias);
}

static void add_gated_delta(nb_layer_kind *kind, const nb_model_config *c, const nb_layer_design *d)
{
    int32_t width = c->hidden_size, value_width = nb_delta_value_width(d->delta);
    kind->delta = d->delta;
    kind->convolution_taps = d->convolution_taps;
    add_module(kind, NB_IN_PROJ_QKV, NB_QKV, width, nb_delta_qkv_width(d->delta), false);
    add_module(kind, NB_IN_PROJ_Z, NB_QKV, width, value_width, false);
    add_module(kind, NB_IN_PROJ_B, NB_QKV, width, d->delta.value_head_count, false);
    add_module(kind, NB_IN_PROJ_A, NB_QKV, width, d->delta.value_head_count, false);
    /* Stored as it is, whatever the model's other norms are. */
    kind->norms[NB_DELTA_NORM] = (nb_norm){"linear_attn.norm", d->delta.value_size, false};
    add_module(kind, NB_OUT_PROJ, NB_O, value_width, width, false);
}

static void add_gated_mlp(nb_layer_kind *kind, const nb_model_config *c, const nb_layer_design *d)
{
    int32_t width = c->hidden_size;
    kind->mlp_width = d->mlp_width;
    if (d->has_fused_modules) {
        add_module(kind, NB_GATE_UP_PROJ, NB_GATE_UP, width, 2 * d->mlp_width, d->has_mlp_bias);
    } else {
        add_module(kind, NB_GATE_PROJ, NB_GATE_UP, width, d->mlp_width, d->has_mlp_bias);
        add_module(kind, NB_UP_PROJ, NB_GATE_UP, width, d->mlp_width, d->has_mlp_bias);
    }
    add_module(kind, NB_DOWN_PROJ, NB_DOWN, d->mlp_width, width, d->has_mlp_bias);
}

static void add_experts(nb_layer_kind *kind, const nb_model_config *c, const nb_layer_design *d)
{
    nb_experts_kind e = kind->experts = d->experts;
    int32_t width = c->hidden_size;
    bool has_bias = e.naming->router_bias != NULL;
    if (e.beside != NB_NO_MLP)
        add_gated_mlp(kind, c, d);
    add_module(kind, NB_EXPERTS_GATE_UP, NB_NO_LINEAR, width, 2 * e.sizes.width, has_bias);
    add_module(kind, NB_EXPERTS_DOWN, NB_NO_LINEAR, e.sizes.width, width, has_bias);
    if (e.beside == NB_NORMED_MLP) {
        kind->norms[NB_ROUTER_NORM] = norm_of(c, "router.scale", width);
        kind->norms[NB_EXPERTS_NORM] = norm_of(c, "pre_feedforward_layernorm_2", width);
        kind->norms[NB_MLP_OUTPUT_NORM] = norm_of(c, "post_feedforward_layernorm_1", width);
        kind->norms[NB_EXPERTS_OUTPUT_NORM] = norm_of(c, "post_feedforward_layernorm_2", width);
    }
}

static void add_branch_norms(nb_layer_kind *kind, const nb_model_config *c, bool has_output_norms)
{
    int32_t width = c->hidden_size;
    kind->norms[NB_MIXER_NORM] = norm_of(c, "input_layernorm", width);
    if (has_output_norms) {
        kind->norms[NB_MIXER_OUTPUT_NORM] = norm_of(c, "post_attention_layernorm", width);
        kind->norms[NB_FEED_NORM] = norm_of(c, "pre_feedforward_layernorm", width);
        kind->norms[NB_FEED_OUTPUT_NORM] = norm_of(c, "post_feedforward_layernorm", width);
    } else {
        kind->norms[NB_FEED_NORM] = norm_of(c, "post_attention_layernorm", width);
    }
}

static void add_layer_input(nb_layer_kind *kind, const nb_model_config *c, int32_t layer)
{
    int32_t width = c->hidden_size, size = c->layer_input_size;
    add_module(kind, NB_PER_LAYER_INPUT_GATE, NB_LAYER_INPUT_GATE, width, size, false);
    add_module(kind, NB_PER_LAYER_PROJECTION, NB_LAYER_INPUT_OUT, size, width, false);
    kind->norms[NB_LAYER_INPUT_OUTPUT_NORM] = norm_of(c, "post_per_layer_input_norm", width);
    if (layer == 0) {
        add_module(kind, NB_PER_LAYER_MODEL_PROJECTION, NB_LAYER_INPUTS, width,
                   c->layer_count * size, false);
        kind->norms[NB_LAYER_INPUTS_NORM] = norm_of(c, "per_layer_projection_norm", size);
    }
}

static nb_layer_kind make_kind(const nb_model_config *c, int32_t layer, const nb_layer_design *d)
{
    nb_layer_kind kind = {
        .mixer = d->mixer, .feed = d->feed, .has_output_scale = d->has_output_scale};
    add_branch_norms(&kind, c, d->has_output_norms);
    switch (d->mixer) {
    case NB_MIXER_ATTENTION:
        add_attention(&kind, c, d);
        break;
    case NB_MIXER_GATED_DELTA:
        add_gated_delta(&kind, c, d);
        break;
    }
    switch (d->feed) {
    case NB_FEED_GATED_MLP:
        add_gated_mlp(&kind, c, d);
        break;
    case NB_FEED_EXPERTS:
        add_experts(&kind, c, d);
        break;
    }
    if (c->layer_input_size > 0)
        add_layer_input(&kind, c, layer);
    return kind;
}

static bool attend_alike(nb_attention_kind a, nb_attention_kind b)
{
    return a.head_count == b.head_count && a.kv_head_count == b.kv_head_count &&
           a.head_size == b.head_size && a.window == b.window && a.rope == b.rope &&
           a.has_output_gate == b.has_output_gate && a.norms_values == b.norms_values &&
           a.values_are_keys == b.values_are_keys && a.has_sinks == b.has_sinks &&
           a.sharing == b.sharing && a.lender == b.lender;
}

static bool are_alike(const nb_layer_kind *a, const nb_layer_kind *b)
{
    bool alike = a->mixer == b->mixer && a->feed == b->feed &&
                 attend_alike(a->attention, b->attention) &&
                 memcmp(&a->delta, &b->delta, sizeof a->delta) == 0 &&
                 a->convolution_taps == b->convolution_taps &&
                 a->has_output_scale == b->has_output_scale && a->module_count == b->module_count;
    for (nb_norm_id n = 0; n < NB_NORM_COUNT; n++)
        alike &= a->norms[n].size == b->norms[n].size;
    for (int i = 0; alike && i < a->module_count; i++) {
        nb_module left = a->modules[i], right = b->modules[i];
        alike = left.id == right.id && left.inputs == right.inputs &&
                left.outputs == right.outputs && left.has_bias == right.has_bias;
    }
    return alike;
}

void nb_set_layer(nb_model_config *config, int32_t layer, const nb_layer_design *design)
{
    NB_ASSERT(design->attention.rope < config->rope_count);
    nb_layer_kind kind = make_kind(config, layer, design);
    int index = 0;
    while (index < config->kind_count && !are_alike(&config->kinds[index], &kind))
        index++;
    if (index == config->kind_count) {
        NB_ASSERT(index < NB_MAX_LAYER_KINDS);
        config->kinds[config->kind_count++] = kind;
    }
    config->kind_of[layer] = (uint8_t)index;
}

void nb_set_layers(nb_model_config *config, nb_layer_design design, const int32_t *windows)
{
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        design.attention.window = windows[layer];
        nb_set_layer(config, layer, &design);
    }
}

/* -- Reading config.json -- */

bool nb_read_heads(nb_attention_kind *heads, const json_t *object, nb_error *err)
{
    if (!nb_field_integer(&heads->kv_head_count, object, "num_key_value_heads", 1,
                          NB_MAX_HEAD_COUNT, err) ||
        !nb_field_integer(&heads->head_size, object, "head_dim", 2, NB_MAX_HEAD_SIZE, err))
        return false;
    if (heads->head_count % heads->kv_head_count != 0)
        return nb_fail(err,
                       "num_attention_heads (%d) must be a multiple of num_key_value_heads (%d)",
                       heads->head_count, heads->kv_head_count);
    if (heads->head_size < 2 || heads->head_size > NB_MAX_HEAD_SIZE || heads->head_size % 2 != 0)
        return nb_fail(err, "head_dim comes to %d, but must be an even number from 2 to %d",
                       heads->head_size, NB_MAX_HEAD_SIZE);
    return true;
}

bool nb_read_attention_bias(nb_layer_design *layer, const json_t *root, nb_error *err)
{
    bool ok = nb_field_flag(&layer->has_qkv_bias, root, "attention_bias", err);
    layer->has_o_bias = layer->has_qkv_bias;
    return ok;
}

bool nb_read_rope(nb_model_config *config, const nb_layer_design *layer, nb_rope_reach reach,
                  const json_t *root, nb_error *err)
{
    nb_rope_use use = {layer->attention.head_size, config->max_positions, reach};
    config->rope_count = 1;
    return nb_rope_parse(&config->ropes[0], root, use, err);
}

bool nb_read_experts(nb_layer_design *layer, const nb_expert_naming *naming, nb_expert_keys keys,
                     const json_t *root, nb_error *err)
{
    if (nb_field_is_set(root, "output_router_logits"))
        return nb_fail(err,
                       "output_router_logits true adds an auxiliary loss for the router, which "
                       "is not supported; set it to false");
    layer->feed = NB_FEED_EXPERTS;
    layer->experts = (nb_experts_kind){.logit_scale = 1, .naming = naming};
    nb_expert_sizes *sizes = &layer->experts.sizes;
    bool has_other = keys.other_count && nb_json_get(root, keys.other_count);
    return nb_field_require_zero(root, "router_jitter_noise", err) &&
           nb_field_size(&sizes->count, root, has_other ? keys.other_count : keys.count,
                         NB_MAX_EXPERT_COUNT, err) &&
           nb_field_size(&sizes->chosen_count, root, keys.chosen_count, sizes->count, err) &&
           nb_field_size(&sizes->width, root, keys.width, NB_MAX_MLP_WIDTH, err);
}

bool nb_read_layer_types(bool *is_full, int32_t layer_count, const json_t *root,
                         const char *other_type, nb_error *err)
{
    const json_t *types = nb_json_get(root, "layer_types");
    if (!types)
        return true;
    if (json_array_size(types) != (size_t)layer_count)
        return nb_fail(err, "layer_types must list one type for each of the %d layers",
                       layer_count);
    for (int32_t layer = 0; layer < layer_count; layer++) {
        const char *type = json_string_value(json_array_get(types, (size_t)layer));
        if (!type)
            return nb_fail(err, "layer_types must be a list of names");
        is_full[layer] = strcmp(type, "full_attention") == 0;
        if (!is_full[layer] && strcmp(type, other_type) != 0)
            return nb_fail(err,
                           "layer_types has %.64s, which is not supported; use a model with "
                           "full_attention and %s only",
                           type, other_type);
    }
    return true;
}

/* -- Sliding windows -- */

bool nb_read_window(int32_t *window, const json_t *root, nb_error *err)
{
    return nb_field_integer(window, root, "sliding_window", 1, NB_MAX_POSITIONS, err);
}

bool nb_read_windows(int32_t *windows, int32_t layer_count, const json_t *root, int32_t window,
                     nb_error *err)
{
    bool is_full[NB_MAX_LAYERS];
    for (int32_t layer = 0; layer < layer_count; layer++)
        is_full[layer] = windows[layer] == 0;
    if (!nb_read_layer_types(is_full, layer_count, root, "sliding_attention", err))
        return false;
    for (int32_t layer = 0; layer < layer_count; layer++) {
        if (!is_full[layer] && window == 0)
            return nb_fail(err, "layer_types has sliding_attention, but no window is in force; "
                                "check sliding_window and use_sliding_window");
        windows[layer] = is_full[layer] ? 0 : window;
    }
    return true;
}

bool nb_read_upper_windows(int32_t *windows, int32_t layer_count, const json_t *root, nb_error *err)
{
    bool slides = false;
    int32_t first_layer = 28, window = 0;
    if (!nb_field_flag(&slides, root, "use_sliding_window", err) ||
        !nb_field_integer(&first_layer, root, "max_window_layers", 0, INT32_MAX, err) ||
        (slides && !nb_read_window(&window, root, err)))
        return false;
    for (int32_t layer = 0; layer < layer_count; layer++)
        windows[layer] = layer >= first_layer ? window : 0;
    return nb_read_windows(windows, layer_count, root, window, err);
}
