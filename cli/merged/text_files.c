#include "cli/merged/text_files.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "cli/merged/template_defaults.h"
#include "job/saved_tokenizer.h"
#include "model/export/chat_templates.h"
#include "model/export/companions.h"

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
    json_t *stated = nb_json_get(settings, NB_END_TOKENS_KEY);
    json_t *list = json_is_array(stated) ? json_copy(stated) : json_pack("[O*]", stated);
    bool has_grown = false;
    for (size_t i = 0; i < json_array_size(ids); i++)
        has_grown |= nb_id_list_add(list, json_integer_value(json_array_get(ids, i)));
    if (has_grown)
        json_object_set(settings, NB_END_TOKENS_KEY, list);
    json_decref(list);
    return has_grown;
}

/* transformers goes by generation_config.json alone if there is one. */
static bool add_to_generation_file(const char *folder, json_t *config_json, const json_t *ids,
                                   nb_error *err)
{
    static const char *const inherited[] = {"bos_token_id", NB_END_TOKENS_KEY, "pad_token_id"};
    json_t *settings = nb_read_settings_file(folder, NB_GENERATION_FILE, err);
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
        ok = nb_write_settings_file(folder, NB_GENERATION_FILE, settings, err);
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
    const nb_list added = m->settings->add_tokens;
    /* Other trainers tokenize with the model's own class, as did whoever made rows of ids. */
    bool was_ours = m->record->json && !(m->record->data && strcmp(m->record->data, "tokens") == 0);
    return set_templates(m, folder, err) &&
           (!(was_ours || added.count > 0) || !nb_has_tokenizer(folder) ||
            nb_rewrite_tokenizer(folder, added, config_json, err)) &&
           set_end_tokens(m, folder, config_json, err);
}
