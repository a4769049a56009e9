#include "text/chat/own_example.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/chat/answer.h"

static bool ends_in_tag(nb_slice prompt, const char *tag)
{
    nb_slice visible = nb_slice_trim(nb_slice_of_text(tag));
    return visible.size > 0 && nb_slice_ends_with(nb_slice_trim_end(prompt), visible);
}

static bool opens_reasoning(const nb_template *template, nb_slice prompt)
{
    return ends_in_tag(prompt, NB_REASONING_OPENS) || ends_in_tag(prompt, template->own_tags.opens);
}

bool nb_turn_needs_seam(const nb_template *template, nb_slice prompt, nb_slice turn)
{
    return opens_reasoning(template, prompt) && prompt.text[prompt.size - 1] == '\n' &&
           turn.size > 0 && nb_is_space(turn.text);
}

static bool check_is_whole(const json_t *answer, nb_slice turn, size_t index, nb_error *err)
{
    nb_loss loss = nb_answer_loss(answer, turn);
    if (loss == NB_LOSS_REASONING)
        return nb_fail(err,
                       "the chat template drops the reasoning of message %zu; remove it, pass over "
                       "its key with --columns ignore=KEY, or give a --chat-template that keeps it",
                       index + 1);
    return loss == NB_LOSS_NONE ||
           nb_fail(err,
                   "the chat template drops %s of message %zu; change the row, or give a "
                   "--chat-template that keeps it",
                   loss == NB_LOSS_TEXT ? "some of the text" : "an argument of a call", index + 1);
}

/* Some templates open the reasoning in their prompts, and write none in a finished turn: DeepSeek's
 * never do, and Gemma 4's only if the answer has some. */
static void close_reasoning(nb_buffer *text, const nb_reasoning_tags *own, const json_t *answer,
                            nb_slice turn)
{
    nb_slice reasoning = nb_answer_reasoning(answer);
    if (ends_in_tag(nb_slice_of_buffer(text), own->opens)) {
        if (reasoning.size == 0)
            nb_buffer_append_text(text, own->closes + strspn(own->closes, " \n"));
        return;
    }
    if (nb_slice_has(turn, NB_REASONING_CLOSES))
        return;
    nb_buffer_append(text, reasoning.text, reasoning.size);
    nb_buffer_append_text(text, "\n" NB_REASONING_CLOSES);
    nb_buffer_append_text(text, nb_is_space(turn.text) ? "" : "\n\n");
}

/* For a prompt that goes on where the finished turn starts. Whatever it adds must leave the model
 * at the answer's first words, or within its reasoning. `text` holds the prompt. */
static bool bridge_to_turn(nb_buffer *text, const nb_template *template, const json_t *answer,
                           nb_slice turn, size_t index, nb_error *err)
{
    enum { COMPARED_BYTES = 4 }; /* templates may change the whitespace further on */
    nb_slice reply = nb_answer_reply(answer);
    reply.size = NB_MIN(reply.size, COMPARED_BYTES);
    bool is_open = opens_reasoning(template, nb_slice_of_buffer(text));
    bool is_bare =
        json_object_get(answer, "tool_calls") || nb_slice_starts_with(nb_slice_trim(turn), reply);
    if (!is_open && nb_answer_reasoning(answer).size > 0)
        return nb_fail(
            err,
            "the chat template's prompt leaves no room for the reasoning of message "
            "%zu; remove that, or turn thinking on, as with --template-vars enable_thinking=true",
            index + 1);
    if (is_open ? nb_slice_has(turn, NB_REASONING_OPENS) : !is_bare)
        return nb_fail(err,
                       "message %zu does not go on from the chat template's prompt for it; change "
                       "the row, or give another --chat-template",
                       index + 1);
    if (is_open)
        close_reasoning(text, &template->own_tags, answer, turn);
    return true;
}

/* `r` ends with the answer, and has its turn alone. `text` holds the prompt. */
static bool encode_after_prompt(const nb_encoder *e, nb_encoding *out, const nb_rendering *r,
                                nb_buffer *text, nb_error *err)
{
    nb_turn found = *(const nb_turn *)(const void *)r->turns.data;
    const json_t *answer = json_array_get(e->messages, found.message);
    size_t prompt_bytes = text->size;
    nb_slice written = nb_rendering_turn_text(r, found);
    if (found.fit == NB_TURN_HAS_OTHER_OPENING &&
        !bridge_to_turn(text, e->template, answer, written, found.message, err))
        return false;
    nb_buffer_append(text, written.text, written.size);
    nb_slice all = nb_slice_of_buffer(text), prompt = {all.text, prompt_bytes};
    nb_slice turn = nb_slice_from(all, all.text + prompt_bytes);
    uint8_t *marks = nb_alloc(all.size, 1);
    memset(marks + prompt_bytes, 1, turn.size);
    bool ok = check_is_whole(answer, turn, found.message, err) &&
              nb_encoder_add_example(
                  e, out, all, marks,
                  nb_turn_needs_seam(e->template, prompt, turn) ? prompt_bytes : 0, err);
    free(marks);
    return ok;
}

bool nb_add_own_example(const nb_encoder *e, nb_encoding *out, size_t index, nb_error *err)
{
    nb_rendering r;
    nb_buffer text = {0};
    json_t *earlier = nb_encoder_first_messages(e, index);
    bool ok = nb_encoder_render(&r, e, index + 1, err) &&
              nb_encoder_find_turns(&r, e, index, SIZE_MAX, err) &&
              nb_render(&e->renderer, &text, earlier, true, err) &&
              encode_after_prompt(e, out, &r, &text, err);
    json_decref(earlier);
    nb_buffer_free(&text);
    nb_rendering_free(&r);
    return ok;
}
