/* Qwen3-MoE: Qwen3's attention, with one window for all layers or none, and routed experts. Some
 * layers may have a plain MLP instead. */
#include "model/families/family.h"

static const nb_expert_naming naming = {
    .block = "mlp.",
    .mlp = "mlp.",
    .router = "mlp.gate.weight",
    .separate = {"gate_proj", "up_proj", "down_proj"},
    .loads_separate = true,
};

static const nb_expert_keys keys = {.count = "num_experts",
                                    .other_count = "num_local_experts",
                                    .chosen_count = "num_experts_per_tok",
                                    .width = "moe_intermediate_size"};

/* Sets is_dense[layer_count]. */
static bool read_dense_layers(bool *is_dense, int32_t layer_count, const json_t *root,
                              nb_error *err)
{
    int32_t step;
    if (!nb_field_size(&step, root, "decoder_sparse_step", INT32_MAX, err))
        return false;
    for (int32_t i = 0; i < layer_count; i++)
        is_dense[i] = (i + 1) % step != 0;

    const json_t *listed = nb_json_get(root, "mlp_only_layers");
    bool is_list = !listed || json_is_array(listed);
    for (size_t i = 0; is_list && i < json_array_size(listed); i++) {
        json_int_t layer = json_integer_value(json_array_get(listed, i));
        is_list = json_is_integer(json_array_get(listed, i));
        if (layer >= 0 && layer < layer_count)
            is_dense[layer] = true;
    }
    return is_list || nb_fail(err, "mlp_only_layers must be a list of layers' numbers");
}

static bool describe_layers(nb_model_config *config, nb_layer_design layer, json_t *root,
                            nb_error *err)
{
    bool is_dense[NB_MAX_LAYERS] = {0}, slides = false, normalizes_chosen = false;
    if (!nb_read_rope(config, &layer, NB_WHOLE_HEADS, root, err) ||
        !nb_read_attention_bias(&layer, root, err) ||
        !nb_field_flag(&slides, root, "use_sliding_window", err) ||
        (slides && !nb_read_window(&layer.attention.window, root, err)) ||
        !nb_read_experts(&layer, &naming, keys, root, err) ||
        !nb_field_flag(&normalizes_chosen, root, "norm_topk_prob", err) ||
        !read_dense_layers(is_dense, config->layer_count, root, err))
        return false;
    layer.has_qk_norm = true;
    layer.experts.normalizes_over_all = !normalizes_chosen;
    for (int32_t i = 0; i < config->layer_count; i++) {
        layer.feed = is_dense[i] ? NB_FEED_GATED_MLP : NB_FEED_EXPERTS;
        nb_set_layer(config, i, &layer);
    }
    return true;
}

const nb_family nb_qwen3_moe = {
    .name = "qwen3_moe",
    .class_name = "Qwen3MoeForCausalLM",
    .defaults = NB_JSON({
        "vocab_size" : 151936,
        "hidden_size" : 2048,
        "intermediate_size" : 6144,
        "num_hidden_layers" : 24,
        "num_attention_heads" : 32,
        "num_key_value_heads" : 4,
        "max_position_embeddings" : 32768,
        "sliding_window" : 4096,
        "decoder_sparse_step" : 1,
        "moe_intermediate_size" : 768,
        "num_experts" : 128,
        "num_experts_per_tok" : 8
    }),
    .describe_layers = describe_layers,
};
