#include "job/saved_tokenizer.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "model/export/chat_templates.h"
#include "model/formats/json_text.h"
#include "text/tokenizer/split_patterns.h"
#include "text/tokenizer/token_files.h"
#include "text/tokenizer/tokenizer.h"

#define GENERIC_CLASS "PreTrainedTokenizerFast"

static bool has_text(const json_t *object, const char *key, const char *expected)
{
    const char *text = nb_json_text(object, key);
    return text && strcmp(text, expected) == 0;
}

static bool splits_by(const json_t *tokenizer, const char *pattern)
{
    const json_t *steps = nb_json_get(nb_json_get(tokenizer, "pre_tokenizer"), "pretokenizers");
    return has_text(nb_json_get(tokenizer, "normalizer"), "type", "NFC") &&
           json_array_size(steps) == 2 &&
           has_text(nb_json_get(json_array_get(steps, 0), "pattern"), "Regex", pattern);
}

/* transformers 5 gives these models Qwen's pipeline, whatever their tokenizer's class. Gives its
 * pattern, or NULL for another model. */
static const char *forced_pattern(const json_t *config_json)
{
    static const struct {
        const char *model_type, *pattern;
    } forced[] = {{"qwen2", NB_QWEN2_PATTERN},
                  {"qwen3_5", NB_QWEN3_5_PATTERN},
                  {"qwen3_5_moe", NB_QWEN3_5_PATTERN},
                  {"qwen3_5_moe_text", NB_QWEN3_5_PATTERN}};
    for (size_t i = 0; i < NB_COUNT(forced); i++)
        if (has_text(config_json, "model_type", forced[i].model_type))
            return forced[i].pattern;
    return NULL;
}

/* A model's own class builds its own pipeline. The generic one follows tokenizer.json, as we do. */
static void make_generic(json_t *settings)
{
    json_object_del(settings, "auto_map");
    /* Gemma's class pads on the left, as a batch of prompts needs, without the file saying so. */
    if (!nb_json_get(settings, "padding_side") &&
        (has_text(settings, "tokenizer_class", "GemmaTokenizer") ||
         has_text(settings, "tokenizer_class", "GemmaTokenizerFast")))
        json_object_set_new(settings, "padding_side", json_string("left"));
    if (!has_text(settings, "tokenizer_class", GENERIC_CLASS)) {
        json_object_set_new(settings, "tokenizer_class", json_string(GENERIC_CLASS));
        /* In transformers 4 it would also give token_type_ids, which `generate` refuses. */
        json_object_set_new(settings, "model_input_names",
                            json_pack("[ss]", "input_ids", "attention_mask"));
    }
}

/* tokenizer.json must number its added tokens without a gap, so it gets those of the files beside
 * it too. */
static bool add_tokens(json_t *tokenizer, json_t *settings, const char *folder, nb_list added,
                       nb_error *err)
{
    nb_tokenizer *extended = nb_tokenizer_load_with(folder, added, err);
    if (!extended)
        return false;
    json_t *list = nb_tokenizer_list_added(extended), *decoder = json_object();
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *entry = json_copy(json_array_get(list, i));
        char *id = nb_format("%lld", json_integer_value(json_object_get(entry, "id")));
        json_object_del(entry, "id");
        json_object_set_new(decoder, id, entry);
        free(id);
    }
    json_object_set_new(tokenizer, "added_tokens", list);
    json_object_set_new(settings, "added_tokens_decoder", decoder);
    nb_tokenizer_free(extended);
    return true;
}

/* The two files that transformers goes by. */
typedef struct {
    json_t *settings;
    json_t *tokenizer; /* NULL if there was no need to read it */
    bool has_new_tokenizer;
} edition;

/* Leaves tokenizer.json with the pattern that training used, and has transformers keep to it. An
 * auto_map stops it from forcing a pipeline, and it does not follow that map. */
static bool edit(edition *e, const char *folder, nb_list added, const json_t *config_json,
                 nb_error *err)
{
    const char *forced = forced_pattern(config_json);
    make_generic(e->settings);
    nb_token_files files;
    bool ok = nb_token_files_read(&files, folder, err);
    if (ok && (forced || files.word_pattern || added.count > 0)) {
        e->tokenizer = nb_read_settings_file(folder, NB_TOKENIZER_FILE, err);
        ok = e->tokenizer != NULL;
        e->has_new_tokenizer =
            nb_token_files_restore_pattern(&files, e->tokenizer) || added.count > 0;
    }
    if (ok && forced && !splits_by(e->tokenizer, forced))
        json_object_set_new(e->settings, "auto_map",
                            json_pack("{s[ns]}", "AutoTokenizer", "transformers." GENERIC_CLASS));
    if (ok && added.count > 0) {
        ok = add_tokens(e->tokenizer, e->settings, folder, added, err);
        /* Beside a decoder, the older files are not read. */
        json_object_update(e->settings, files.from_map);
        const char *name;
        json_t *text;
        json_object_foreach (files.names, name, text)
            if (!nb_json_get(e->settings, name))
                json_object_set(e->settings, name, text);
    }
    nb_token_files_free(&files);
    return ok;
}

bool nb_rewrite_tokenizer(const char *folder, nb_list added, const json_t *config_json,
                          nb_error *err)
{
    edition e = {.settings = nb_read_settings_file(folder, NB_TOKENIZER_CONFIG_FILE, err)};
    json_t *before = json_copy(e.settings);
    bool ok = e.settings && edit(&e, folder, added, config_json, err) &&
              (!e.has_new_tokenizer ||
               nb_write_settings_file(folder, NB_TOKENIZER_FILE, e.tokenizer, err)) &&
              (json_equal(e.settings, before) ||
               nb_write_settings_file(folder, NB_TOKENIZER_CONFIG_FILE, e.settings, err));
    json_decref(before);
    json_decref(e.settings);
    json_decref(e.tokenizer);
    return ok;
}

static void spell(nb_buffer *text, const json_t *value, size_t flags)
{
    char *line = nb_json_shortest_text(value, flags);
    nb_buffer_append_text(text, line);
    nb_buffer_append_text(text, "\n");
    free(line);
}

bool nb_save_tokenizer(nb_tokenizer_texts *texts, const nb_model_source *source,
                       const char *template, const json_t *config_json, nb_error *err)
{
    const char *folder = nb_model_source_tokenizer_folder(source);
    json_t *templates = template ? json_pack("{ss*}", NB_DEFAULT_TEMPLATE, template)
                                 : nb_chat_templates_read(folder, err);
    edition e = {.settings = nb_read_settings_file(folder, NB_TOKENIZER_CONFIG_FILE, err)};
    bool ok = templates && e.settings &&
              edit(&e, folder, nb_model_source_added_tokens(source), config_json, err);
    if (ok) {
        if (json_object_size(templates) > 0)
            nb_chat_templates_set(e.settings, templates);
        spell(&texts->tokenizer, e.tokenizer, JSON_COMPACT);
        spell(&texts->config, e.settings, JSON_INDENT(2));
    }
    json_decref(templates);
    json_decref(e.settings);
    json_decref(e.tokenizer);
    return ok;
}
