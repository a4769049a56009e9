/* SmolLM3: Llama's layer, but every fourth has no RoPE. Those layers may have a window. */
#include "model/families/family.h"

enum { WITH_ROPE, WITHOUT_ROPE }; /* indices into the config's ropes */

/* Despite its name, no_rope_layers has a 1 for each layer that has RoPE. */
static bool read_ropes(int32_t *ropes, int32_t layer_count, const json_t *root, nb_error *err)
{
    const json_t *list = nb_json_get(root, "no_rope_layers");
    int32_t interval = 4;
    if (!list && !nb_field_integer(&interval, root, "no_rope_layer_interval", 1, INT32_MAX, err))
        return false;
    for (int32_t layer = 0; layer < layer_count; layer++) {
        const json_t *entry = json_array_get(list, (size_t)layer);
        if (list && !json_is_integer(entry))
            return nb_fail(err, "no_rope_layers must list a 0 or a 1 for each of the %d layers",
                           layer_count);
        bool has_rope = list ? json_integer_value(entry) != 0 : (layer + 1) % interval != 0;
        ropes[layer] = has_rope ? WITH_ROPE : WITHOUT_ROPE;
    }
    return true;
}

static bool describe_layers(nb_model_config *config, nb_layer_design layer, json_t *root,
                            nb_error *err)
{
    const int32_t layer_count = config->layer_count;
    int32_t ropes[NB_MAX_LAYERS], windows[NB_MAX_LAYERS], window = 0;
    bool slides = false;
    if (!nb_read_rope(config, &layer, NB_WHOLE_HEADS, root, err) ||
        !nb_read_attention_bias(&layer, root, err) ||
        !nb_field_flag(&layer.has_mlp_bias, root, "mlp_bias", err) ||
        !nb_field_flag(&slides, root, "use_sliding_window", err) ||
        (slides && !nb_read_window(&window, root, err)) ||
        !read_ropes(ropes, layer_count, root, err))
        return false;
    for (int32_t i = 0; i < layer_count; i++)
        windows[i] = ropes[i] == WITHOUT_ROPE ? window : 0;
    if (!nb_read_windows(windows, layer_count, root, window, err))
        return false;

    config->ropes[WITHOUT_ROPE] =
        (nb_rope_config){.kind = NB_ROPE_NONE, .size = layer.attention.head_size, .amplitude = 1};
    config->rope_count = 2;
    for (int32_t i = 0; i < layer_count; i++) {
        layer.attention.rope = ropes[i];
        layer.attention.window = windows[i];
        nb_set_layer(config, i, &layer);
    }
    return true;
}

const nb_family nb_smollm3 = {
    .name = "smollm3",
    .class_name = "SmolLM3ForCausalLM",
    .defaults = NB_JSON({
        "num_key_value_heads" : 4,
        "max_position_embeddings" : 32768,
        "rope_theta" : 2e6,
        "eos_token_id" : 128001,
        "pad_token_id" : 128004,
        "tie_word_embeddings" : true
    }),
    .describe_layers = describe_layers,
};
