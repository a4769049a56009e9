#include "cli/merged/text_files.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "cli/merged/template_defaults.h"
#include "model/export/chat_templates.h"
#include "model/export/companions.h"
#include "text/tokenizer/token_files.h"

#define GENERATION_FILE "generation_config.json"
#define END_TOKENS_KEY "eos_token_id"
#define GENERIC_CLASS "PreTrainedTokenizerFast"
#define QWEN2_PATTERN                                                                 \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}| ?[^\\s\\p{L}" \
    "\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define QWEN3_5_PATTERN                                                                       \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}" \
    "\\p{M}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

/* -- Rendering -- */

/* The caller releases them. */
static json_t *choose_templates(const nb_merged_text *m, const char *folder, nb_error *err)
{
    const nb_buffer *given = m->settings->rows.chat.template_source;
    if (given) {
        json_t *templates = json_pack("{ss%}", NB_DEFAULT_TEMPLATE, given->data, given->size);
        if (templates && given->size > 0)
            return templates;
        json_decref(templates);
        nb_fail(err,
                "the chat template is empty or not UTF-8; give a Jinja file as --chat-template");
        return NULL;
    }
    json_t *own = m->record->json ? json_object() : nb_chat_templates_read(m->adapter, err);
    if (!own || json_object_size(own) > 0)
        return own;
    json_decref(own);
    return nb_chat_templates_read(folder, err);
}

/* A processor prefers this file to all others, and a tokenizer never reads it. */
static bool has_processors_template(const char *folder)
{
    char *path = nb_format("%s/" NB_OLD_TEMPLATE_FILE, folder);
    bool exists = nb_path_exists(path);
    free(path);
    return exists;
}

static bool set_templates(const nb_merged_text *m, const char *folder, nb_error *err)
{
    const nb_chat_settings *chat = &m->settings->rows.chat;
    json_t *wanted = choose_templates(m, folder, err);
    bool ok = wanted && (m->record->json || nb_replace_tokenizer(folder, m->adapter, err)) &&
              nb_add_template_defaults(wanted, chat->variables, m->record->json != NULL, err);
    json_t *present = ok ? nb_chat_templates_read(folder, err) : NULL;
    ok = present && ((!chat->template_source && json_equal(wanted, present) &&
                      !has_processors_template(folder)) ||
                     nb_chat_templates_write(folder, wanted, err));
    json_decref(present);
    json_decref(wanted);
    return ok;
}

/* -- Tokenizing -- */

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
    } forced[] = {{"qwen2", QWEN2_PATTERN},
                  {"qwen3_5", QWEN3_5_PATTERN},
                  {"qwen3_5_moe", QWEN3_5_PATTERN},
                  {"qwen3_5_moe_text", QWEN3_5_PATTERN}};
    for (size_t i = 0; i < NB_COUNT(forced); i++)
        if (has_text(config_json, "model_type", forced[i].model_type))
            return forced[i].pattern;
    return NULL;
}

/* Leaves tokenizer.json with the pattern that training used, and has transformers keep to it. An
 * auto_map stops it from forcing a pipeline, and it does not follow that map. */
static bool keep_pattern(json_t *settings, const char *folder, const char *forced, nb_error *err)
{
    nb_token_files files;
    bool ok = nb_token_files_read(&files, folder, err);
    if (ok && (forced || files.word_pattern)) {
        json_t *tokenizer = nb_read_settings_file(folder, NB_TOKENIZER_FILE, err);
        ok = tokenizer && (!nb_token_files_restore_pattern(&files, tokenizer) ||
                           nb_write_settings_file(folder, NB_TOKENIZER_FILE, tokenizer, err));
        if (ok && forced && !splits_by(tokenizer, forced))
            json_object_set_new(
                settings, "auto_map",
                json_pack("{s[ns]}", "AutoTokenizer", "transformers." GENERIC_CLASS));
        json_decref(tokenizer);
    }
    nb_token_files_free(&files);
    return ok;
}

