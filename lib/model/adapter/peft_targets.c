#include "model/adapter/peft_targets.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>
#include <strings.h>

#include "base/buffer.h"

/* A list of names, or a pattern for a whole path. */
typedef struct {
    const json_t *names;
    pcre2_code *pattern;
} module_choice;

static bool read_choice(module_choice *choice, const json_t *value, const char *key, nb_error *err)
{
    const char *text = json_string_value(value);
    if (text) {
        int problem;
        PCRE2_SIZE place;
        text = strcasecmp(text, "all-linear") == 0 ? ".*" : text;
        choice->pattern = pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED,
                                        PCRE2_ANCHORED | PCRE2_ENDANCHORED, &problem, &place, NULL);
        return choice->pattern || nb_fail(err, "%s is not a valid pattern; correct it", key);
    }
    choice->names = value;
    bool is_list = !value || json_is_array(value);
    for (size_t i = 0; is_list && i < json_array_size(value); i++)
        is_list = json_is_string(json_array_get(value, i));
    return is_list || nb_fail(err, "%s must be a pattern or a list of module names", key);
}

typedef enum { UNNAMED, NAMED_BY_END, NAMED_IN_FULL } naming;

static naming find(const module_choice *choice, const char *path)
{
    if (choice->pattern) {
        pcre2_match_data *match = pcre2_match_data_create(1, NULL);
        NB_ASSERT(match);
        int result =
            pcre2_match(choice->pattern, (PCRE2_SPTR)path, strlen(path), 0, 0, match, NULL);
        pcre2_match_data_free(match);
        return result >= 0 ? NAMED_IN_FULL : UNNAMED;
    }
    naming found = UNNAMED;
    for (size_t i = 0; i < json_array_size(choice->names); i++) {
        const char *name = json_string_value(json_array_get(choice->names, i));
        if (strcmp(path, name) == 0)
            return NAMED_IN_FULL;
        for (const char *dot = strchr(path, '.'); dot; dot = strchr(dot + 1, '.'))
            found = strcmp(dot + 1, name) == 0 ? NAMED_BY_END : found;
    }
    return found;
}

static bool transforms(const json_t *layers, int32_t layer, nb_module_id id)
{
    if (!json_is_integer(layers) && json_array_size(layers) == 0)
        return true;
    bool found = json_is_integer(layers) && json_integer_value(layers) == layer;
    for (size_t i = 0; i < json_array_size(layers); i++)
        found |= json_integer_value(json_array_get(layers, i)) == layer;
    return found && id != NB_PER_LAYER_MODEL_PROJECTION; /* to PEFT, that is in no layer */
}

/* PEFT renames the tensors that it loads, but not the targets. So the prefix of the adapter's
 * tensors may be meant, or that of the checkpoint's class. */
static naming find_module(const module_choice *choice, const nb_model_config *config,
                          const char *prefix, int32_t layer, nb_module_id id)
{
    nb_tensor_name path = nb_module_path(layer, nb_kind_of(config, layer), id);
    naming in_file = find(choice, nb_prefixed_name(prefix, path.text).text);
    naming in_class =
        find(choice, nb_prefixed_name(nb_module_prefix(&config->layout), path.text).text);
    return NB_MAX(in_file, in_class);
}

/* Neither exclude_modules nor layers_to_transform applies to these. */
static bool add_parameters(nb_module_set *targets, const json_t *names,
                           const nb_model_config *config, const char *prefix, nb_error *err)
{
    if (names && !json_is_array(names))
        return nb_fail(err, "target_parameters must be a list of names");
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        if (!name)
            return nb_fail(err, "target_parameters must be a list of names");
        json_t *alone = json_pack("[O]", json_array_get(names, i));
        bool is_found = false;
        for (int32_t layer = 0; layer < config->layer_count; layer++)
            for (nb_module_id id = NB_EXPERTS_GATE_UP; id <= NB_EXPERTS_DOWN; id++)
                if (nb_find_module(nb_kind_of(config, layer), id) &&
                    find_module(&(module_choice){.names = alone}, config, prefix, layer, id))
                    is_found = targets->has[layer][id] = true;
        json_decref(alone);
        if (!is_found)
            return nb_fail(err,
                           "target_parameters has %.64s, but is supported only for a model's "
                           "experts.gate_up_proj and experts.down_proj; use an adapter without it",
                           name);
    }
    return true;
}

