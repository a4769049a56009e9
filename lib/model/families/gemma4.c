/* Gemma 4. Beyond what it shares with Gemma 3, it norms v, leaves attention's scores unscaled, and
 * multiplies the stream by a number after each layer. Full layers have wider heads, of which a
 * quarter turns, and may use k as v.
 *
 * In the small models each layer has an input of its own, and the last layers borrow the keys and
 * values of the last earlier layer of their type. The unified models have no such inputs.
 *
 * With enable_moe_block, every layer has routed experts beside its MLP. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "model/families/family.h"
#include "model/families/gemma.h"

enum { PERIOD = 6, MAX_LAYER_INPUT_SIZE = 1 << 12 };

static bool check_options(const json_t *root, nb_error *err)
{
    const char *bidirectional = "vision"; /* which leaves text causal */
    if (nb_field_is_set(root, "rope_scaling"))
        return nb_fail(err, "rope_scaling is not supported here; give it as rope_parameters");
    if (!nb_field_text(&bidirectional, root, "use_bidirectional_attention", err))
        return false;
    return strcmp(bidirectional, "vision") == 0 ||
           nb_fail(
               err,
               "use_bidirectional_attention %.64s is not supported; use a causal language model",
               bidirectional);
}

/* -- The heads of each type of layer -- */

static bool read_global_heads(nb_attention_kind *full, const json_t *root, nb_error *err)
{
    if (!nb_field_size(&full->head_size, root, "global_head_dim", NB_MAX_HEAD_SIZE, err) ||
        (full->values_are_keys &&
         !nb_field_integer(&full->kv_head_count, root, "num_global_key_value_heads", 1,
                           NB_MAX_HEAD_COUNT, err)))
        return false;
    return nb_read_heads(full, NULL, err) || nb_fail_at(err, "in the global layers");
}

/* Sets changes[layer_count] to the members, whose keys are layers' numbers such as "05". */
static bool list_changes(const json_t **changes, int32_t layer_count, json_t *by_layer,
                         nb_error *err)
{
    if (by_layer && !json_is_object(by_layer))
        return nb_fail(err, "this must be an object or null");
    const char *number, *key;
    json_t *change, *value;
    json_object_foreach (by_layer, number, change) {
        char *end;
        long layer = strtol(number, &end, 10);
        if (end == number || *end || layer < 0 || layer >= layer_count || !json_is_object(change))
            return nb_fail(err, "%.64s must be a layer's number, and hold an object", number);
        json_object_foreach (change, key, value)
            if (strcmp(key, "head_dim") != 0 && strcmp(key, "num_key_value_heads") != 0)
                return nb_fail(err,
                               "%.64s is not supported; use a model whose layers differ only in "
                               "head_dim and num_key_value_heads",
                               key);
        changes[layer] = change;
    }
    return true;
}

/* Newer versions of transformers save the global heads as changes to single layers. */
static bool read_heads_by_layer(nb_gemma_layers *layers, int32_t layer_count, json_t *by_layer,
                                nb_error *err)
{
    const json_t *changes[NB_MAX_LAYERS] = {0};
    if (!list_changes(changes, layer_count, by_layer, err))
        return false;
    for (int type = 0; type < NB_GEMMA_TYPE_COUNT; type++) {
        nb_attention_kind *shared = &layers->designs[type].attention, usual = *shared;
        bool is_first = true;
        for (int32_t i = 0; i < layer_count; i++) {
            if (layers->type_of[i] != type)
                continue;
            nb_attention_kind own = usual;
            if (!nb_read_heads(&own, changes[i], err))
                return nb_fail_at(err, "layer %d", i);
            if (!is_first &&
                (own.head_size != shared->head_size || own.kv_head_count != shared->kv_head_count))
                return nb_fail(err,
                               "layer %d has other heads than the %s layers before it; use a "
                               "model where they are alike",
                               i, nb_gemma_type_name(type));
            *shared = own;
            is_first = false;
        }
    }
    return true;
}

