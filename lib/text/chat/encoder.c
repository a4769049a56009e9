#include "text/chat/encoder.h"

#include "text/chat/answer.h"
#include "text/chat/calls.h"

/* -- Messages -- */

static void drop_end_tokens(const nb_encoder *e, size_t index)
{
    json_t *answer = json_array_get(e->messages, index);
    nb_slice content = nb_slice_of_json(json_object_get(answer, "content")), kept = content;
    while (nb_take_end_token(&kept, e->rules->end_tokens, e->chat->tokenizer) >= 0)
        continue;
    if (kept.size == content.size)
        return;
    json_t *copy = json_copy(answer);
    json_object_set_new(copy, "content", json_stringn_nocheck(kept.text, kept.size));
    json_array_set_new(e->messages, index, copy);
}

bool nb_encoder_is_answer(const nb_encoder *e, size_t index)
{
    return nb_message_has_role(json_array_get(e->messages, index), "assistant");
}

nb_encoder nb_encoder_for(const nb_chat *chat, const nb_conversation *conversation,
                          const nb_chat_rules *rules)
{
    nb_encoder e = {.chat = chat,
                    .conversation = conversation,
                    .rules = rules,
                    .template = nb_chat_template_for(chat, conversation),
                    .renderer = nb_chat_renderer_for(chat, conversation),
                    .messages = json_copy(conversation->messages)};
    bool has_calls = false;
    for (size_t i = 0; i < json_array_size(e.messages); i++) {
        has_calls |= json_object_get(json_array_get(e.messages, i), "tool_calls") != NULL;
        if (!nb_encoder_is_answer(&e, i))
            continue;
        drop_end_tokens(&e, i); /* the template writes the end token */
        json_t *apart = e.template->doubles_think_tags
                            ? nb_answer_with_reasoning_apart(json_array_get(e.messages, i))
                            : NULL;
        if (apart)
            json_array_set_new(e.messages, i, apart);
    }
    if (e.template->needs_short_ids)
        nb_calls_shorten_ids(e.messages);
    e.end_of_call_id = has_calls && conversation->variables
                           ? nb_template_find_end_of_call(e.template, &e.renderer, chat->tokenizer)
                           : e.template->end_of_call_id;
    e.end_of_call = nb_tokenizer_added_text(chat->tokenizer, e.end_of_call_id);
    return e;
}

void nb_encoder_free(nb_encoder *e)
{
    json_decref(e->renderer.variables);
    json_decref(e->messages);
}

bool nb_encoder_check_roles(const nb_encoder *e, nb_error *err)
{
    for (size_t i = 0; i < json_array_size(e->messages); i++) {
        const char *role = nb_json_text(json_array_get(e->messages, i), "role");
        if (!nb_template_knows_role(e->template, role))
            return nb_fail(err,
                           "message %zu has the role \"%.40s\", which the chat template does not "
                           "know; make it system, user, assistant or tool",
                           i + 1, role);
    }
    return true;
}

/* -- Renderings -- */

json_t *nb_encoder_first_messages(const nb_encoder *e, size_t count)
{
    json_t *messages = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append(messages, json_array_get(e->messages, i));
    return messages;
}

/* Does for a finished chat what such a template does only for a prompt. */
static void fold_system_message(nb_rendering *r)
{
    const json_t *system = json_array_get(r->messages, 0);
    size_t count = json_array_size(r->messages), last_user = count - 1;
    while (last_user > 0 && !nb_message_has_role(json_array_get(r->messages, last_user), "user"))
        last_user--;
    if (!nb_message_has_role(system, "system") || last_user == 0 || last_user == count - 1)
        return;
    json_t *user = json_copy(json_array_get(r->messages, last_user));
    nb_slice before = nb_slice_of_json(json_object_get(system, "content"));
    nb_slice after = nb_slice_of_json(json_object_get(user, "content"));
    json_object_set_new(
        user, "content",
        json_pack("s%++%", before.text, before.size, "\n\n", after.text, after.size));
    json_array_set_new(r->messages, last_user, user);
    json_array_remove(r->messages, 0);
    r->folded_count = 1;
    r->folded_into = last_user;
}

bool nb_encoder_render(nb_rendering *r, const nb_encoder *e, size_t message_count, nb_error *err)
{
    *r = (nb_rendering){.messages = nb_encoder_first_messages(e, message_count)};
    if (e->template->folds_system)
        fold_system_message(r);
    return nb_render(&e->renderer, &r->text, r->messages, false, err);
}

void nb_rendering_free(nb_rendering *r)
{
    json_decref(r->messages);
    nb_buffer_free(&r->text);
    nb_buffer_free(&r->turns);
}

bool nb_encoder_find_turns(nb_rendering *r, const nb_encoder *e, size_t first_message,
                           size_t turn_limit, nb_error *err)
{
    nb_turn_search search = {.renderer = &e->renderer,
                             .messages = r->messages,
                             .text = &r->text,
                             .end_of_turn = e->template->end_of_turn,
                             .end_of_call = e->end_of_call,
                             .first_message = first_message - r->folded_count,
                             .turn_limit = turn_limit,
                             .first_number = 1 + (long)r->folded_count};
    if (!nb_find_turns(&r->turns, &search, err))
        return false;
    nb_turn *turns = (void *)r->turns.data;
    for (size_t i = 0; i < r->turns.size / sizeof *turns; i++) {
        turns[i].message += r->folded_count;
        if (r->folded_count > 0 && turns[i].message != r->folded_into + 1)
            turns[i].fit = NB_MAX(turns[i].fit, NB_TURN_HAS_OTHER_HISTORY);
    }
    return true;
}

nb_slice nb_rendering_turn_text(const nb_rendering *r, nb_turn turn)
{
    return (nb_slice){r->text.data + turn.start, turn.end - turn.start};
}

/* -- Tokens -- */

/* Llama 2's first tokenizer knows its special tokens only after a space, and spells them out
 * elsewhere. `id` may be -1. */
static bool check_is_token(const nb_encoder *e, nb_slice text, const int32_t *ids, size_t count,
                           int32_t id, nb_error *err)
{
    const char *token = nb_tokenizer_added_text(e->chat->tokenizer, id);
    if (!token || nb_count_token(ids, count, id) >= nb_slice_count(text, token))
        return true;
    return nb_fail(err,
                   "the tokenizer spells out %s in this chat as plain text; set \"normalized\" to "
                   "false for that token in tokenizer.json",
                   token);
}

static bool encode_part(const nb_encoder *e, nb_encoding *out, nb_slice text, const uint8_t *marks,
                        nb_error *err)
{
    return nb_tokenizer_encode_marked(e->chat->tokenizer, &out->tokens, &out->is_target, text.text,
                                      marks, text.size, false, err);
}

bool nb_encoder_add_example(const nb_encoder *e, nb_encoding *out, nb_slice text,
                            const uint8_t *marks, size_t seam, nb_error *err)
{
    size_t first = out->tokens.count;
    if (first > 0)
        nb_buffer_append(&out->later_starts, &first, sizeof first);
    if (!encode_part(e, out, nb_slice_until(text, text.text + seam), marks, err) ||
        !encode_part(e, out, nb_slice_from(text, text.text + seam), marks + seam, err))
        return false;
    size_t count = out->tokens.count - first;
    if (count == 0)
        return true;
    const int32_t *ids = out->tokens.ids + first;
    return check_is_token(e, text, ids, count, e->template->end_of_turn_id, err) &&
           check_is_token(e, text, ids, count, ids[0], err);
}
