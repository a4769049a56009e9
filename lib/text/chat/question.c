#include "text/chat/question.h"

#include "text/chat/answer.h"
#include "text/chat/calls.h"
#include "text/chat/own_example.h"
#include "text/chat/shown.h"

void nb_question_free(nb_question *question)
{
    nb_tokens_free(&question->prompt);
    nb_tokens_free(&question->end_tokens);
    nb_buffer_free(&question->expected);
    nb_buffer_free(&question->written);
    *question = (nb_question){0};
}

static bool are_equal(nb_slice a, nb_slice b)
{
    return a.size == b.size && nb_slice_starts_with(a, b);
}

/* The answer's turn as training would have it, without its end token. */
static bool write_answer(nb_buffer *text, const nb_encoder *e, size_t index, nb_error *err)
{
    nb_encoding example = {0};
    bool ok = nb_chat_check_for_training(e->chat, e->conversation, NB_TRAIN_ON_ASSISTANT, err) &&
              nb_add_own_example(e, &example, index, err);
    size_t first = 0;
    while (first < example.tokens.count && !example.is_target.data[first])
        first++;
    if (ok && first < example.tokens.count)
        nb_tokenizer_decode(e->chat->tokenizer, text, example.tokens.ids + first,
                            example.tokens.count - first - 1, false);
    nb_encoding_free(&example);
    return ok;
}

/* A call has no text but what the template makes of it. */
static bool take_answer(nb_question *out, const nb_encoder *e, size_t index, nb_error *err)
{
    const json_t *answer = json_array_get(e->messages, index);
    const bool has_calls = json_object_get(answer, "tool_calls") != NULL;
    if (!write_answer(&out->written, e, index, err) && has_calls)
        return false;
    nb_slice expected = has_calls ? nb_chat_reply(e->chat, nb_slice_of_buffer(&out->written))
                                  : nb_answer_reply(answer);
    nb_buffer_append(&out->expected, expected.text, expected.size);
    out->has_answer = expected.size > 0;
    return true;
}

/* `text` is the prompt for those messages. */
static bool check_shows_system(const nb_encoder *e, json_t *asked, const nb_buffer *text,
                               nb_error *err)
{
    const json_t *first = json_array_get(asked, 0);
    if (!nb_message_has_role(first, "system") ||
        nb_slice_find(nb_slice_of_buffer(text),
                      nb_slice_trim(nb_slice_of_json(json_object_get(first, "content")))))
        return true;
    /* A template may also rewrite it, as SmolLM3's does. */
    json_t *others = json_copy(asked);
    json_array_remove(others, 0);
    nb_buffer without = {0};
    bool is_lost = nb_render(&e->renderer, &without, others, true, err) &&
                   are_equal(nb_slice_of_buffer(&without), nb_slice_of_buffer(text));
    nb_buffer_free(&without);
    json_decref(others);
    return !is_lost ||
           nb_fail(err, "the chat template drops the system message; put it into the user's");
}

bool nb_chat_ask(const nb_chat *chat, nb_question *out, const nb_conversation *conversation,
                 const nb_tokens *end_tokens, nb_error *err)
{
    if (!nb_chat_check(chat, conversation, err))
        return false;
    const nb_chat_rules rules = {NB_TRAIN_ON_ASSISTANT, SIZE_MAX, end_tokens};
    nb_encoder e = nb_encoder_for(chat, conversation, &rules);
    const size_t count = json_array_size(e.messages);
    const bool is_answered = nb_encoder_is_answer(&e, count - 1);
    json_t *asked = nb_encoder_first_messages(&e, count - is_answered);
    nb_buffer text = {0};
    bool ok =
        (json_array_size(asked) > 0 ||
         nb_fail(err, "the chat has nothing before its answer; add a question")) &&
        nb_encoder_check_roles(&e, err) && nb_render(&e.renderer, &text, asked, true, err) &&
        check_shows_system(&e, asked, &text, err) &&
        nb_calls_check_written(&e.renderer, asked, 1, err) &&
        nb_check_all_is_shown(&e.renderer, asked, conversation->tools != NULL, err) &&
        nb_tokenizer_encode(chat->tokenizer, &out->prompt, text.data, text.size, false, err) &&
        (!is_answered || take_answer(out, &e, count - 1, err));
    out->is_chat = true;
    nb_tokens_push_new(&out->end_tokens, e.template->end_of_turn_id);
    nb_tokens_push_new(&out->end_tokens, e.end_of_call_id);
    nb_buffer_free(&text);
    json_decref(asked);
    nb_encoder_free(&e);
    return ok;
}

nb_slice nb_chat_reply(const nb_chat *chat, nb_slice text)
{
    const nb_reasoning_tags *own = &chat->ordinary.own_tags;
    nb_slice opens = nb_slice_of_text(own->opens[0] ? own->opens : NB_REASONING_OPENS);
    nb_slice closes =
        nb_slice_trim(nb_slice_of_text(own->closes[0] ? own->closes : NB_REASONING_CLOSES));
    const char *end = nb_slice_find(text, closes);
    if (end)
        text = nb_slice_from(text, end + closes.size);
    else if (nb_slice_starts_with(nb_slice_trim(text), nb_slice_trim(opens)))
        text.size = 0;
    return nb_slice_trim(text);
}

bool nb_question_is_answered_by(const nb_question *question, const nb_chat *chat, nb_slice text)
{
    nb_slice expected = nb_slice_trim(nb_slice_of_buffer(&question->expected));
    if (!question->is_chat)
        return are_equal(nb_slice_trim(text), expected);
    nb_slice reply = nb_chat_reply(chat, text);
    return reply.size > 0 &&
           (are_equal(reply, expected) ||
            are_equal(reply, nb_chat_reply(chat, nb_slice_of_buffer(&question->written))));
}