static bool read_heads(nb_gemma_layers *layers, int32_t layer_count, const json_t *root,
                       nb_error *err)
{
    nb_attention_kind *full = &layers->designs[NB_GEMMA_FULL].attention;
    if (!nb_field_flag(&full->values_are_keys, root, "attention_k_eq_v", err))
        return false;
    if (!json_object_get(root, "per_layer_config"))
        return read_global_heads(full, root, err);
    return read_heads_by_layer(layers, layer_count, nb_json_get(root, "per_layer_config"), err) ||
           nb_fail_at(err, "per_layer_config");
}

/* -- The layers -- */

static bool set_layers(nb_model_config *config, const nb_gemma_layers *layers, const json_t *root,
                       nb_error *err)
{
    int32_t borrower_count = 0;
    bool widens_borrowers = false;
    if (!nb_field_integer(&borrower_count, root, "num_kv_shared_layers", 0, config->layer_count - 1,
                          err) ||
        !nb_field_flag(&widens_borrowers, root, "use_double_wide_mlp", err))
        return false;
    int32_t first_borrower = config->layer_count - borrower_count;
    int32_t lenders[NB_GEMMA_TYPE_COUNT] = {-1, -1};
    bool is_borrowed[NB_GEMMA_TYPE_COUNT] = {false, false};
    for (int32_t i = 0; i < first_borrower; i++)
        lenders[layers->type_of[i]] = i;
    for (int32_t i = first_borrower; i < config->layer_count; i++)
        is_borrowed[layers->type_of[i]] = true;

    for (int32_t i = 0; i < config->layer_count; i++) {
        int type = layers->type_of[i];
        nb_layer_design layer = layers->designs[type];
        if (i >= first_borrower && lenders[type] < 0)
            return nb_fail(err,
                           "num_kv_shared_layers leaves no %s layer with keys of its own; lower it",
                           nb_gemma_type_name(type));
        if (i >= first_borrower) {
            layer.attention.sharing = NB_KV_BORROWED;
            layer.attention.lender = lenders[type];
            layer.mlp_width *= widens_borrowers ? 2 : 1;
        } else if (i == lenders[type] && is_borrowed[type]) {
            layer.attention.sharing = NB_KV_LENT;
        }
        nb_set_layer(config, i, &layer);
    }
    return true;
}

static bool describe_layers(nb_model_config *config, nb_layer_design layer, json_t *root,
                            nb_error *err)
{
    nb_gemma_layers layers;
    config->softmax_scale = 1;
    layer.attention.norms_values = true;
    layer.has_output_scale = true;
    if (!check_options(root, err) || !nb_read_gemma(&layers, config, layer, PERIOD, root, err))
        return false;
    layers.type_of[config->layer_count - 1] = NB_GEMMA_FULL; /* whatever layer_types says */
    return read_heads(&layers, config->layer_count, root, err) &&
           nb_read_gemma_ropes(config, &layers, nb_json_get(root, "rope_parameters"), root, err) &&
           set_layers(config, &layers, root, err);
}

static bool describe_unified(nb_model_config *config, nb_layer_design layer, json_t *root,
                             nb_error *err)
{
    if (nb_field_is_set(root, "enable_moe_block")) /* which transformers would not read */
        return nb_fail(err, "enable_moe_block is not supported in a unified model; use a gemma4");
    return describe_layers(config, layer, root, err);
}

static bool read_experts(nb_layer_design *layer, int32_t hidden_size, const json_t *root,
                         nb_error *err)
{
    static const nb_expert_naming naming = {
        .block = "",
        .mlp = "mlp.",
        .router = "router.proj.weight",
        .separate = {"gate_proj", "up_proj", "down_proj"},
    };
    const nb_expert_keys keys = {
        .count = "num_experts", .chosen_count = "top_k_experts", .width = "moe_intermediate_size"};
    if (!nb_read_experts(layer, &naming, keys, root, err))
        return false;
    layer->experts.beside = NB_NORMED_MLP;
    layer->experts.logit_scale = (float)(1 / sqrt(hidden_size));
    return true;
}

