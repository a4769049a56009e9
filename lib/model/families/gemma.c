#include "model/families/gemma.h"

#include <math.h>

const char *nb_gemma_type_name(int type)
{
    return type == NB_GEMMA_FULL ? "full_attention" : "sliding_attention";
}

bool nb_read_gemma(nb_gemma_layers *layers, nb_model_config *config, nb_layer_design layer,
                   int32_t period, const json_t *root, nb_error *err)
{
    if (nb_json_get(root, "attn_logit_softcapping"))
        return nb_fail(err, "attn_logit_softcapping is not supported; use a model without it");
    bool is_full[NB_MAX_LAYERS];
    for (int32_t i = 0; i < config->layer_count; i++)
        is_full[i] = (i + 1) % period == 0;
    int32_t window;
    double cap = 0;
    if (!nb_read_layer_types(is_full, config->layer_count, root, "sliding_attention", err) ||
        !nb_field_size(&window, root, "sliding_window", NB_MAX_POSITIONS, err) ||
        !nb_field_number(&cap, root, "final_logit_softcapping", 1e-4, 1e4, err) ||
        !nb_read_attention_bias(&layer, root, err))
        return false;

    config->embedding_scale = (float)sqrt(config->hidden_size);
    config->logit_cap = (float)cap;
    layer.has_qk_norm = layer.has_output_norms = true;
    for (int type = 0; type < NB_GEMMA_TYPE_COUNT; type++) {
        layer.attention.rope = type;
        layer.attention.window = type == NB_GEMMA_SLIDING ? window : 0;
        layers->designs[type] = layer;
    }
    for (int32_t i = 0; i < config->layer_count; i++)
        layers->type_of[i] = is_full[i] ? NB_GEMMA_FULL : NB_GEMMA_SLIDING;
    return true;
}

bool nb_read_gemma_ropes(nb_model_config *config, const nb_gemma_layers *layers,
                         const json_t *settings, const json_t *root, nb_error *err)
{
    config->rope_count = NB_GEMMA_TYPE_COUNT;
    for (int type = 0; type < NB_GEMMA_TYPE_COUNT; type++) {
        const char *name = nb_gemma_type_name(type);
        nb_rope_use use = {layers->designs[type].attention.head_size, config->max_positions,
                           NB_WHOLE_HEADS};
        if (!nb_rope_parse_of_type(&config->ropes[type], root, nb_json_get(settings, name), use,
                                   err))
            return nb_fail_at(err, "the RoPE of %s", name);
    }
    return true;
}
