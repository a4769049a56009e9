/* Mixtral: Mistral's attention, and routed experts. */
#include "model/families/family.h"

static const nb_expert_naming naming = {
    .block = "mlp.",
    .router = "mlp.gate.weight",
    .separate = {"w1", "w3", "w2"},
    .loads_separate = true,
    .renamings = {{".mlp.", ".block_sparse_moe."}},
};

static const nb_expert_keys keys = {.count = "num_local_experts",
                                    .other_count = "num_experts",
                                    .chosen_count = "num_experts_per_tok",
                                    .width = "intermediate_size"};

static bool describe_layers(nb_model_config *config, nb_layer_design layer, json_t *root,
                            nb_error *err)
{
    if (!nb_read_rope(config, &layer, NB_WHOLE_HEADS, root, err) ||
        !nb_read_window(&layer.attention.window, root, err) ||
        !nb_read_experts(&layer, &naming, keys, root, err))
        return false;
    for (int32_t i = 0; i < config->layer_count; i++)
        nb_set_layer(config, i, &layer);
    return true;
}

const nb_family nb_mixtral = {
    .name = "mixtral",
    .class_name = "MixtralForCausalLM",
    .defaults = NB_JSON({
        "vocab_size" : 32000,
        "hidden_size" : 4096,
        "intermediate_size" : 14336,
        "num_hidden_layers" : 32,
        "num_attention_heads" : 32,
        "num_key_value_heads" : 8,
        "max_position_embeddings" : 131072,
        "rms_norm_eps" : 1e-5,
        "rope_theta" : 1e6,
        "eos_token_id" : 2,
        "num_local_experts" : 8,
        "num_experts_per_tok" : 2
    }),
    .describe_layers = describe_layers,
};