static bool describe_gemma4(nb_model_config *config, nb_layer_design layer, json_t *root,
                            nb_error *err)
{
    int32_t table_rows = 0;
    if (!nb_field_integer(&config->layer_input_size, root, "hidden_size_per_layer_input", 0,
                          MAX_LAYER_INPUT_SIZE, err) ||
        !nb_field_integer(&table_rows, root, "vocab_size_per_layer_input", 0, INT32_MAX, err))
        return false;
    if (config->layer_input_size > 0 && table_rows != config->vocab_size)
        return nb_fail(err,
                       "vocab_size_per_layer_input (%d) differs from vocab_size (%d); resize both "
                       "embeddings alike",
                       table_rows, config->vocab_size);
    if (nb_field_is_set(root, "enable_moe_block") &&
        !read_experts(&layer, config->hidden_size, root, err))
        return false;
    return describe_layers(config, layer, root, err);
}

const nb_family nb_gemma4_text = {
    .name = "gemma4_text",
    .class_name = "Gemma4ForCausalLM",
    .defaults = NB_JSON({
        "vocab_size" : 262144,
        "hidden_size" : 2304,
        "intermediate_size" : 9216,
        "num_hidden_layers" : 30,
        "num_attention_heads" : 8,
        "num_key_value_heads" : 4,
        "head_dim" : 256,
        "global_head_dim" : 512,
        "max_position_embeddings" : 131072,
        "sliding_window" : 512,
        "hidden_size_per_layer_input" : 256,
        "vocab_size_per_layer_input" : 262144,
        "eos_token_id" : 1,
        "pad_token_id" : 0,
        "tie_word_embeddings" : true,
        "rope_parameters" : {
            "sliding_attention" : {"rope_theta" : 1e4},
            "full_attention" :
                {"rope_type" : "proportional", "rope_theta" : 1e6, "partial_rotary_factor" : 0.25}
        }
    }),
    .activation = NB_GELU_TANH,
    .has_layer_configs = true,
    .describe_layers = describe_gemma4,
};

const nb_family nb_gemma4_unified_text = {
    .name = "gemma4_unified_text",
    .class_name = "Gemma4UnifiedForCausalLM",
    .defaults = NB_JSON({
        "vocab_size" : 262144,
        "hidden_size" : 2304,
        "intermediate_size" : 9216,
        "num_hidden_layers" : 30,
        "num_attention_heads" : 8,
        "num_key_value_heads" : 4,
        "head_dim" : 256,
        "global_head_dim" : 512,
        "max_position_embeddings" : 262144,
        "sliding_window" : 1024,
        "eos_token_id" : 1,
        "pad_token_id" : 0,
        "tie_word_embeddings" : true,
        "rope_parameters" : {
            "sliding_attention" : {"rope_theta" : 1e4},
            "full_attention" :
                {"rope_type" : "proportional", "rope_theta" : 1e6, "partial_rotary_factor" : 0.25}
        }
    }),
    .activation = NB_GELU_TANH,
    .has_layer_configs = true,
    .describe_layers = describe_unified,
};

const nb_wrapper nb_gemma4 = {
    .name = "gemma4",
    .class_name = "Gemma4ForConditionalGeneration",
    .families = {&nb_gemma4_text},
    .other_parts =
        (const char *const[]){"vision_tower", "audio_tower", "embed_vision", "embed_audio", NULL},
    .ties_embeddings = true,
};

const nb_wrapper nb_gemma4_unified = {
    .name = "gemma4_unified",
    .class_name = "Gemma4UnifiedForConditionalGeneration",
    .families = {&nb_gemma4_unified_text},
    .other_parts = (const char *const[]){"vision_embedder", "embed_vision", "embed_audio", NULL},
    .ties_embeddings = true,
};
