#include "job/trained.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/choice.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "job/new_tokens.h"
#include "job/template_tokens.h"
#include "model/adapter/peft.h"
#include "model/export/chat_templates.h"
#include "model/export/companions.h"
#include "model/hub/cache.h"
#include "model/shards/digest.h"
#include "text/chat/sources.h"
#include "text/files/byte_stream.h"

/* -- The base -- */

static bool read_adapter(nb_trained *t, const char *adapter, nb_error *err)
{
    bool fits = false;
    t->peft_config = nb_peft_read_config(adapter, err);
    if (!t->peft_config || !nb_training_record_read(&t->record, adapter, err) ||
        !nb_training_record_fits(&fits, &t->record, adapter, err))
        return false;
    if (fits)
        return true;
    if (t->record.json)
        nb_warn("the record in %s was made for other weights, so it is not used", adapter);
    nb_training_record_free(&t->record);
    nb_log("%s does not record how it was trained; give any --quant, --chat-template and "
           "--template-vars of its job",
           adapter);
    return true;
}

/* A folder may have moved, together with the working directory. */
static bool name_model(const nb_trained *t, nb_job_settings *settings, const char *name,
                       nb_error *err)
{
    const char *folder = t->record.model_folder;
    settings->model = folder && nb_is_directory(folder) ? folder : name;
    if (!settings->model || !*settings->model)
        return nb_fail(err, "the adapter does not name its base; give it as --model");
    if (folder && !nb_is_directory(settings->model))
        return nb_fail(err, "the adapter's base is no longer in %.300s; give it as --model",
                       folder);
    nb_log("using %.300s, the adapter's base", settings->model);
    return true;
}

/* Sets `commit` if the model is the adapter's own base on the hub, which may have changed since. */
static bool choose_model(const nb_trained *t, nb_job_settings *settings, const char **commit,
                         nb_error *err)
{
    const nb_training_record *record = &t->record;
    const char *name =
        record->model ? record->model : nb_json_text(t->peft_config, "base_model_name_or_path");
    const char *revision = record->json ? record->commit : nb_json_text(t->peft_config, "revision");
    bool is_stated = settings->model != NULL;
    if (!is_stated && !name_model(t, settings, name, err))
        return false;
    if (!name || !revision || strcmp(revision, "main") == 0 || nb_is_directory(settings->model) ||
        (is_stated && settings->allows_other_base))
        return true;
    nb_hub_id id;
    /* The hub ignores the case of names. */
    if (strcasecmp(name, settings->model) != 0) {
        if (!record->digest)
            nb_warn("the adapter was trained on %.200s; check that %s has the same weights", name,
                    settings->model);
    } else if (nb_hub_id_parse(&id, revision)) {
        *commit = revision;
    } else if (!is_stated) {
        return nb_fail(err,
                       "the adapter was trained on the revision %.64s of %.200s; download that "
                       "into a folder, and give it as --model",
                       revision, name);
    }
    return true;
}

json_t *nb_digest_base(nb_model_source *source, const nb_model_config *config, nb_error *err)
{
    if (!nb_model_source_fetch_weights(source, err))
        return NULL;
    nb_model_plan *plan =
        nb_model_plan_open(nb_model_source_folder(source), config, NB_QUANT_NONE, err);
    json_t *digest = plan ? nb_model_digest(plan, err) : NULL;
    nb_model_plan_free(plan);
    return digest;
}

/* -- Its format -- */

static void take_quant(const nb_training_record *record, nb_job_settings *settings,
                       const nb_model_config *config)
{
    int trained = record->quant ? nb_choice_find(NB_QUANT_NAMES, record->quant) : -1;
    if (trained < 0 || (nb_quant)trained == nb_quant_in_effect(config, settings->quant))
        return;
    if (nb_is_quantized(config->stored.linear_format)) {
        nb_warn("the adapter was trained with --quant %s, but %s is in %s; give the model that it "
                "was trained on as --model to get that",
                record->quant, settings->model,
                nb_weight_format_name(config->stored.linear_format));
    } else if (settings->is_quant_stated) {
        nb_warn("the adapter was trained with --quant %s; leave out --quant to get that",
                record->quant);
    } else {
        nb_log("using --quant %s, which the adapter was trained with", record->quant);
        settings->quant = (nb_quant)trained;
    }
}

static bool is_raw(const nb_training_record *record)
{
    return record->data && strcmp(record->data, "raw") == 0;
}

