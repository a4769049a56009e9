/* Phi-3 to Phi-4-mini: Mistral's layer, with q, k and v in one module and gate and up in another.
 * RoPE may turn only part of each head, and the models of long context have LongRoPE. */
#include <string.h>

#include "model/families/family.h"

/* The first checkpoints had two other names for LongRoPE. */
static void rename_rope(json_t *settings)
{
    const char *name = nb_json_text(settings, "rope_type");
    name = name ? name : nb_json_text(settings, "type");
    if (name && (strcmp(name, "su") == 0 || strcmp(name, "yarn") == 0))
        json_object_set_new(settings, "rope_type", json_string("longrope"));
}

static bool describe_layers(nb_model_config *config, nb_layer_design layer, json_t *root,
                            nb_error *err)
{
    rename_rope(nb_rope_settings(root));
    if (!nb_field_require_zero(root, "resid_pdrop", err) ||
        !nb_field_require_zero(root, "embd_pdrop", err) ||
        !nb_read_rope(config, &layer, NB_PART_OF_HEADS, root, err) ||
        !nb_read_window(&layer.attention.window, root, err))
        return false;
    layer.has_fused_modules = true;
    for (int32_t i = 0; i < config->layer_count; i++)
        nb_set_layer(config, i, &layer);
    return true;
}

const nb_family nb_phi3 = {
    .name = "phi3",
    .class_name = "Phi3ForCausalLM",
    .defaults = NB_JSON({
        "vocab_size" : 32064,
        "hidden_size" : 3072,
        "intermediate_size" : 8192,
        "num_hidden_layers" : 32,
        "num_attention_heads" : 32,
        "max_position_embeddings" : 4096,
        "original_max_position_embeddings" : 4096,
        "rms_norm_eps" : 1e-5,
        "pad_token_id" : 32000,
        "eos_token_id" : 32000
    }),
    .ignores_auto_map = true,
    .describe_layers = describe_layers,
};
