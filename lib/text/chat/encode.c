/* Chats become tokens. The tokenizer adds none of its own: a template writes the start token
 * itself, or wants none.
 *
 * An answer is trained after the very prompt that inference gives for it. Mostly the whole chat
 * starts with that prompt, and is the one example. Where a template writes the two differently, the
 * answer gets an example of its own: that prompt, and then its turn. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/chat/answer.h"
#include "text/chat/calls.h"
#include "text/chat/own_example.h"
#include "text/chat/shown.h"

/* Up to this length, finding every turn is cheaper than finding out which will be cut away. */
enum { SHORT_CHAT_MESSAGES = 32 };

/* -- Messages -- */

static nb_message_use use_of(const nb_encoder *e, size_t index)
{
    return (nb_message_use)e->conversation->uses.data[index];
}

static bool is_to_be_trained(const nb_encoder *e, size_t index)
{
    nb_message_use use = use_of(e, index);
    return (use == NB_USE_ORDINARY ||
            (use == NB_USE_PROMPT && e->rules->train_on == NB_TRAIN_ON_ALL)) &&
           !nb_answer_is_empty(json_array_get(e->messages, index));
}

/* -- Answers -- */

/* A turn has one start and one end. */
static bool check_lacks(const nb_encoder *e, size_t index, int32_t id, nb_error *err)
{
    const char *token = nb_tokenizer_added_text(e->chat->tokenizer, id);
    return !token || !nb_answer_spells(json_array_get(e->messages, index), token) ||
           nb_fail(err,
                   "message %zu spells out %s, which would be trained as the token that starts or "
                   "ends a turn; remove it, or write it another way",
                   index + 1, token);
}

/* Checks an answer that is to be trained, and notes the token that ends it. */
static bool accept_answer(const nb_encoder *e, nb_encoding *out, size_t index, nb_error *err)
{
    const json_t *answer = json_array_get(e->messages, index);
    if (e->template->doubles_think_tags &&
        nb_slice_has(nb_slice_of_json(json_object_get(answer, "content")), NB_REASONING_CLOSES))
        return nb_fail(err,
                       "message %zu would close its reasoning twice; give one reasoning, before "
                       "any other text",
                       index + 1);
    bool has_calls = json_object_get(answer, "tool_calls") != NULL;
    int32_t end = has_calls ? e->end_of_call_id : e->template->end_of_turn_id;
    nb_tokens_push_new(&out->end_tokens, end);
    bool ok = check_lacks(e, index, end, err) && check_lacks(e, index, e->template->start_id, err);
    for (size_t i = 0; ok && i < e->rules->end_tokens->count; i++)
        ok = check_lacks(e, index, e->rules->end_tokens->ids[i], err);
    return ok;
}

/* -- The whole chat -- */

/* Whether the answer can be trained where the whole chat has it. Templates drop the reasoning of
 * earlier turns on purpose, as inference does, and `remarks` then gets its bit. */
static bool fits_in_place(const nb_encoder *e, const nb_rendering *r, nb_turn turn,
                          unsigned *remarks)
{
    nb_slice text = nb_rendering_turn_text(r, turn);
    if (turn.fit != NB_TURN_FOLLOWS_PROMPT ||
        nb_turn_needs_seam(e->template, (nb_slice){r->text.data, turn.start}, text))
        return false;
    const json_t *answer = json_array_get(e->messages, turn.message);
    nb_loss loss = nb_answer_loss(answer, text);
    bool is_on_purpose =
        loss == NB_LOSS_REASONING && turn.message + 1 < json_array_size(e->messages) &&
        (e->template->writes_reasoning || !json_object_get(answer, "reasoning_content")) &&
        !(e->template->hides_reasoning_of_calls && json_object_get(answer, "tool_calls"));
    *remarks |= (unsigned)is_on_purpose << NB_REMARK_LOST_REASONING;
    return loss == NB_LOSS_NONE || is_on_purpose;
}

/* Marks the turns that are trained in place, and adds the examples of the others. */
static bool place_turns(const nb_encoder *e, nb_encoding *out, const nb_rendering *r,
                        uint8_t *marks, unsigned *remarks, nb_error *err)
{
    const nb_turn *turns = (const void *)r->turns.data;
    for (size_t i = 0; i < r->turns.size / sizeof *turns; i++) {
        nb_turn turn = turns[i];
        bool is_trained = is_to_be_trained(e, turn.message);
        bool is_in_place = is_trained && fits_in_place(e, r, turn, remarks);
        memset(marks + turn.start, is_in_place, turn.end - turn.start);
        if (!is_trained && use_of(e, turn.message) == NB_USE_ORDINARY)
            *remarks |= 1U << NB_REMARK_EMPTY_ANSWER;
        if (is_trained && (!accept_answer(e, out, turn.message, err) ||
                           (!is_in_place && !nb_add_own_example(e, out, turn.message, err))))
            return false;
    }
    return true;
}

