/* Granite: Llama with four constant factors.
 *
 *     x      = embedding_multiplier Embedding(tokens)
 *     x      = x + residual_multiplier f(x)              for each half of each layer
 *     scores = attention_multiplier q k^T
 *     logits = Head(rms_norm(x)) / logits_scaling
 *
 * With m the residual multiplier, nibble keeps x / m as the residual stream, to which a half adds
 * its plain f(x). Only norms read the stream, and rms_norm(x / m) with eps / m^2 is rms_norm(x). So
 * no layer needs another pass over memory. */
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
