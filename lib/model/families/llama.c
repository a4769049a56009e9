/* Llama 1 to 3: full attention and a SwiGLU MLP, each with biases if config.json asks for them. */
#include "model/families/family.h"

static bool describe_layers(nb_model_config *config, nb_layer_design layer, json_t *root,
                            nb_error *err)
{
    int32_t windows[NB_MAX_LAYERS] = {0};
    if (!nb_read_rope(config, &layer, NB_WHOLE_HEADS, root, err) ||
        !nb_read_attention_bias(&layer, root, err) ||
        !nb_field_flag(&layer.has_mlp_bias, root, "mlp_bias", err) ||
        !nb_read_windows(windows, config->layer_count, root, 0, err))
        return false;
    nb_set_layers(config, layer, windows);
    return true;
}

const nb_family nb_llama = {
    .name = "llama",
    .class_name = "LlamaForCausalLM",
    .defaults = NB_JSON({"max_position_embeddings" : 2048, "eos_token_id" : 2}),
    .describe_layers = describe_layers,
};
