/* Qwen3.5 and later. Three layers in four mix by the gated delta rule. The fourth has Qwen3's
 * attention, with a gate on its output and RoPE on a quarter of each head. Norms are stored less
 * one. For text, the three axes of its multimodal RoPE hold one position, so it is the plain one.
 *
 * In Qwen3.5-MoE every layer has routed experts, and the MLP is a shared expert beside them. */
#include <string.h>

#include "model/families/family.h"

enum { MAX_DELTA_HEAD_SIZE = 256 };

static bool read_delta_rule(nb_layer_design *layer, const json_t *root, nb_error *err)
{
    nb_delta_heads *h = &layer->delta;
    if (!nb_field_size(&h->key_head_count, root, "linear_num_key_heads", NB_MAX_HEAD_COUNT, err) ||
        !nb_field_size(&h->value_head_count, root, "linear_num_value_heads", NB_MAX_HEAD_COUNT,
                       err) ||
        !nb_field_size(&h->key_size, root, "linear_key_head_dim", MAX_DELTA_HEAD_SIZE, err) ||
        !nb_field_size(&h->value_size, root, "linear_value_head_dim", MAX_DELTA_HEAD_SIZE, err) ||
        !nb_field_size(&layer->convolution_taps, root, "linear_conv_kernel_dim",
                       NB_MAX_CONVOLUTION_TAPS, err))
        return false;
    return h->value_head_count % h->key_head_count == 0 ||
           nb_fail(err,
                   "linear_num_value_heads (%d) must be a multiple of linear_num_key_heads (%d)",
                   h->value_head_count, h->key_head_count);
}

/* transformers reads neither key, so it would compute another model than the one they describe. */
static bool check_gates(const json_t *root, nb_error *err)
{
    bool gates_attention = true;
    const char *delta_gate = "swish";
    if (!nb_field_flag(&gates_attention, root, "attn_output_gate", err) ||
        !nb_field_text(&delta_gate, root, "output_gate_type", err))
        return false;
    if (!gates_attention)
        return nb_fail(err, "attn_output_gate false is not supported; use a model with the gate");
    return strcmp(delta_gate, "swish") == 0 || strcmp(delta_gate, "silu") == 0 ||
           nb_fail(err, "output_gate_type %.64s is not supported; use a model with swish",
                   delta_gate);
}

static bool describe_layers(nb_model_config *config, nb_layer_design layer, json_t *root,
                            nb_error *err)
{
    int32_t interval;
    if (!check_gates(root, err) || !read_delta_rule(&layer, root, err) ||
        !nb_read_attention_bias(&layer, root, err) ||
        !nb_read_rope(config, &layer, NB_PART_OF_HEADS, root, err) ||
        !nb_field_size(&interval, root, "full_attention_interval", INT32_MAX, err))
        return false;
    bool is_full[NB_MAX_LAYERS];
    for (int32_t i = 0; i < config->layer_count; i++)
        is_full[i] = (i + 1) % interval == 0;
    if (!nb_read_layer_types(is_full, config->layer_count, root, "linear_attention", err))
        return false;

    config->stores_norms_less_one = true;
    layer.has_qk_norm = true;
    layer.attention.has_output_gate = true;
    for (int32_t i = 0; i < config->layer_count; i++) {
        layer.mixer = is_full[i] ? NB_MIXER_ATTENTION : NB_MIXER_GATED_DELTA;
        nb_set_layer(config, i, &layer);
    }
    return true;
}

static bool describe_moe(nb_model_config *config, nb_layer_design layer, json_t *root,
                         nb_error *err)
{
    static const nb_expert_naming naming = {
        .block = "mlp.",
        .mlp = "mlp.shared_expert.",
        .router = "mlp.gate.weight",
        .separate = {"gate_proj", "up_proj", "down_proj"},
        .loads_separate = true,
    };
    const nb_expert_keys keys = {.count = "num_experts",
                                 .chosen_count = "num_experts_per_tok",
                                 .width = "moe_intermediate_size"};
    /* transformers does not read these keys in this family. */
    if (nb_field_is_set(root, "mlp_only_layers"))
        return nb_fail(err, "mlp_only_layers is not supported in this family; use a model with "
                            "experts in every layer");
    if (json_is_false(json_object_get(root, "norm_topk_prob")))
        return nb_fail(err, "norm_topk_prob false is not supported in this family; use a model "
                            "without it");
    if (!nb_read_experts(&layer, &naming, keys, root, err))
        return false;
    layer.experts.beside = NB_GATED_MLP;
    return describe_layers(config, layer, root, err);
}

/* mtp predicts further tokens, for speculative decoding. */
static const char *const other_parts[] = {"visual", "mtp", NULL};

const nb_family nb_qwen3_5_text = {
    .name = "qwen3_5_text",
    .class_name = "Qwen3_5ForCausalLM",
    .defaults = NB_JSON({
        "vocab_size" : 248320,
        "hidden_size" : 4096,
        "intermediate_size" : 12288,
        "num_hidden_layers" : 32,
        "num_attention_heads" : 16,
        "num_key_value_heads" : 4,
        "head_dim" : 256,
        "max_position_embeddings" : 32768,
        "partial_rotary_factor" : 0.25,
        "full_attention_interval" : 4,
        "linear_num_key_heads" : 16,
        "linear_num_value_heads" : 32,
        "linear_key_head_dim" : 128,
        "linear_value_head_dim" : 128,
        "linear_conv_kernel_dim" : 4
    }),
    .other_parts = other_parts,
    .describe_layers = describe_layers,
};

const nb_wrapper nb_qwen3_5 = {
    .name = "qwen3_5",
    .class_name = "Qwen3_5ForConditionalGeneration",
    .families = {&nb_qwen3_5_text},
    .other_parts = other_parts,
};

const nb_family nb_qwen3_5_moe_text = {
    .name = "qwen3_5_moe_text",
    .class_name = "Qwen3_5MoeForCausalLM",
    .defaults = NB_JSON({
        "vocab_size" : 248320,
        "hidden_size" : 2048,
        "num_hidden_layers" : 40,
        "num_attention_heads" : 16,
        "num_key_value_heads" : 2,
        "head_dim" : 256,
        "max_position_embeddings" : 32768,
        "partial_rotary_factor" : 0.25,
        "full_attention_interval" : 4,
        "linear_num_key_heads" : 16,
        "linear_num_value_heads" : 32,
        "linear_key_head_dim" : 128,
        "linear_value_head_dim" : 128,
        "linear_conv_kernel_dim" : 4,
        "moe_intermediate_size" : 512,
        "shared_expert_intermediate_size" : 512,
        "num_experts" : 256,
        "num_experts_per_tok" : 8
    }),
    .mlp_width_key = "shared_expert_intermediate_size",
    .other_parts = other_parts,
    .describe_layers = describe_moe,
};

const nb_wrapper nb_qwen3_5_moe = {
    .name = "qwen3_5_moe",
    .class_name = "Qwen3_5MoeForConditionalGeneration",
    .families = {&nb_qwen3_5_moe_text},
    .other_parts = other_parts,
};
