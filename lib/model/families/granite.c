/* Granite: Llama with four constant factors.
 *
 *     x      = embedding_multiplier Embedding(tokens)
 *     x      = x + residual_multiplier f(x)              for each half of each layer
 *     scores = attention_multiplier q k^T
 *     logits = Head(rms_norm(x)) / logits_scaling
 *
 * With m the residual multiplier, nibble keeps x / m as the residual stream, to which a half adds
 * its plain f(x). Only norms read the stream, and rms_norm(x / m) with eps / m^2 is rms_norm(x). So
 * no layer needs another pass over memory.
 *
 * GraniteMoe has routed experts in the place of the MLP. */
#include "model/families/family.h"

static bool read_factor(double *factor, const json_t *root, const char *key, nb_error *err)
{
    *factor = 1;
    return nb_field_number(factor, root, key, 1e-4, 1e4, err);
}

static bool describe_layers(nb_model_config *config, nb_layer_design layer, json_t *root,
                            nb_error *err)
{
    double embedding, residual, attention, logits;
    if (!read_factor(&embedding, root, "embedding_multiplier", err) ||
        !read_factor(&residual, root, "residual_multiplier", err) ||
        !read_factor(&attention, root, "attention_multiplier", err) ||
        !read_factor(&logits, root, "logits_scaling", err))
        return false;
    config->embedding_scale = (float)(embedding / residual);
    config->norm_eps = (float)(config->norm_eps / (residual * residual));
    config->softmax_scale = (float)attention;
    config->head_input_scale = (float)(1 / logits);
    return nb_llama.describe_layers(config, layer, root, err);
}

const nb_family nb_granite = {
    .name = "granite",
    .class_name = "GraniteForCausalLM",
    .defaults = NB_JSON({"max_position_embeddings" : 2048, "eos_token_id" : 2}),
    .describe_layers = describe_layers,
};

static bool describe_moe(nb_model_config *config, nb_layer_design layer, json_t *root,
                         nb_error *err)
{
    static const nb_expert_naming naming = {
        .block = "block_sparse_moe.",
        .router = "block_sparse_moe.router.weight",
        .separate = {"gate_proj", "up_proj", "down_proj"},
        .renamings = {{"experts.gate_up_proj", "input_linear.weight"},
                      {"experts.down_proj", "output_linear.weight"},
                      {"router.weight", "router.layer.weight"}},
    };
    const nb_expert_keys keys = {.count = "num_local_experts",
                                 .chosen_count = "num_experts_per_tok",
                                 .width = "intermediate_size"};
    return nb_read_experts(&layer, &naming, keys, root, err) &&
           describe_layers(config, layer, root, err);
}

const nb_family nb_granitemoe = {
    .name = "granitemoe",
    .class_name = "GraniteMoeForCausalLM",
    .defaults = NB_JSON({
        "vocab_size" : 32000,
        "hidden_size" : 4096,
        "intermediate_size" : 11008,
        "num_hidden_layers" : 32,
        "num_attention_heads" : 32,
        "max_position_embeddings" : 2048,
        "eos_token_id" : 2,
        "num_local_experts" : 8,
        "num_experts_per_tok" : 2
    }),
    .describe_layers = describe_moe,
};
