#include "text/data/labels.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/wording.h"
#include "text/chat/answer.h"
#include "text/data/conversation.h"
#include "text/data/pairs.h"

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

/* `labels` may be NULL. */
static bool label_tokens(nb_encoding *out, const json_t *ids, const json_t *labels, nb_error *err)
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
static bool label_plain(const nb_labeller *labeller, nb_encoding *out, nb_slice prompt,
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

static size_t length_limit(const nb_labeller *labeller)
{
    return labeller->max_length > 0 ? (size_t)labeller->max_length : SIZE_MAX;
}

static bool label_conversation(const nb_labeller *labeller, nb_labelled *out,
                               const nb_conversation *conversation, nb_error *err)
{
    nb_chat_rules rules = {.train_on = labeller->train_on,
                           .max_length = length_limit(labeller),
                           .end_tokens = &labeller->end_tokens};
    out->job_is_at_fault =
        !nb_chat_check_for_training(labeller->chat, conversation, labeller->train_on, err);
    return !out->job_is_at_fault &&
           nb_chat_encode(labeller->chat, &out->encoding, conversation, &rules, err);
}

static bool label_chat(const nb_labeller *labeller, nb_labelled *out, const nb_row *row,
                       nb_error *err)
{
    nb_conversation conversation;
    bool ok = nb_conversation_of_row(&conversation, row, labeller->ignored_keys, err) &&
              label_conversation(labeller, out, &conversation, err);
    nb_conversation_free(&conversation);
    return ok;
}

/* -- Preference pairs -- */

/* Labels the first `count` answers, as rows of their own would be. */
static bool label_chat_answers(const nb_labeller *labeller, nb_labelled *answers, int count,
                               const nb_row *row, nb_error *err)
{
    nb_conversation conversations[2];
    bool ok = nb_conversations_of_pair(conversations, row, labeller->ignored_keys, err);
    for (int i = 0; ok && i < count; i++)
        ok = label_conversation(labeller, &answers[i], &conversations[i], err) ||
             (!answers[i].job_is_at_fault && nb_fail_at(err, "\"%s\"", row->answer_columns[i]));
    /* In a long chat, an answer beyond the cut is not even looked for. */
    const json_t *messages = conversations[NB_CHOSEN].messages;
    if (ok && count == 2 && answers[NB_CHOSEN].encoding.tokens.count == 0 &&
        answers[NB_REJECTED].encoding.tokens.count == 0 &&
        !nb_answer_is_empty(json_array_get(messages, json_array_size(messages) - 1)))
        ok = nb_fail(err,
                     "the prompt leaves no room for the answers within %zu tokens; raise "
                     "--max-length, or remove the row",
                     length_limit(labeller));
    nb_conversation_free(&conversations[NB_CHOSEN]);
    nb_conversation_free(&conversations[NB_REJECTED]);
    return ok;
}

/* Likewise. */
static bool label_token_answers(nb_labelled *answers, int count, const nb_row *row, nb_error *err)
{
    for (int i = 0; i < count; i++) {
        const char *column = row->answer_columns[i];
        const json_t *ids = json_object_get(row->answers[i], "input_ids");
        const json_t *labels = json_object_get(row->answers[i], "labels");
        if (!json_is_array(ids) || !json_is_array(labels))
            return nb_fail(err, "\"%s\" lacks a list of \"input_ids\" or of \"labels\"; give both",
                           column);
        if (!label_tokens(&answers[i].encoding, ids, labels, err))
            return nb_fail_at(err, "\"%s\"", column);
    }
    return count == 1 ||
           nb_labels_make_pair(&answers[NB_CHOSEN].encoding, &answers[NB_REJECTED].encoding) ||
           nb_fail(err, "the labels of a pair must be -100 for one prompt, which both answers "
                        "share, and for nothing else; change them, or give text");
}

/* Likewise, and gives the tokens of the prompt alone. */
static bool label_plain_answers(const nb_labeller *labeller, nb_labelled *answers, int count,
                                nb_tokens *prompt_tokens, const nb_row *row, nb_error *err)
{
    nb_slice texts[] = {nb_slice_of_json(row->answers[NB_CHOSEN]),
                        nb_slice_of_json(row->answers[NB_REJECTED])};
    nb_slice prompt = row->prompt ? nb_slice_of_json(row->prompt) : nb_take_shared_prompt(texts);
    for (int i = 0; i < count; i++)
        if (!label_plain(labeller, &answers[i].encoding, prompt, texts[i], false, err))
            return nb_fail_at(err, "\"%s\"", row->answer_columns[i]);
    nb_tokens alone = {0};
    bool ok = nb_tokenizer_encode(labeller->tokenizer, &alone, prompt.text, prompt.size, true, err);
    for (size_t i = nb_tokenizer_count_surplus_start(labeller->tokenizer, &alone); i < alone.count;
         i++)
        nb_tokens_push(prompt_tokens, alone.ids[i]);
    nb_tokens_free(&alone);
    return ok;
}

static bool label_preference(const nb_labeller *labeller, nb_labelled *out, const nb_row *row,
                             nb_error *err)
{
    out->has_preference = true;
    out->is_pair = labeller->objective != NB_OBJECTIVE_SFT;
    out->job_is_at_fault = out->is_pair && labeller->train_on == NB_TRAIN_ON_ALL;
    if (out->job_is_at_fault)
        return nb_fail(err, "DPO compares only the answers of a pair, so --train-on all cannot "
                            "apply; give --train-on assistant, or --objective sft");
    nb_labelled answers[2] = {0};
    nb_tokens prompt = {0};
    int count = out->is_pair ? 2 : 1;
    bool is_plain = row->shape == NB_SHAPE_COMPLETION, ok;
    if (is_plain)
        ok = label_plain_answers(labeller, answers, count, &prompt, row, err);
    else if (row->shape == NB_SHAPE_TOKENS)
        ok = label_token_answers(answers, count, row, err);
    else
        ok = label_chat_answers(labeller, answers, count, row, err);
    out->job_is_at_fault = answers[NB_CHOSEN].job_is_at_fault;
    if (out->is_pair) {
        const nb_encoding both[] = {answers[NB_CHOSEN].encoding, answers[NB_REJECTED].encoding};
        ok = ok && nb_join_pair(&out->encoding, both, is_plain ? &prompt : NULL,
                                length_limit(labeller), row->answer_columns, err);
        nb_encoding_free(&answers[NB_CHOSEN].encoding);
        nb_encoding_free(&answers[NB_REJECTED].encoding);
    } else {
        out->encoding = answers[NB_CHOSEN].encoding;
    }
    nb_tokens_free(&prompt);
    return ok;
}

/* -- Any row -- */

static bool check_ids(const nb_labeller *labeller, const nb_tokens *tokens, const nb_row *row,
                      nb_error *err)
{
    for (size_t i = 0; labeller->vocab_size > 0 && i < tokens->count; i++) {
        if (tokens->ids[i] < labeller->vocab_size)
            continue;
        if (row->shape == NB_SHAPE_TOKENS)
            return nb_fail(err,
                           "\"input_ids\"[%zu] is %d, but the model has %d tokens; tokenize the "
                           "data with this model's tokenizer",
                           i, tokens->ids[i], labeller->vocab_size);
        return nb_fail(err,
                       "the tokenizer gives the id %d, but the model has %d tokens and is never "
                       "resized; use the model's own tokenizer, without new tokens",
                       tokens->ids[i], labeller->vocab_size);
    }
    return true;
}

static bool label_by_shape(const nb_labeller *labeller, nb_labelled *out, const nb_row *row,
                           nb_error *err)
{
    bool has_preference = row->answers[NB_CHOSEN] != NULL, is_chat = nb_shape_is_chat(row->shape);
    if (labeller->objective == NB_OBJECTIVE_DPO && !has_preference)
        return nb_fail(err,
                       "the row is no preference pair, which DPO needs; give it \"chosen\" and "
                       "\"rejected\", or name them as in --columns chosen=NAME,rejected=NAME");
    if (row->shape == NB_SHAPE_TOKENS)
        return has_preference ? label_preference(labeller, out, row, err)
                              : label_tokens(&out->encoding, row->input_ids, row->labels, err);
    out->job_is_at_fault = !is_chat && labeller->end_token < 0;
    if (out->job_is_at_fault)
        return nb_fail(err, "the model names no end token; set eos_token in tokenizer_config.json");
    if (has_preference)
        return label_preference(labeller, out, row, err);
    if (is_chat)
        return label_chat(labeller, out, row, err);
    return label_plain(labeller, &out->encoding, nb_slice_of_json(row->prompt),
                       nb_slice_of_json(row->text ? row->text : row->completion), row->text != NULL,
                       err) ||
           nb_fail_at(err, "%s", row->text ? "\"text\"" : "\"prompt\" and \"completion\"");
}

bool nb_row_needs_tokenizer(const nb_row *row)
{
    return row->shape != NB_SHAPE_TOKENS;
}

bool nb_label_row(const nb_labeller *labeller, nb_labelled *out, const nb_row *row, nb_error *err)
{
    out->shape = row->shape;
    nb_encoding *encoding = &out->encoding;
    if (!label_by_shape(labeller, out, row, err) ||
        !check_ids(labeller, &encoding->tokens, row, err))
        return false;
    for (size_t i = 0; encoding->tokens.count > 0 && i < nb_encoding_example_count(encoding); i++)
        encoding->is_target.data[nb_encoding_start(encoding, i)] = 0;
    return true;
}
