#include "text/chat/chat.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "text/chat/sources.h"
#include "text/chat/state.h"
#include "text/files/text_file.h"

void nb_conversation_free(nb_conversation *conversation)
{
    json_decref(conversation->messages);
    json_decref(conversation->tools);
    json_decref(conversation->variables);
    nb_buffer_free(&conversation->uses);
    *conversation = (nb_conversation){0};
}

static bool read_variables(json_t *variables, nb_list list, nb_error *err)
{
    static const char *const reserved[] = {"messages", "add_generation_prompt"};
    if (!nb_variables_parse(variables, list, err))
        return false;
    for (size_t i = 0; i < NB_COUNT(reserved); i++)
        if (json_object_get(variables, reserved[i]))
            return nb_fail(err, "nibble sets %s itself; leave it out", reserved[i]);
    return true;
}

bool nb_chat_settings_load(nb_chat_settings *settings, nb_buffer *source, nb_error *err)
{
    if (!settings->template_file || settings->template_source)
        return true;
    settings->template_source = source;
    return nb_read_text_file(source, settings->template_file, NB_MAX_TEMPLATE_BYTES, err) ||
           nb_fail_at(err, "--chat-template");
}

static bool read_template(nb_chat *chat, nb_chat_settings settings, nb_error *err)
{
    nb_buffer source = {0};
    bool ok = nb_chat_settings_load(&settings, &source, err);
    if (ok && settings.template_source) {
        const char *origin =
            settings.template_file ? settings.template_file : "the recorded template";
        chat->ordinary.jinja = nb_template_parse(settings.template_source, origin, err);
        ok = chat->ordinary.jinja || nb_fail_at(err, "--chat-template");
    }
    nb_buffer_free(&source);
    return ok;
}

static bool read_settings(nb_chat *chat, const nb_chat_settings *settings, nb_error *err)
{
    if (!read_variables(chat->variables, settings->variables, err))
        return nb_fail_at(err, "--template-vars");
    return read_template(chat, *settings, err);
}

nb_chat *nb_chat_new(const nb_chat_settings *settings, nb_error *err)
{
    nb_chat *chat = nb_alloc(1, sizeof *chat);
    chat->variables = json_object();
    chat->remark_counts = nb_alloc(NB_REMARK_COUNT, sizeof *chat->remark_counts);
    if (read_settings(chat, settings, err))
        return chat;
    nb_chat_free(chat);
    return NULL;
}

void nb_chat_free(nb_chat *chat)
{
    if (!chat)
        return;
    nb_jinja_free(chat->ordinary.jinja);
    nb_jinja_free(chat->for_tools.jinja);
    json_decref(chat->variables);
    free(chat->remark_counts);
    free(chat);
}

static bool mentions(const nb_template *template, const char *name)
{
    return template->jinja && nb_jinja_mentions(template->jinja, name);
}

static void warn_of_unread_variables(const nb_chat *chat)
{
    const char *name;
    json_t *value;
    json_object_foreach (chat->variables, name, value)
        if (!mentions(&chat->ordinary, name) && !mentions(&chat->for_tools, name))
            nb_warn("--template-vars: no chat template of the model reads %s; check its spelling",
                    name);
}

static bool read_model(nb_chat *chat, const char *folder, nb_error *err)
{
    if (!chat->ordinary.jinja &&
        (!nb_template_read_from_model(&chat->ordinary.jinja, folder, "default", err) ||
         !nb_template_read_from_model(&chat->for_tools.jinja, folder, "tool_use", err)))
        return false;
    warn_of_unread_variables(chat);
    json_t *absent = json_pack("{sn sn}", "tools", "documents"); /* none, rather than undefined */
    json_object_update_missing(chat->variables, absent);
    json_decref(absent);
    return nb_variables_add_special_tokens(chat->variables, folder, err);
}

void nb_chat_bind(nb_chat *chat, const char *folder, const nb_tokenizer *tokenizer)
{
    NB_ASSERT(!chat->tokenizer);
    chat->tokenizer = tokenizer;
    chat->is_broken = !read_model(chat, folder, &chat->problem);
    if (!chat->is_broken && chat->ordinary.jinja)
        nb_template_probe(&chat->ordinary, chat->variables, tokenizer, false);
    if (!chat->is_broken && chat->for_tools.jinja)
        nb_template_probe(&chat->for_tools, chat->variables, tokenizer, true);
}

bool nb_chat_has_template(const nb_chat *chat)
{
    return chat->is_broken || chat->ordinary.jinja || chat->for_tools.jinja;
}

int32_t nb_chat_end_of_turn(const nb_chat *chat)
{
    return !chat->is_broken && chat->ordinary.jinja ? chat->ordinary.end_of_turn_id : -1;
}

const nb_template *nb_chat_template_for(const nb_chat *chat, const nb_conversation *conversation)
{
    bool has_tools = conversation->tools || nb_json_get(chat->variables, "tools");
    return has_tools && chat->for_tools.jinja ? &chat->for_tools : &chat->ordinary;
}

nb_renderer nb_chat_renderer_for(const nb_chat *chat, const nb_conversation *conversation)
{
    json_t *variables = json_copy(chat->variables);
    if (conversation->variables)
        json_object_update(variables, conversation->variables);
    if (conversation->tools)
        json_object_set(variables, "tools", conversation->tools);
    const nb_template *template = nb_chat_template_for(chat, conversation);
    return (nb_renderer){template->jinja, variables, template->takes_reasoning_as_part};
}

bool nb_chat_check(const nb_chat *chat, const nb_conversation *conversation, nb_error *err)
{
    if (chat && chat->is_broken)
        return nb_fail(err, "%s; give a working template with --chat-template",
                       chat->problem.message);
    if (!chat || !nb_chat_template_for(chat, conversation)->jinja)
        return nb_fail(err, "the model has no chat template; use its instruct version, or give "
                            "one with --chat-template");
    return true;
}

bool nb_chat_check_for_training(const nb_chat *chat, const nb_conversation *conversation,
                                nb_train_on train_on, nb_error *err)
{
    if (!nb_chat_check(chat, conversation, err))
        return false;
    const nb_template *template = nb_chat_template_for(chat, conversation);
    if (train_on == NB_TRAIN_ON_ALL || template->end_of_turn)
        return true;
    const char *markers = template->unknown_markers;
    return nb_fail(
        err,
        "the chat template ends an answer with none of the tokenizer's special tokens, so "
        "the model would not learn to stop; %s%s%sgive a --chat-template that writes {{ eos_token "
        "}} there",
        *markers ? "add --add-tokens '" : "", markers, *markers ? "', or " : "");
}

void nb_chat_remark(const nb_chat *chat, nb_remark remark)
{
    atomic_fetch_add_explicit(&chat->remark_counts[remark], 1, memory_order_relaxed);
}

void nb_chat_report(nb_chat *chat, const char *path)
{
    static const char *const remarks[NB_REMARK_COUNT] = {
        [NB_REMARK_LOST_REASONING] =
            ("the chat template leaves out some reasoning of earlier turns, as it does at "
             "inference; to train that too, give each turn a row"),
        [NB_REMARK_EMPTY_ANSWER] = "an answer is empty, and is left untrained",
        [NB_REMARK_OPENING_ANSWER] =
            "the assistant opens the chat, which answers no prompt and is only context",
    };
    for (size_t i = 0; i < NB_REMARK_COUNT; i++) {
        int64_t count = atomic_exchange(&chat->remark_counts[i], 0);
        if (count > 0)
            nb_warn("%s: in %" PRId64 " row%s, %s", path, count, nb_plural(count), remarks[i]);
    }
}