static void take_from_merged_model(nb_trained *t, nb_job_settings *settings, const char *folder)
{
    nb_training_record merged;
    nb_error ignored;
    if (nb_training_record_read(&merged, folder, &ignored) && merged.merged_onto) {
        t->is_raw = is_raw(&merged);
        if (!settings->is_quant_stated && nb_training_record_is_on_quantized(&merged)) {
            nb_log("using --quant none, as quantizing %s again would undo much of its finetune",
                   settings->model);
            settings->quant = NB_QUANT_NONE;
        }
    }
    nb_training_record_free(&merged);
}

/* -- How it was asked -- */

static bool ends_with_items(const char *text, const char *items)
{
    size_t size = strlen(text), tail_size = strlen(items);
    return tail_size < size && text[size - tail_size - 1] == ',' &&
           strcmp(text + size - tail_size, items) == 0;
}

/* The user's come last, and so win. */
static void take_variables(nb_trained *t, nb_chat_settings *chat)
{
    const char *recorded = t->record.variables;
    char *own = nb_variables_join(chat->variables);
    if (recorded && *recorded && !(own && strcmp(own, recorded) == 0)) {
        nb_log("using --template-vars %.200s, which the adapter was trained with%s", recorded,
               own ? ", but for those that you set" : "");
        nb_variables_split(&t->variables, recorded);
        /* A checkpoint's have the user's at their end already. */
        if (own && !ends_with_items(recorded, own))
            nb_list_add_all(&t->variables, chat->variables);
        chat->variables = t->variables;
    }
    free(own);
}

static void use_template(nb_trained *t, nb_chat_settings *chat, const char *text)
{
    nb_buffer_append_text(&t->chat_template, text);
    chat->template_source = &t->chat_template;
}

static json_t *read_model_templates(nb_model_source *source, nb_error *err)
{
    return nb_model_source_fetch_tokenizer(source, err)
               ? nb_chat_templates_read(nb_model_source_folder(source), err)
               : NULL;
}

/* A recorded template may have a byte-order mark and other line ends, which a file loses as it is
 * read. Neither changes what it renders. */
static bool is_same_template(const char *recorded, const char *read)
{
    if (strncmp(recorded, NB_BYTE_ORDER_MARK, strlen(NB_BYTE_ORDER_MARK)) == 0)
        recorded += strlen(NB_BYTE_ORDER_MARK);
    for (; *recorded; recorded++, read++) {
        if (recorded[0] == '\r' && recorded[1] == '\n')
            recorded++;
        if (*read != (*recorded == '\r' ? '\n' : *recorded))
            return false;
    }
    return !*read;
}

static bool take_recorded_template(nb_trained *t, nb_chat_settings *chat, nb_model_source *source,
                                   nb_error *err)
{
    const char *recorded = t->record.chat_template;
    bool is_needed = t->record.replaces_template;
    if (chat->template_source) {
        if (recorded && !is_same_template(recorded, chat->template_source->data))
            nb_warn("the adapter was trained with another chat template; leave out "
                    "--chat-template to get that");
        return true;
    }
    if (!recorded)
        return !is_needed || nb_fail(err, "the adapter was trained with a chat template that its "
                                          "record does not hold; give it as --chat-template");
    /* The same weights may by now have another template beside them. */
    if (!is_needed) {
        json_t *own = read_model_templates(source, err);
        if (!own)
            return false;
        const char *text = nb_json_text(own, NB_DEFAULT_TEMPLATE);
        is_needed = !text || strcmp(text, recorded) != 0;
        json_decref(own);
    }
    if (is_needed) {
        nb_log("using the chat template that the adapter was trained with");
        use_template(t, chat, recorded);
    }
    return true;
}

/* Other trainers save their tokenizer beside the adapter. A job that starts from it takes only the
 * template and any new tokens, which its own record can hold. */
static bool take_saved_tokenizer(nb_trained *t, nb_job_settings *settings, nb_model_source *source,
                                 const char *adapter, nb_error *err)
{
    nb_chat_settings *chat = &settings->rows.chat;
    json_t *templates = nb_chat_templates_read(adapter, err);
    if (!templates)
        return false;
    bool has_template = json_object_size(templates) > 0;
    bool takes_tokenizer = nb_has_tokenizer(adapter) && !settings->init_adapter;
    if (takes_tokenizer && !has_template) {
        json_decref(templates);
        templates = read_model_templates(source, err);
    }
    if (takes_tokenizer) {
        nb_log("using the tokenizer in %s", adapter);
        nb_model_source_set_tokenizer_folder(source, adapter);
    }
    if (has_template && !chat->template_source)
        nb_log("using the chat template in %s", adapter);
    /* A template is found unaided only in the tokenizer's folder. */
    const char *text = nb_json_text(templates, NB_DEFAULT_TEMPLATE);
    if (text && !chat->template_source && has_template != takes_tokenizer)
        use_template(t, chat, text);
    bool ok = templates != NULL;
    json_decref(templates);
    return ok;
}

