/* gpt-oss. Attention has biases and a sink for each head, and slides in every other layer. The
 * router and the experts have biases, and the experts a clamped form of the gated MLP. */
#include "model/families/family.h"

static const nb_expert_naming naming = {
    .block = "mlp.",
    .router = "mlp.router.weight",
    .router_bias = "mlp.router.bias",
    .is_transposed = true,
};

static const nb_expert_keys keys = {.count = "num_local_experts",
                                    .other_count = "num_experts",
                                    .chosen_count = "num_experts_per_tok",
                                    .width = "intermediate_size"};

static bool read_clamp(nb_clamped_glu *clamp, const json_t *root, nb_error *err)
{
    double limit = 7, slope = 1.702;
    bool ok = nb_field_number(&limit, root, "swiglu_limit", 1e-4, 1e30, err) &&
              nb_field_number(&slope, root, "swiglu_alpha", 1e-4, 1e4, err);
    *clamp = (nb_clamped_glu){(float)limit, (float)slope};
    return ok;
}

static bool describe_layers(nb_model_config *config, nb_layer_design layer, json_t *root,
                            nb_error *err)
{
    int32_t window = 0, windows[NB_MAX_LAYERS];
    for (int32_t i = 0; i < config->layer_count; i++)
        windows[i] = i % 2 == 0; /* without layer_types, the even layers slide */
    if (!nb_read_rope(config, &layer, NB_WHOLE_HEADS, root, err) ||
        !nb_read_attention_bias(&layer, root, err) || !nb_read_window(&window, root, err) ||
        !nb_read_windows(windows, config->layer_count, root, window, err) ||
        !nb_read_experts(&layer, &naming, keys, root, err) ||
        !read_clamp(&layer.experts.clamp, root, err))
        return false;
    layer.attention.has_sinks = true;
    nb_set_layers(config, layer, windows);
    return true;
}

const nb_family nb_gpt_oss = {
    .name = "gpt_oss",
    .class_name = "GptOssForCausalLM",
    .defaults = NB_JSON({
        "vocab_size" : 201088,
        "hidden_size" : 2880,
        "intermediate_size" : 2880,
        "num_hidden_layers" : 36,
        "num_attention_heads" : 64,
        "num_key_value_heads" : 8,
        "head_dim" : 64,
        "max_position_embeddings" : 131072,
        "rms_norm_eps" : 1e-5,
        "attention_bias" : true,
        "sliding_window" : 128,
        "num_local_experts" : 128,
        "num_experts_per_tok" : 4,
        "rope_theta" : 150000,
        "rope_parameters" : {
            "rope_type" : "yarn",
            "factor" : 32,
            "truncate" : false,
            "original_max_position_embeddings" : 4096
        }
    }),
    .describe_layers = describe_layers,
};
