#include "model/config_reader.h"

#include <math.h>
#include <string.h>
#include <strings.h>

#include "base/buffer.h"
#include "model/config/quantization.h"
#include "model/families/family.h"

#define CAUSAL_CLASS_SUFFIX "ForCausalLM"

/* Far above any published model, and low enough that no product of sizes overflows. */
enum { MAX_VOCAB_SIZE = 1 << 22, MAX_HIDDEN_SIZE = 1 << 16 };

/* -- Which model it is -- */

static const nb_wrapper *find_wrapper(const char *name)
{
    for (size_t i = 0; i < NB_COUNT(nb_wrappers); i++)
        if (strcmp(name, nb_wrappers[i]->name) == 0)
            return nb_wrappers[i];
    return NULL;
}

static const nb_family *find_family(const char *name, nb_error *err)
{
    for (size_t i = 0; i < NB_COUNT(nb_families); i++)
        if (strcmp(name, nb_families[i]->name) == 0)
            return nb_families[i];

    nb_buffer known = {0};
    for (size_t i = 0; i < NB_COUNT(nb_families); i++) {
        if (!strstr(nb_families[i]->name, "_text")) { /* those go by their wrapper's name */
            nb_buffer_append_text(&known, nb_families[i]->name);
            nb_buffer_append_text(&known, ", ");
        }
    }
    for (size_t i = 0; i < NB_COUNT(nb_wrappers); i++) {
        if (i > 0)
            nb_buffer_append_text(&known, i + 1 < NB_COUNT(nb_wrappers) ? ", " : " or ");
        nb_buffer_append_text(&known, nb_wrappers[i]->name);
    }
    nb_fail(err, "model_type %.64s is not supported; use a %s model", name, known.data);
    nb_buffer_free(&known);
    return NULL;
}

static const nb_family *find_wrapped_family(const nb_wrapper *wrapper, const json_t *text,
                                            nb_error *err)
{
    const char *name = wrapper->families[0]->name;
    if (!nb_field_text(&name, text, "model_type", err))
        return NULL;
    for (size_t i = 0; i < NB_COUNT(wrapper->families) && wrapper->families[i]; i++)
        if (strcmp(name, wrapper->families[i]->name) == 0)
            return wrapper->families[i];
    nb_fail(err, "model_type %.64s is not supported within %s; use a model with %s", name,
            wrapper->name, wrapper->families[0]->name);
    return NULL;
}

/* transformers also loads a class without its head, such as LlamaModel or Gemma3TextModel. */
static bool is_language_model(const char *name, const char *class_name)
{
    size_t length = strlen(name), stem = (size_t)(strstr(class_name, "For") - class_name);
    if (strcmp(name + length - NB_MIN(length, strlen(CAUSAL_CLASS_SUFFIX)), CAUSAL_CLASS_SUFFIX) ==
        0)
        return true;
    return strncasecmp(name, class_name, stem) == 0 &&
           (strcmp(name + stem, "ForConditionalGeneration") == 0 ||
            strcmp(name + stem, "Model") == 0 || strcmp(name + stem, "TextModel") == 0);
}

static bool check_architectures(const json_t *root, const char *class_name, nb_error *err)
{
    const json_t *list = nb_json_get(root, "architectures");
    if (list && !json_is_array(list))
        return nb_fail(err, "architectures must be a list of names");
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *name = json_string_value(json_array_get(list, i));
        if (!name)
            return nb_fail(err, "architectures must be a list of names");
        if (!is_language_model(name, class_name))
            return nb_fail(err, "architectures names %.64s; use a language model, such as a %s",
                           name, class_name);
    }
    return true;
}

static bool check_no_custom_code(const json_t *root, nb_error *err)
{
    const char *class_name;
    json_t *code;
    json_object_foreach (nb_json_get(root, "auto_map"), class_name, code)
        if (strstr(class_name, "AutoModel") || strcmp(class_name, "AutoConfig") == 0)
            return nb_fail(err,
                           "auto_map gives %.64s its own Python code, which nibble cannot run; use "
                           "a model that needs no trust_remote_code",
                           class_name);
    return true;
}

