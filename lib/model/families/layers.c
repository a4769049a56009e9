#include "model/families/layers.h"

#include <string.h>

static void add_module(nb_layer_kind *kind, nb_module_id id, nb_layer_linear linear, int32_t inputs,
                       int32_t outputs, bool has_bias)
{
    NB_ASSERT(!nb_find_module(kind, id));
    kind->modules[kind->module_count++] = (nb_module){id, linear, inputs, outputs, has_bias};
}

static void add_attention(nb_layer_kind *kind, const nb_model_config *c, const nb_layer_design *d)
{
    int32_t width = c->hidden_size;
    int32_t q_width = c->head_count * c->head_size, kv_width = c->kv_head_count * c->head_size;
    kind->norms[NB_MIXER_NORM] = (nb_norm){"input_layernorm", width, false};
    add_module(kind, NB_Q_PROJ, NB_QKV, width, q_width, d->has_qkv_bias);
    add_module(kind, NB_K_PROJ, NB_QKV, width, kv_width, d->has_qkv_bias);
    add_module(kind, NB_V_PROJ, NB_QKV, width, kv_width, d->has_qkv_bias);
    if (d->has_qk_norm) {
        kind->norms[NB_Q_NORM] = (nb_norm){"self_attn.q_norm", c->head_size, false};
        kind->norms[NB_K_NORM] = (nb_norm){"self_attn.k_norm", c->head_size, false};
    }
    add_module(kind, NB_O_PROJ, NB_O, q_width, width, d->has_o_bias);
}

static void add_gated_mlp(nb_layer_kind *kind, const nb_model_config *c, const nb_layer_design *d)
{
    int32_t width = c->hidden_size, inner_width = c->intermediate_size;
    kind->norms[NB_FEED_NORM] = (nb_norm){"post_attention_layernorm", width, false};
    add_module(kind, NB_GATE_PROJ, NB_GATE_UP, width, inner_width, d->has_mlp_bias);
    add_module(kind, NB_UP_PROJ, NB_GATE_UP, width, inner_width, d->has_mlp_bias);
    add_module(kind, NB_DOWN_PROJ, NB_DOWN, inner_width, width, d->has_mlp_bias);
}

static nb_layer_kind make_kind(const nb_model_config *c, const nb_layer_design *d)
{
    nb_layer_kind kind = {.mixer = d->mixer, .feed = d->feed, .mlp_width = c->intermediate_size};
    kind.attention = (nb_attention_kind){c->head_count, c->kv_head_count, c->head_size,
                                         .window = d->window, .rope = d->rope};
    switch (d->mixer) {
    case NB_MIXER_ATTENTION:
        add_attention(&kind, c, d);
        break;
    case NB_MIXER_GATED_DELTA:
        break;
    }
    switch (d->feed) {
    case NB_FEED_GATED_MLP:
        add_gated_mlp(&kind, c, d);
        break;
    }
    return kind;
}

static bool are_alike(const nb_layer_kind *a, const nb_layer_kind *b)
{
    bool alike = a->mixer == b->mixer && a->feed == b->feed &&
                 a->attention.window == b->attention.window &&
                 a->attention.rope == b->attention.rope && a->module_count == b->module_count;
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
    NB_ASSERT(design->rope < config->rope_count);
    nb_layer_kind kind = make_kind(config, design);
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
        design.window = windows[layer];
        nb_set_layer(config, layer, &design);
    }
}

/* -- Sliding windows -- */

bool nb_read_window(int32_t *window, const json_t *root, nb_error *err)
{
    if (json_is_null(json_object_get(root, "sliding_window")))
        *window = 0;
    return nb_field_integer(window, root, "sliding_window", 1, NB_MAX_POSITIONS, err);
}

bool nb_read_layer_types(int32_t *windows, int32_t layer_count, const json_t *root, int32_t window,
                         nb_error *err)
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
        bool slides = strcmp(type, "sliding_attention") == 0;
        if (!slides && strcmp(type, "full_attention") != 0)
            return nb_fail(err,
                           "layer_types has %.64s, which is not supported; use a model with "
                           "full_attention and sliding_attention only",
                           type);
        if (slides && window == 0)
            return nb_fail(err, "layer_types has sliding_attention, but no window is in force; "
                                "check sliding_window and use_sliding_window");
        windows[layer] = slides ? window : 0;
    }
    return true;
}

bool nb_read_upper_windows(int32_t *windows, int32_t layer_count, const json_t *root, nb_error *err)
{
    bool slides = false;
    int32_t first_layer = 28;
    if (!nb_field_flag(&slides, root, "use_sliding_window", err) ||
        !nb_field_integer(&first_layer, root, "max_window_layers", 0, INT32_MAX, err))
        return false;
    int32_t window = slides ? 4096 : 0;
    if (slides && !nb_read_window(&window, root, err))
        return false;
    for (int32_t layer = 0; layer < layer_count; layer++)
        windows[layer] = layer >= first_layer ? window : 0;
    return nb_read_layer_types(windows, layer_count, root, window, err);
}