bool nb_peft_targets(nb_module_set *targets, const json_t *options, const nb_model_config *config,
                     const char *prefix, nb_error *err)
{
    json_t *usual = json_pack("[ss]", "q_proj", "v_proj");
    const json_t *named = nb_json_get(options, "target_modules");
    const json_t *layers = nb_json_get(options, "layers_to_transform");
    module_choice wanted = {0}, excluded = {0};
    bool ok =
        read_choice(&wanted, named ? named : usual, "target_modules", err) &&
        read_choice(&excluded, nb_json_get(options, "exclude_modules"), "exclude_modules", err);
    *targets = (nb_module_set){0};
    for (int32_t layer = 0; ok && layer < config->layer_count; layer++) {
        const nb_layer_kind *kind = nb_kind_of(config, layer);
        for (int i = 0; i < kind->module_count; i++) {
            nb_module_id id = kind->modules[i].id;
            if (nb_is_stack(id) || find_module(&excluded, config, prefix, layer, id))
                continue;
            naming found = find_module(&wanted, config, prefix, layer, id);
            targets->has[layer][id] =
                found == NAMED_IN_FULL || (found == NAMED_BY_END && transforms(layers, layer, id));
        }
    }
    const char *text = json_string_value(named);
    targets->has[0][NB_LM_HEAD] = ok && !(text && strcasecmp(text, "all-linear") == 0) &&
                                  find_module(&wanted, config, prefix, 0, NB_LM_HEAD) &&
                                  !find_module(&excluded, config, prefix, 0, NB_LM_HEAD);
    pcre2_code_free(wanted.pattern);
    pcre2_code_free(excluded.pattern);
    json_decref(usual);
    return ok &&
           add_parameters(targets, nb_json_get(options, "target_parameters"), config, prefix, err);
}

static bool read_tokens(nb_trained_tokens *tokens, const json_t *list,
                        const nb_model_config *config, nb_error *err)
{
    bool ok = json_is_array(list) && json_array_size(list) <= NB_MAX_TRAINED_TOKENS;
    tokens->count = 0;
    for (size_t i = 0; ok && i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        json_int_t id = json_integer_value(item);
        ok = json_is_integer(item) && id >= 0 && id < config->vocab_size + NB_MAX_TRAINED_TOKENS &&
             nb_find_trained_token(tokens, (int32_t)id) < 0 &&
             nb_add_trained_token(tokens, (int32_t)id);
    }
    return ok || nb_fail(err,
                         "trainable_token_indices must list up to %d distinct ids of this "
                         "model's tokens; check that the adapter was trained on it",
                         NB_MAX_TRAINED_TOKENS);
}

bool nb_peft_tokens(nb_lora *lora, const json_t *options, const nb_model_config *config,
                    nb_error *err)
{
    json_t *indices = nb_json_get(options, "trainable_token_indices"), *list;
    if (indices && !json_is_object(indices))
        return read_tokens(&lora->embedding_tokens, indices, config, err);
    const char *path;
    json_object_foreach (indices, path, list) {
        const char *name = strrchr(path, '.') ? strrchr(path, '.') + 1 : path;
        bool is_head = strcmp(name, nb_module_name(NB_LM_HEAD)) == 0;
        if (!is_head && strcmp(name, nb_module_name(NB_EMBED_TOKENS)) != 0)
            return nb_fail(err,
                           "trainable_token_indices has %.64s, but is supported only for "
                           "embed_tokens and lm_head; use an adapter without it",
                           path);
        if (!read_tokens(is_head ? &lora->head_tokens : &lora->embedding_tokens, list, config, err))
            return false;
    }
    if (config->tied_embeddings &&
        nb_trained_tokens_equal(&lora->head_tokens, &lora->embedding_tokens))
        lora->head_tokens.count = 0;
    return true;
}