/* A model's own class builds its own pipeline. The generic one follows tokenizer.json, as we do. */
static bool set_tokenizer_class(const char *folder, const json_t *config_json, nb_error *err)
{
    json_t *settings = nb_read_settings_file(folder, NB_TOKENIZER_CONFIG_FILE, err);
    if (!settings)
        return false;
    json_t *before = json_copy(settings);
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
    bool ok = keep_pattern(settings, folder, forced_pattern(config_json), err) &&
              (json_equal(settings, before) ||
               nb_write_settings_file(folder, NB_TOKENIZER_CONFIG_FILE, settings, err));
    json_decref(before);
    json_decref(settings);
    return ok;
}

/* -- Stopping -- */

/* Where `generate` would stop. A tokenizer or template that we cannot read may yet serve others. */
static void add_likely_end_tokens(json_t *ids, const char *folder)
{
    nb_error ignored;
    nb_tokenizer *tokenizer = nb_tokenizer_load(folder, &ignored);
    nb_chat *chat = tokenizer ? nb_chat_new(&(nb_chat_settings){0}, &ignored) : NULL;
    if (chat) {
        nb_chat_bind(chat, folder, tokenizer);
        nb_tokens prompt = {0}, ends = {0};
        nb_tokens_push_new(&ends, nb_tokenizer_end_token(tokenizer));
        nb_chat_encode_prompt(chat, &prompt, &ends, NULL, "?", &ignored);
        for (size_t i = 0; i < ends.count; i++)
            nb_id_list_add(ids, ends.ids[i]);
        nb_tokens_free(&ends);
        nb_tokens_free(&prompt);
    }
    nb_chat_free(chat);
    nb_tokenizer_free(tokenizer);
}

/* Says whether any was missing. */
static bool add_end_tokens(json_t *settings, const json_t *ids)
{
    json_t *stated = nb_json_get(settings, END_TOKENS_KEY);
    json_t *list = json_is_array(stated) ? json_copy(stated) : json_pack("[O*]", stated);
    bool has_grown = false;
    for (size_t i = 0; i < json_array_size(ids); i++)
        has_grown |= nb_id_list_add(list, json_integer_value(json_array_get(ids, i)));
    if (has_grown)
        json_object_set(settings, END_TOKENS_KEY, list);
    json_decref(list);
    return has_grown;
}

/* transformers goes by generation_config.json alone if there is one. */
static bool add_to_generation_file(const char *folder, json_t *config_json, const json_t *ids,
                                   nb_error *err)
{
    static const char *const inherited[] = {"bos_token_id", END_TOKENS_KEY, "pad_token_id"};
    json_t *settings = nb_read_settings_file(folder, GENERATION_FILE, err);
    if (!settings)
        return false;
    bool is_new = json_object_size(settings) == 0;
    for (size_t i = 0; is_new && i < NB_COUNT(inherited); i++)
        if (nb_json_get(config_json, inherited[i]))
            json_object_set(settings, inherited[i], nb_json_get(config_json, inherited[i]));
    bool ok = true;
    if (add_end_tokens(settings, ids)) {
        nb_log("the merged model gets end tokens that its base lacks");
        add_end_tokens(config_json, ids);
        ok = nb_write_settings_file(folder, GENERATION_FILE, settings, err);
    }
    json_decref(settings);
    return ok;
}

static bool set_end_tokens(const nb_merged_text *m, const char *folder, json_t *config_json,
                           nb_error *err)
{
    json_t *ids = json_array();
    if (json_array_size(m->record->end_tokens) > 0)
        json_array_extend(ids, m->record->end_tokens);
    else
        add_likely_end_tokens(ids, folder);
    bool ok = add_to_generation_file(folder, config_json, ids, err);
    json_decref(ids);
    return ok;
}

bool nb_amend_merged_text(void *merged_text, const char *folder, json_t *config_json, nb_error *err)
{
    const nb_merged_text *m = merged_text;
    /* Other trainers tokenize with the model's own class, as did whoever made rows of ids. */
    bool was_ours = m->record->json && !(m->record->data && strcmp(m->record->data, "tokens") == 0);
    return set_templates(m, folder, err) &&
           (!was_ours || !nb_has_tokenizer(folder) ||
            set_tokenizer_class(folder, config_json, err)) &&
           set_end_tokens(m, folder, config_json, err);
}
