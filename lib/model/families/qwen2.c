/* Qwen2 and 2.5: Llama's layer with biases on q, k and v. The upper layers may have a window. */
#include "model/families/family.h"

static bool describe_layers(nb_model_config *config, nb_layer_design layer, json_t *root,
                            nb_error *err)
{
    int32_t windows[NB_MAX_LAYERS];
    if (!nb_read_rope(config, &layer, NB_WHOLE_HEADS, root, err) ||
        !nb_read_upper_windows(windows, config->layer_count, root, err))
        return false;
    layer.has_qkv_bias = true;
    nb_set_layers(config, layer, windows);
    return true;
}

const nb_family nb_qwen2 = {
    .name = "qwen2",
    .class_name = "Qwen2ForCausalLM",
    .defaults = NB_JSON(
        {"num_key_value_heads" : 32, "max_position_embeddings" : 32768, "sliding_window" : 4096}),
    .describe_layers = describe_layers,
};