/* -- The text model -- */

static void add_defaults(json_t *root, const nb_family *family)
{
    json_t *defaults = json_loads(family->defaults, 0, NULL);
    NB_ASSERT(defaults);
    /* Elsewhere, null means something of its own, such as no window. */
    if (!nb_json_get(root, "rope_parameters"))
        json_object_del(root, "rope_parameters");
    json_object_update_missing(root, defaults);
    json_decref(defaults);
}

/* Options that would change the arithmetic. */
static bool check_options(const json_t *root, const nb_family *family, nb_error *err)
{
    bool is_gelu = family->activation == NB_GELU_TANH, causal = true;
    const char *key = is_gelu ? "hidden_activation" : "hidden_act";
    const char *known = is_gelu ? "gelu_pytorch_tanh" : "silu", *activation = known;
    if (!nb_field_text(&activation, root, key, err) ||
        !nb_field_require_zero(root, "attention_dropout", err) ||
        !nb_field_flag(&causal, root, "is_causal", err))
        return false;
    if (strcmp(activation, known) != 0)
        return nb_fail(err, "%s %.64s is not supported; use a model with %s", key, activation,
                       known);
    if (!family->has_layer_configs && nb_field_is_set(root, "per_layer_config"))
        return nb_fail(err,
                       "per_layer_config is not supported in this family; use a model without it");
    return causal || nb_fail(err, "is_causal false is not supported; use a causal language model");
}

static bool parse_sizes(nb_model_config *c, nb_layer_design *layer, const nb_family *family,
                        const json_t *root, nb_error *err)
{
    nb_attention_kind *heads = &layer->attention;
    const char *width_key = family->mlp_width_key ? family->mlp_width_key : "intermediate_size";
    double norm_eps = 1e-6;
    if (!nb_field_size(&c->vocab_size, root, "vocab_size", MAX_VOCAB_SIZE, err) ||
        !nb_field_size(&c->hidden_size, root, "hidden_size", MAX_HIDDEN_SIZE, err) ||
        !nb_field_size(&layer->mlp_width, root, width_key, NB_MAX_MLP_WIDTH, err) ||
        !nb_field_size(&c->layer_count, root, "num_hidden_layers", NB_MAX_LAYERS, err) ||
        !nb_field_size(&heads->head_count, root, "num_attention_heads", NB_MAX_HEAD_COUNT, err) ||
        !nb_field_size(&c->max_positions, root, "max_position_embeddings", NB_MAX_POSITIONS, err) ||
        !nb_field_number(&norm_eps, root, "rms_norm_eps", 0, 1, err))
        return false;
    heads->kv_head_count = heads->head_count;
    heads->head_size = c->hidden_size / heads->head_count;
    if (!nb_read_heads(heads, root, err))
        return false;
    c->norm_eps = (float)norm_eps;
    c->softmax_scale = 1 / sqrtf((float)heads->head_size);
    return true;
}

static bool add_end_token(nb_model_config *c, json_int_t token, nb_error *err)
{
    /* A token outside the vocabulary is never produced, so it ends nothing. */
    if (token < 0 || token >= c->vocab_size)
        return true;
    for (int32_t i = 0; i < c->end_token_count; i++)
        if (c->end_tokens[i] == token)
            return true;
    if (c->end_token_count == NB_MAX_END_TOKENS)
        return nb_fail(err, "eos_token_id has more than %d tokens; shorten it", NB_MAX_END_TOKENS);
    c->end_tokens[c->end_token_count++] = (int32_t)token;
    return true;
}

bool nb_add_end_tokens(nb_model_config *config, const json_t *root, nb_error *err)
{
    const json_t *member = nb_json_get(root, "eos_token_id");
    size_t count = json_is_array(member) ? json_array_size(member) : member != NULL;
    for (size_t i = 0; i < count; i++) {
        const json_t *token = json_is_array(member) ? json_array_get(member, i) : member;
        if (!json_is_integer(token))
            return nb_fail(err, "eos_token_id must be a token id or a list of them");
        if (!add_end_token(config, json_integer_value(token), err))
            return false;
    }
    return true;
}

