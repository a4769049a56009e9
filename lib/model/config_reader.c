#include "model/config_reader.h"

#include <math.h>
#include <string.h>
#include <strings.h>

#include "base/buffer.h"
#include "model/config/quantization.h"
#include "model/config/rope.h"
#include "model/families/family.h"

#define CAUSAL_CLASS_SUFFIX "ForCausalLM"

/* Far above any published model, and low enough that no product of sizes overflows. */
enum {
    MAX_VOCAB_SIZE = 1 << 22,
    MAX_HIDDEN_SIZE = 1 << 16,
    MAX_INTERMEDIATE_SIZE = 1 << 18,
    MAX_HEAD_COUNT = 1 << 10,
    MAX_HEAD_SIZE = 256,
};

static const nb_family *find_family(const json_t *root, nb_error *err)
{
    const char *name = "";
    if (!nb_field_require(root, "model_type", err) ||
        !nb_field_text(&name, root, "model_type", err))
        return NULL;
    for (size_t i = 0; i < NB_COUNT(nb_families); i++)
        if (strcmp(name, nb_families[i]->name) == 0)
            return nb_families[i];

    nb_buffer known = {0};
    for (size_t i = 0; i < NB_COUNT(nb_families); i++) {
        if (i > 0)
            nb_buffer_append_text(&known, i + 1 < NB_COUNT(nb_families) ? ", " : " or ");
        nb_buffer_append_text(&known, nb_families[i]->name);
    }
    nb_fail(err, "model_type %.64s is not supported; use a %s model", name, known.data);
    nb_buffer_free(&known);
    return NULL;
}

/* AutoModelForCausalLM also loads the bare model of a family, such as LlamaModel. */
static bool is_language_model(const char *name, const nb_family *family)
{
    size_t length = strlen(name), stem = length - NB_MIN(length, strlen(CAUSAL_CLASS_SUFFIX));
    return strcmp(name + stem, CAUSAL_CLASS_SUFFIX) == 0 ||
           (strncasecmp(name, family->name, strlen(family->name)) == 0 &&
            strcmp(name + strlen(family->name), "Model") == 0);
}

static bool check_architectures(const json_t *root, const nb_family *family, nb_error *err)
{
    const json_t *list = nb_json_get(root, "architectures");
    if (list && !json_is_array(list))
        return nb_fail(err, "architectures must be a list of names");
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *name = json_string_value(json_array_get(list, i));
        if (!name)
            return nb_fail(err, "architectures must be a list of names");
        if (!is_language_model(name, family))
            return nb_fail(err, "architectures names %.64s; use a model whose class ends in %s",
                           name, CAUSAL_CLASS_SUFFIX);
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

/* Options that would change the arithmetic. */
static bool check_options(const json_t *root, nb_error *err)
{
    const char *activation = "silu";
    double dropout = 0;
    bool causal = true;
    if (!nb_field_text(&activation, root, "hidden_act", err) ||
        !nb_field_number(&dropout, root, "attention_dropout", 0, 1, err) ||
        !nb_field_flag(&causal, root, "is_causal", err))
        return false;
    if (strcmp(activation, "silu") != 0)
        return nb_fail(err, "hidden_act %.64s is not supported; use a model with silu", activation);
    if (dropout > 0)
        return nb_fail(err, "attention_dropout %g is not supported; set it to 0", dropout);
    return causal || nb_fail(err, "is_causal false is not supported; use a causal language model");
}

static bool parse_size(int32_t *size, const json_t *root, const char *key, int32_t max,
                       nb_error *err)
{
    return nb_field_require(root, key, err) && nb_field_integer(size, root, key, 1, max, err);
}

static bool parse_sizes(nb_model_config *c, const json_t *root, const nb_family *family,
                        nb_error *err)
{
    double norm_eps = 1e-6;
    c->max_positions = family->max_positions;
    bool ok =
        parse_size(&c->vocab_size, root, "vocab_size", MAX_VOCAB_SIZE, err) &&
        parse_size(&c->hidden_size, root, "hidden_size", MAX_HIDDEN_SIZE, err) &&
        parse_size(&c->intermediate_size, root, "intermediate_size", MAX_INTERMEDIATE_SIZE, err) &&
        parse_size(&c->layer_count, root, "num_hidden_layers", NB_MAX_LAYERS, err) &&
        parse_size(&c->head_count, root, "num_attention_heads", MAX_HEAD_COUNT, err) &&
        nb_field_integer(&c->max_positions, root, "max_position_embeddings", 1, NB_MAX_POSITIONS,
                         err) &&
        nb_field_number(&norm_eps, root, "rms_norm_eps", 0, 1, err);
    c->norm_eps = (float)norm_eps;
    return ok;
}

static bool parse_heads(nb_model_config *c, const json_t *root, const nb_family *family,
                        nb_error *err)
{
    /* An absent count takes the family's default, but a null one means the head count. */
    bool use_default = family->kv_head_count && !json_object_get(root, "num_key_value_heads");
    c->kv_head_count = use_default ? family->kv_head_count : c->head_count;
    c->head_size = family->head_size ? family->head_size : c->hidden_size / c->head_count;
    if (!nb_field_integer(&c->kv_head_count, root, "num_key_value_heads", 1, MAX_HEAD_COUNT, err) ||
        !nb_field_integer(&c->head_size, root, "head_dim", 2, MAX_HEAD_SIZE, err))
        return false;
    if (c->head_count % c->kv_head_count != 0)
        return nb_fail(err,
                       "num_attention_heads (%d) must be a multiple of num_key_value_heads (%d)",
                       c->head_count, c->kv_head_count);
    if (c->head_size < 2 || c->head_size > MAX_HEAD_SIZE || c->head_size % 2 != 0)
        return nb_fail(err, "head_dim comes to %d, but must be an even number from 2 to %d",
                       c->head_size, MAX_HEAD_SIZE);
    c->softmax_scale = 1 / sqrtf((float)c->head_size);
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

static bool parse_end_tokens(nb_model_config *c, const json_t *root, const nb_family *family,
                             nb_error *err)
{
    if (family->end_token && !json_object_get(root, "eos_token_id"))
        return add_end_token(c, family->end_token, err);
    return nb_add_end_tokens(c, root, err);
}

static bool parse(nb_model_config *c, const json_t *root, nb_error *err)
{
    const nb_family *family = find_family(root, err);
    if (!family)
        return false;
    *c = (nb_model_config){.family = family->name,
                           .class_name = family->class_name,
                           .tied_embeddings = family->tied_embeddings,
                           .embedding_scale = 1,
                           .head_input_scale = 1,
                           .rope_count = 1};
    return check_architectures(root, family, err) && check_no_custom_code(root, err) &&
           check_options(root, err) && parse_sizes(c, root, family, err) &&
           parse_heads(c, root, family, err) &&
           nb_rope_parse(&c->ropes[0], root, family->rope_theta, c->max_positions, err) &&
           (c->ropes[0].size = c->head_size) && family->describe_layers(c, root, err) &&
           parse_end_tokens(c, root, family, err) &&
           nb_field_flag(&c->tied_embeddings, root, "tie_word_embeddings", err) &&
           nb_stored_formats_parse(c, root, err);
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
