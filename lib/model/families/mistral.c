/* Mistral: Llama's layer without biases, and one sliding window for all layers.
 *
 * Ministral 3 is the same, but its queries grow with their position. Mistral 3 puts a vision tower
 * beside either. */
#include "model/families/family.h"

static bool describe_mistral(nb_model_config *config, nb_layer_design layer, json_t *root,
                             nb_error *err)
{
    if (!nb_read_rope(config, &layer, NB_WHOLE_HEADS, root, err) ||
        !nb_read_window(&layer.attention.window, root, err))
        return false;
    if (nb_json_get(root, "layer_types"))
        return nb_fail(err,
                       "layer_types makes this a model of the first Ministral family, which is "
                       "not supported; use a model without it");
    for (int32_t i = 0; i < config->layer_count; i++)
        nb_set_layer(config, i, &layer);
    return true;
}

static bool describe_ministral3(nb_model_config *config, nb_layer_design layer, json_t *root,
                                nb_error *err)
{
    return describe_mistral(config, layer, root, err) &&
           nb_field_number(&config->ropes[0].query_growth, nb_rope_settings(root),
                           "llama_4_scaling_beta", 0, 100, err);
}

const nb_family nb_mistral = {
    .name = "mistral",
    .class_name = "MistralForCausalLM",
    .defaults = NB_JSON({
        "vocab_size" : 32000,
        "hidden_size" : 4096,
        "intermediate_size" : 14336,
        "num_hidden_layers" : 32,
        "num_attention_heads" : 32,
        "num_key_value_heads" : 8,
        "max_position_embeddings" : 131072,
        "sliding_window" : 4096,
        "eos_token_id" : 2
    }),
    .describe_layers = describe_mistral,
};

const nb_family nb_ministral3 = {
    .name = "ministral3",
    .class_name = "Ministral3ForCausalLM",
    .defaults = NB_JSON({
        "vocab_size" : 131072,
        "hidden_size" : 4096,
        "intermediate_size" : 14336,
        "num_hidden_layers" : 34,
        "num_attention_heads" : 32,
        "num_key_value_heads" : 8,
        "head_dim" : 128,
        "max_position_embeddings" : 262144,
        "rms_norm_eps" : 1e-5,
        "eos_token_id" : 2,
        "pad_token_id" : 11,
        "rope_parameters" : {
            "rope_type" : "yarn",
            "rope_theta" : 1e6,
            "factor" : 16,
            "original_max_position_embeddings" : 16384,
            "mscale" : 1,
            "mscale_all_dim" : 1,
            "llama_4_scaling_beta" : 0.1
        }
    }),
    .describe_layers = describe_ministral3,
};

const nb_wrapper nb_mistral3 = {
    .name = "mistral3",
    .class_name = "Mistral3ForConditionalGeneration",
    .families = {&nb_mistral, &nb_ministral3},
    .other_parts = (const char *const[]){"vision_tower", "multi_modal_projector", NULL},
    .ties_embeddings = true,
};
