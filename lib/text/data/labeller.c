#include "text/data/labeller.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/wording.h"
#include "text/chat/answer.h"

static void push(nb_encoding *out, int32_t id, bool is_target)
{
    nb_tokens_push(&out->tokens, id);
    *(uint8_t *)nb_buffer_extend(&out->is_target, 1) = is_target;
}

static bool is_number(const json_t *value, json_int_t number)
{
    return json_is_integer(value) && json_integer_value(value) == number;
}

/* Whether each label names the next token, as it does after the shift that training applies. */
static bool are_shifted(const json_t *labels, const nb_tokens *tokens)
{
    bool any = false;
    for (size_t i = 0; i + 1 < tokens->count; i++) {
        const json_t *label = json_array_get(labels, i);
        if (is_number(label, NB_NOT_TRAINED))
            continue;
        if (!is_number(label, tokens->ids[i + 1]))
            return false;
        any = true;
    }
    return any;
}

static bool apply_labels(nb_encoding *out, const json_t *labels, nb_error *err)
{
    const nb_tokens *tokens = &out->tokens;
    size_t label_count = json_array_size(labels);
    if (label_count != tokens->count)
        return nb_fail(err,
                       "\"labels\" has %zu item%s and \"input_ids\" has %zu; give one label each",
                       label_count, nb_plural((long)label_count), tokens->count);
    for (size_t i = 0; i < tokens->count; i++) {
        const json_t *label = json_array_get(labels, i);
        if (is_number(label, NB_NOT_TRAINED))
            out->is_target.data[i] = 0;
        else if (is_number(label, tokens->ids[i]))
            continue;
        else if (are_shifted(labels, tokens))
            return nb_fail(err, "\"labels\" are shifted by one, and training would shift them "
                                "again; put each label at its own token's position");
        else
            return nb_fail(err,
                           "\"labels\"[%zu] differs from \"input_ids\"[%zu]; make it %d or -100", i,
                           i, tokens->ids[i]);
    }
    return true;
}

bool nb_label_tokens(nb_encoding *out, const json_t *ids, const json_t *labels, nb_error *err)
{
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *value = json_array_get(ids, i);
        json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
        if (id < 0 || id > INT32_MAX)
            return nb_fail(err, "\"input_ids\"[%zu] is not a token id; give whole numbers from 0",
                           i);
        push(out, (int32_t)id, true);
    }
    return !labels || apply_labels(out, labels, err);
}

static void drop_first_tokens(nb_encoding *out, size_t count)
{
    if (count == 0)
        return;
    size_t left = out->tokens.count -= count;
    memmove(out->tokens.ids, out->tokens.ids + count, left * sizeof *out->tokens.ids);
    memmove(out->is_target.data, out->is_target.data + count, left);
    nb_buffer_truncate(&out->is_target, left);
}

/* Leaves exactly one end token, and trains it. The text and the tokenizer may each have put some.
 * `spelled` is the one with which the text ended, or -1. */
static void end_example(const nb_labeller *labeller, nb_encoding *out, int32_t spelled)
{
    nb_tokens *tokens = &out->tokens;
    int32_t end = spelled >= 0 ? spelled : labeller->end_token;
    while (tokens->count > 0 && (tokens->ids[tokens->count - 1] == end ||
                                 tokens->ids[tokens->count - 1] == labeller->end_token))
        tokens->count--;
    nb_buffer_truncate(&out->is_target, tokens->count);
    push(out, end, true);
    nb_tokens_push_new(&out->end_tokens, end);
}

/* Text that went through a chat template elsewhere has its end token already, often with a line end
 * after it. Shortens the text to end with the first of a run of that token, and gives it; or -1. */
static int32_t cut_at_end_token(const nb_labeller *labeller, nb_slice *text, bool *is_blank)
{
    nb_slice body = *text;
    int32_t end = nb_take_end_token(&body, &labeller->end_tokens, labeller->tokenizer);
    const nb_tokens same = {&end, 1, 1};
    while (end >= 0 && nb_take_end_token(&body, &same, labeller->tokenizer) >= 0)
        continue;
    if (end >= 0)
        text->size = body.size + strlen(nb_tokenizer_added_text(labeller->tokenizer, end));
    *is_blank = nb_slice_trim_end(body).size == 0;
    return end;
}

/* The two are encoded as one text, since that is what the model meets in use. A token across the
 * seam is trained: otherwise the start of the completion would never be. A text is a completion
 * without a prompt. */
bool nb_label_plain(const nb_labeller *labeller, nb_encoding *out, nb_slice prompt,
                    nb_slice completion, bool is_text, nb_error *err)
{
    bool is_blank;
    int32_t spelled = cut_at_end_token(labeller, &completion, &is_blank);
    if (is_blank)
        return true;
    nb_buffer text = {0};
    nb_buffer_append(&text, prompt.text, prompt.size);
    nb_buffer_append(&text, completion.text, completion.size);
    uint8_t *marks = nb_alloc(text.size, 1);
    memset(marks + prompt.size, !is_text, completion.size);
    bool ok = nb_tokenizer_encode_marked(labeller->tokenizer, &out->tokens, &out->is_target,
                                         text.data, marks, text.size, true, err);
    free(marks);
    nb_buffer_free(&text);
    if (!ok)
        return false;
    if ((is_text || labeller->train_on == NB_TRAIN_ON_ALL) && out->is_target.size > 0)
        memset(out->is_target.data, 1, out->is_target.size);
    drop_first_tokens(out, nb_tokenizer_count_surplus_start(labeller->tokenizer, &out->tokens));
    end_example(labeller, out, spelled);
    return true;
}

void nb_labeller_take_tokenizer(nb_labeller *labeller, const nb_tokenizer *tokenizer,
                                const nb_tokens *model_ends)
{
    nb_tokens *ends = &labeller->end_tokens;
    labeller->tokenizer = tokenizer;
    if (tokenizer)
        nb_tokens_push_new(ends, nb_tokenizer_end_token(tokenizer));
    for (size_t i = 0; i < model_ends->count; i++)
        nb_tokens_push_new(ends, model_ends->ids[i]);
    labeller->end_token = ends->count > 0 ? ends->ids[0] : -1;
    if (tokenizer && labeller->chat)
        nb_tokens_push_new(ends, nb_chat_end_of_turn(labeller->chat));
}

size_t nb_labeller_length_limit(const nb_labeller *labeller)
{
    return labeller->max_length > 0 ? (size_t)labeller->max_length : SIZE_MAX;
}

bool nb_label_conversation(const nb_labeller *labeller, nb_labelled *out,
                           const nb_conversation *conversation, nb_error *err)
{
    nb_chat_rules rules = {.train_on = labeller->train_on,
                           .max_length = nb_labeller_length_limit(labeller),
                           .end_tokens = &labeller->end_tokens};
    out->job_is_at_fault =
        !nb_chat_check_for_training(labeller->chat, conversation, labeller->train_on, err);
    return !out->job_is_at_fault &&
           nb_chat_encode(labeller->chat, &out->encoding, conversation, &rules, err);
}