/* -- Writing -- */

/* What a path has after "model.", which is alike in every class; or a name as it is. */
static const char *skip_prefix(const char *entry)
{
    return strncmp(entry, "model.", strlen("model.")) == 0 ? entry + strlen("model.") : entry;
}

/* A plain name would match a tower's q_proj too, so a multimodal model gets a pattern. It also
 * matches in the text-only class, whose paths lack language_model. */
static json_t *format_pattern(const json_t *list, bool with_head)
{
    nb_buffer text = {0};
    nb_buffer_append_text(&text, "model\\.(language_model\\.)?(layers\\.\\d+\\.(\\w+\\.)?)?(");
    for (size_t i = 0; i < json_array_size(list); i++) {
        nb_buffer_append_text(&text, i > 0 ? "|" : "");
        for (const char *c = skip_prefix(json_string_value(json_array_get(list, i))); *c; c++)
            nb_buffer_append_text(&text, *c == '.' ? "\\." : (char[]){*c, '\0'});
    }
    nb_buffer_append_text(&text, with_head ? ")|lm_head" : ")");
    json_t *pattern = json_string(text.data);
    nb_buffer_free(&text);
    return pattern;
}

/* In some families PEFT takes a plain gate_proj, up_proj or down_proj to mean the routed experts'
 * as well. With the name of their parent they cannot be mistaken. */
static json_t *format_module(const char *entry, const nb_experts_kind *experts)
{
    bool is_of_mlp = false;
    for (nb_module_id id = NB_GATE_PROJ; id <= NB_DOWN_PROJ; id++)
        is_of_mlp |= strcmp(entry, nb_module_name(id)) == 0;
    if (!experts || !is_of_mlp)
        return json_string(entry);
    return json_sprintf("%s%s", experts->naming->mlp, entry);
}

void nb_peft_format_targets(json_t *options, const nb_lora *lora, const nb_model_config *config)
{
    json_t *list = nb_lora_list_targets(lora, config);
    json_t *modules = json_array(), *parameters = json_array();
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *entry = json_string_value(json_array_get(list, i));
        if (strstr(entry, "experts."))
            json_array_append_new(parameters, json_string(skip_prefix(entry)));
        else
            json_array_append_new(modules, format_module(entry, nb_find_experts(config)));
    }
    if (config->layout.is_multimodal && json_array_size(modules) > 0)
        json_object_set_new(options, "target_modules",
                            format_pattern(modules, nb_lora_adapts_head(lora)));
    else
        json_object_set(options, "target_modules", modules);
    if (json_array_size(parameters) > 0)
        json_object_set(options, "target_parameters", parameters);
    json_decref(parameters);
    json_decref(modules);
    json_decref(list);
}

static json_t *format_tokens(const nb_trained_tokens *tokens)
{
    json_t *list = tokens->count > 0 ? json_array() : NULL;
    for (int32_t i = 0; i < tokens->count; i++)
        json_array_append_new(list, json_integer(tokens->ids[i]));
    return list;
}

/* A plain list is for the embedding, and for a head that is tied to it. */
void nb_peft_format_tokens(json_t *options, const nb_lora *lora)
{
    json_t *indices = format_tokens(&lora->embedding_tokens);
    if (lora->head_tokens.count > 0)
        indices = json_pack("{so* so}", nb_module_name(NB_EMBED_TOKENS), indices,
                            nb_module_name(NB_LM_HEAD), format_tokens(&lora->head_tokens));
    if (indices)
        json_object_set_new(options, "trainable_token_indices", indices);
}