/* As torch's Embedding takes it: a negative one counts from the end. */
static int32_t find_padding_token(const nb_model_config *c, const json_t *root)
{
    const json_t *member = nb_json_get(root, "pad_token_id");
    json_int_t token = json_integer_value(member);
    if (!json_is_integer(member) || token >= c->vocab_size || token < -c->vocab_size)
        return -1;
    return (int32_t)(token < 0 ? token + c->vocab_size : token);
}

static bool parse_text_model(nb_model_config *c, const nb_family *family, json_t *root,
                             nb_error *err)
{
    nb_layer_design layer = {.mixer = NB_MIXER_ATTENTION, .feed = NB_FEED_GATED_MLP};
    c->activation = family->activation;
    c->embedding_scale = c->head_input_scale = 1;
    add_defaults(root, family);
    if (!check_options(root, family, err) || !parse_sizes(c, &layer, family, root, err))
        return false;
    c->padding_token = find_padding_token(c, root);
    return family->describe_layers(c, layer, root, err) && nb_add_end_tokens(c, root, err) &&
           nb_field_flag(&c->tied_embeddings, root, "tie_word_embeddings", err) &&
           nb_stored_formats_parse(c, root, err);
}

/* -- The whole -- */

/* What the whole model states goes for its text model too. */
static void pass_down(json_t *text, const json_t *root)
{
    static const char *const keys[] = {"eos_token_id", "tie_word_embeddings", "quantization_config",
                                       "compression_config", "dtype"};
    if (nb_json_get(root, "torch_dtype"))
        json_object_set(text, "dtype", nb_json_get(root, "torch_dtype"));
    for (size_t i = 0; i < NB_COUNT(keys); i++)
        if (nb_json_get(root, keys[i]))
            json_object_set(text, keys[i], nb_json_get(root, keys[i]));
}

static bool parse_multimodal(nb_model_config *c, const nb_wrapper *wrapper, json_t *root,
                             nb_error *err)
{
    *c = (nb_model_config){.family = wrapper->name,
                           .class_name = wrapper->class_name,
                           .layout = {.is_multimodal = true, .other_parts = wrapper->other_parts}};
    json_t *text = nb_json_get(root, "text_config");
    if (!check_architectures(root, c->class_name, err) || !check_no_custom_code(root, err) ||
        !nb_field_require(root, "text_config", err))
        return false;
    if (!json_is_object(text))
        return nb_fail(err, "text_config must be an object");
    pass_down(text, root);
    const nb_family *family = find_wrapped_family(wrapper, text, err);
    if (!family || !parse_text_model(c, family, text, err))
        return nb_fail_at(err, "text_config");
    c->stored.is_tie_disputed =
        wrapper->ties_embeddings != c->tied_embeddings && !nb_json_get(root, "tie_word_embeddings");
    return true;
}

static bool parse(nb_model_config *c, json_t *root, nb_error *err)
{
    const char *name = "";
    if (!nb_field_require(root, "model_type", err) ||
        !nb_field_text(&name, root, "model_type", err))
        return false;
    const nb_wrapper *wrapper = find_wrapper(name);
    if (wrapper)
        return parse_multimodal(c, wrapper, root, err);
    const nb_family *family = find_family(name, err);
    if (!family)
        return false;
    *c = (nb_model_config){.family = family->name,
                           .class_name = family->class_name,
                           .layout = {.other_parts = family->other_parts}};
    return check_architectures(root, c->class_name, err) &&
           (family->ignores_auto_map || check_no_custom_code(root, err)) &&
           parse_text_model(c, family, root, err);
}

bool nb_model_config_parse(nb_model_config *config, const char *json, size_t size_bytes,
                           const char *origin, nb_error *err)
{
    if (size_bytes > NB_MAX_CONFIG_BYTES)
        return nb_fail(err, "%s is too large for a model's config; check that it is the right file",
                       origin);
    json_t *root = nb_json_parse(json, size_bytes, 0, origin, err);
    bool ok = root && (parse(config, root, err) || nb_fail_at(err, "%s", origin));
    json_decref(root);
    return ok;
}