/* Those that the adapter's job added, unless the user names any. */
static bool take_tokens(nb_trained *t, nb_job_settings *settings, nb_model_source *source,
                        const char *adapter, nb_error *err)
{
    const char *text;
    json_t *id;
    json_object_foreach (t->record.added_tokens, text, id)
        nb_list_add(&t->token_texts, text, strlen(text));
    bool has_own = !t->record.json && settings->init_adapter && nb_has_tokenizer(adapter) &&
                   nb_json_get(t->peft_config, "trainable_token_indices");
    if (has_own && !nb_list_tokens_beyond(&t->token_texts, adapter, source, err))
        return false;
    bool is_stated = settings->add_tokens.count > 0;
    if (!is_stated && t->token_texts.count > 0) {
        nb_log("using the %zu token%s that the adapter adds", t->token_texts.count,
               nb_plural((long)t->token_texts.count));
        settings->add_tokens = t->token_texts;
    }
    t->added_tokens = nb_add_tokens(settings, source, err);
    if (!t->added_tokens && (is_stated || t->token_texts.count == 0))
        return false;
    if (t->added_tokens &&
        (!t->record.added_tokens || json_equal(t->added_tokens, t->record.added_tokens)))
        return true;
    if (is_stated)
        return nb_fail(err,
                       "--add-tokens disagrees with the adapter in %s, which brings its own; leave "
                       "the option out",
                       adapter);
    return nb_fail(err,
                   "the tokenizer of %s cannot give the adapter's new tokens their ids; give the "
                   "model that the adapter "
                   "was trained on as --model, with the tokenizer that it had",
                   settings->model);
}

/* For an adapter whose own template will meet the model's tokenizer. */
static bool check_tokenizer(const nb_trained *t, const nb_job_settings *settings,
                            nb_model_source *source, const char *adapter, nb_error *err)
{
    const char *template = t->record.json ? t->record.chat_template : t->chat_template.data;
    bool has_left_own = !t->record.json && settings->init_adapter && nb_has_tokenizer(adapter);
    if (!template || settings->rows.chat.template_file || settings->allows_other_base ||
        !(has_left_own || t->record.template_tokens))
        return true;
    json_t *expected = has_left_own ? nb_template_tokens(adapter, (nb_list){0}, template,
                                                         settings->rows.chat.variables, err)
                                    : json_incref(t->record.template_tokens);
    bool ok = expected && nb_model_source_fetch_tokenizer(source, err) &&
              nb_check_template_tokens(expected, nb_model_source_folder(source),
                                       nb_model_source_added_tokens(source), template, err);
    json_decref(expected);
    return ok;
}

static bool take_settings(nb_trained *t, nb_job_settings *settings, nb_model_source *source,
                          const char *adapter, const nb_model_config *config, nb_error *err)
{
    if (!nb_chat_settings_load(&settings->rows.chat, &t->chat_template, err))
        return false;
    if (!t->record.json) {
        take_from_merged_model(t, settings, nb_model_source_folder(source));
        return !adapter || take_saved_tokenizer(t, settings, source, adapter, err);
    }
    t->is_raw = is_raw(&t->record);
    take_quant(&t->record, settings, config);
    take_variables(t, &settings->rows.chat);
    return take_recorded_template(t, &settings->rows.chat, source, err);
}

nb_model_source *nb_trained_open(nb_trained *trained, nb_job_settings *settings,
                                 const char *adapter, const char *commit, nb_model_config *config,
                                 nb_buffer *config_json, nb_error *err)
{
    *trained = (nb_trained){0};
    const char *recorded = NULL;
    if (adapter &&
        (!read_adapter(trained, adapter, err) || !choose_model(trained, settings, &recorded, err)))
        return NULL;
    if (recorded && !commit)
        nb_log("using commit %.64s of %s, which the adapter was trained on", recorded,
               settings->model);
    nb_model_source *source =
        nb_model_source_open_at(settings->model, commit ? commit : recorded, err);
    if (source && nb_model_source_config(source, config, config_json, err) &&
        take_settings(trained, settings, source, adapter, config, err) &&
        take_tokens(trained, settings, source, adapter, err) &&
        check_tokenizer(trained, settings, source, adapter, err))
        return source;
    nb_model_source_free(source);
    return NULL;
}

void nb_trained_free(nb_trained *trained)
{
    nb_training_record_free(&trained->record);
    json_decref(trained->peft_config);
    nb_buffer_free(&trained->chat_template);
    nb_list_free(&trained->variables);
    nb_list_free(&trained->token_texts);
    json_decref(trained->added_tokens);
}
