/* Qwen3: Llama's layer with a norm on each head of q and k. The upper layers may have a window. */
#include "model/families/family.h"

static bool describe_layers(nb_model_config *config, nb_layer_design layer, json_t *root,
                            nb_error *err)
{
    int32_t windows[NB_MAX_LAYERS];
    if (!nb_read_rope(config, &layer, NB_WHOLE_HEADS, root, err) ||
        !nb_read_attention_bias(&layer, root, err) ||
        !nb_read_upper_windows(windows, config->layer_count, root, err))
        return false;
    layer.has_qk_norm = true;
    nb_set_layers(config, layer, windows);
    return true;
}

const nb_family nb_qwen3 = {
    .name = "qwen3",
    .class_name = "Qwen3ForCausalLM",
    .defaults = NB_JSON({
        "num_key_value_heads" : 32,
        "head_dim" : 128,
        "max_position_embeddings" : 32768,
        "sliding_window" : 4096
    }),
    .describe_layers = describe_layers,
};
