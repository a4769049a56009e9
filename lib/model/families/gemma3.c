/* Gemma 3: five sliding layers to each full one, and norms that are stored less one. */
#include <math.h>

#include "model/families/family.h"
#include "model/families/gemma.h"

/* transformers 4 gave each type's theta a key of its own, and rope_scaling to the full layers. This
 * moves them into rope_parameters, where transformers 5 has them. */
static bool gather_rope_settings(json_t *root, nb_error *err)
{
    static const char *const theta_keys[] = {
        [NB_GEMMA_FULL] = "rope_theta", [NB_GEMMA_SLIDING] = "rope_local_base_freq"};
    json_t *all = nb_json_get(root, "rope_parameters"),
           *scaling = nb_json_get(root, "rope_scaling");
    if (!json_is_object(all) || (scaling && !json_is_object(scaling)))
        return nb_fail(err, "rope_parameters and rope_scaling must each be an object or null");
    for (int type = 0; type < NB_GEMMA_TYPE_COUNT; type++) {
        const char *name = nb_gemma_type_name(type);
        if (!nb_json_get(all, name))
            json_object_set_new(all, name, json_pack("{ss}", "rope_type", "default"));
        json_t *settings = nb_json_get(all, name);
        if (type == NB_GEMMA_FULL && scaling)
            json_object_update(settings, scaling);
        if (!nb_json_get(settings, "rope_theta"))
            json_object_set(settings, "rope_theta", json_object_get(root, theta_keys[type]));
    }
    return true;
}

static bool describe_layers(nb_model_config *config, nb_layer_design layer, json_t *root,
                            nb_error *err)
{
    if (nb_field_is_set(root, "use_bidirectional_attention"))
        return nb_fail(err,
                       "use_bidirectional_attention is not supported; use a causal language model");
    nb_gemma_layers layers;
    int32_t period;
    double query_scalar = 256;
    if (!nb_field_size(&period, root, "sliding_window_pattern", INT32_MAX, err) ||
        !nb_field_number(&query_scalar, root, "query_pre_attn_scalar", 1e-4, 1e8, err) ||
        !nb_read_gemma(&layers, config, layer, period, root, err) ||
        !gather_rope_settings(root, err) ||
        !nb_read_gemma_ropes(config, &layers, nb_json_get(root, "rope_parameters"), root, err))
        return false;
    config->softmax_scale = (float)(1 / sqrt(query_scalar));
    config->stores_norms_less_one = true;
    if (config->layout.is_multimodal) /* that class of transformers applies no cap */
        config->logit_cap = 0;
    for (int32_t i = 0; i < config->layer_count; i++)
        nb_set_layer(config, i, &layers.designs[layers.type_of[i]]);
    return true;
}

const nb_family nb_gemma3_text = {
    .name = "gemma3_text",
    .class_name = "Gemma3ForCausalLM",
    .defaults = NB_JSON({
        "vocab_size" : 262208,
        "hidden_size" : 2304,
        "intermediate_size" : 9216,
        "num_hidden_layers" : 26,
        "num_attention_heads" : 8,
        "num_key_value_heads" : 4,
        "head_dim" : 256,
        "max_position_embeddings" : 131072,
        "sliding_window" : 4096,
        "sliding_window_pattern" : 6,
        "rope_parameters" : {},
        "rope_theta" : 1e6,
        "rope_local_base_freq" : 1e4,
        "eos_token_id" : 1,
        "pad_token_id" : 0,
        "tie_word_embeddings" : true
    }),
    .activation = NB_GELU_TANH,
    .describe_layers = describe_layers,
};

const nb_wrapper nb_gemma3 = {
    .name = "gemma3",
    .class_name = "Gemma3ForConditionalGeneration",
    .families = {&nb_gemma3_text},
    .other_parts = (const char *const[]){"vision_tower", "multi_modal_projector", NULL},
    .ties_embeddings = true,
};