/* Only an answer's turn is known, so only that can be spared when all else is trained. */
static bool check_can_spare(const nb_encoder *e, const nb_rendering *r, nb_error *err)
{
    const nb_turn *turns = (const void *)r->turns.data;
    size_t turn_count = r->turns.size / sizeof *turns;
    for (size_t i = 0, next = 0; i < json_array_size(e->messages); i++) {
        bool has_turn = next < turn_count && turns[next].message == i;
        bool is_found = has_turn && turns[next].fit != NB_TURN_NOT_FOUND;
        next += has_turn;
        if (use_of(e, i) == NB_USE_LEFT_OUT && !is_found)
            return nb_fail(err,
                           "message %zu is marked as not to be learned, but --train-on all would "
                           "train it; remove the mark or the option",
                           i + 1);
    }
    return true;
}

/* Each turn holds an end token, which bounds how many can start within the first tokens. */
static bool limit_turns(const nb_encoder *e, const nb_rendering *r, size_t *limit, nb_error *err)
{
    *limit = e->template->end_of_turn ? SIZE_MAX : 0;
    bool must_find_all =
        e->rules->train_on == NB_TRAIN_ON_ALL &&
        memchr(e->conversation->uses.data, NB_USE_LEFT_OUT, e->conversation->uses.size);
    if (*limit == 0 || must_find_all || json_array_size(r->messages) <= SHORT_CHAT_MESSAGES)
        return true;
    nb_tokens tokens = {0};
    bool ok =
        nb_tokenizer_encode(e->chat->tokenizer, &tokens, r->text.data, r->text.size, false, err);
    size_t count = NB_MIN(tokens.count, e->rules->max_length);
    *limit = 1 + nb_count_token(tokens.ids, count, e->template->end_of_turn_id);
    nb_tokens_free(&tokens);
    return ok;
}

static bool encode_rendered(const nb_encoder *e, nb_encoding *out, nb_rendering *r, nb_error *err)
{
    bool trains_all = e->rules->train_on == NB_TRAIN_ON_ALL;
    size_t turn_limit;
    if (!nb_calls_check_written(&e->renderer, r->messages, 1 + (long)r->folded_count, err) ||
        !limit_turns(e, r, &turn_limit, err) ||
        !nb_encoder_find_turns(r, e, r->folded_count, turn_limit, err) ||
        !nb_check_all_is_shown(&e->renderer, e->messages, e->conversation->tools != NULL, err) ||
        (trains_all && !check_can_spare(e, r, err)))
        return false;
    uint8_t *marks = nb_alloc(r->text.size, 1);
    memset(marks, trains_all, r->text.size);
    bool has_greeting = !trains_all && nb_encoder_is_answer(e, 0) && is_to_be_trained(e, 0);
    unsigned remarks = (unsigned)has_greeting << NB_REMARK_OPENING_ANSWER;
    bool ok = place_turns(e, out, r, marks, &remarks, err) &&
              (!memchr(marks, 1, r->text.size) ||
               nb_encoder_add_example(e, out, nb_slice_of_buffer(&r->text), marks, 0, err));
    for (nb_remark remark = 0; ok && remark < NB_REMARK_COUNT; remark++)
        if (remarks >> remark & 1)
            nb_chat_remark(e->chat, remark);
    free(marks);
    return ok;
}

bool nb_chat_encode(const nb_chat *chat, nb_encoding *out, const nb_conversation *conversation,
                    const nb_chat_rules *rules, nb_error *err)
{
    NB_ASSERT(out->tokens.count == 0 && json_array_size(conversation->messages) > 0);
    nb_encoder e = nb_encoder_for(chat, conversation, rules);
    nb_rendering r = {0};
    bool ok = nb_encoder_check_roles(&e, err) &&
              nb_encoder_render(&r, &e, json_array_size(e.messages), err) &&
              encode_rendered(&e, out, &r, err);
    nb_rendering_free(&r);
    nb_encoder_free(&e);
    return ok;
}
