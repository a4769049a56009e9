#include "text/data/row_question.h"

#include <string.h>

#include "text/chat/messages.h"
#include "text/data/conversation.h"
#include "text/data/labeller.h"
#include "text/data/pairs.h"
#include "text/data/unread.h"

/* The shape of a row that has a question and no answer, which training refuses; or NULL. */
static const nb_question_columns *find_lone_question(const nb_asking *asking,
                                                     const nb_data_record *record)
{
    static const nb_question_columns plain = {NB_SHAPE_COMPLETION, "prompt", "completion"};
    static const nb_question_columns chat = {NB_SHAPE_QUESTION, "prompt", "completion"};
    static const char *const others[] = {"completion", "chosen", "input_ids"};
    bool has_more = false;
    for (size_t i = 0; i < NB_COUNT(others); i++)
        has_more |= nb_data_record_has_value(record, others[i]);
    for (size_t i = 0; i < NB_CHAT_COLUMN_COUNT; i++)
        has_more |= nb_data_record_has_value(record, nb_chat_columns[i]);

    const nb_question_columns *found = NULL;
    for (const nb_question_columns *c = nb_exchanges; c < nb_exchanges + NB_EXCHANGE_COUNT; c++) {
        if (!nb_data_record_has_value(record, c->question))
            continue;
        has_more |= nb_data_record_has_value(record, c->answer);
        bool is_only_prompt =
            strcmp(c->question, "prompt") == 0 && !nb_data_record_has_field(record, c->answer);
        found = found || is_only_prompt ? found : c;
    }
    if (!found && nb_data_record_has_value(record, "prompt"))
        found = asking->prompts_are_chats && !nb_data_record_has_field(record, "completion")
                    ? &chat
                    : &plain;
    return has_more ? NULL : found;
}

/* It gets an empty answer, which is as good as none. */
static bool read_lone_question(nb_row *row, nb_data_record *record,
                               const nb_question_columns *columns, const json_t *empty,
                               nb_error *err)
{
    *row = (nb_row){.shape = columns->shape, .completion = empty};
    bool is_prompt = strcmp(columns->question, "prompt") == 0;
    if (!(is_prompt ? nb_column_get_side : nb_column_get_words)(&row->prompt, record,
                                                                columns->question, err))
        return false;
    if (nb_is_message_list(row->prompt)) {
        row->shape = NB_SHAPE_CHAT_COMPLETION;
        return nb_row_read_setting(row, record, err);
    }
    return row->shape == NB_SHAPE_COMPLETION || nb_row_read_background(row, record, err);
}

static bool ask_chat(const nb_asking *asking, nb_question *out, const nb_row *row, nb_error *err)
{
    nb_conversation both[2] = {0}, *chosen = &both[NB_CHOSEN];
    bool ok = (row->answers[NB_CHOSEN]
                   ? nb_conversations_of_pair(both, row, asking->ignored_keys, err)
                   : nb_conversation_of_row(chosen, row, asking->ignored_keys, err)) &&
              (!asking->system || nb_conversation_add_system(chosen, asking->system, err) ||
               nb_fail(err, "the row has a system message of its own; leave out --system")) &&
              nb_chat_ask(asking->chat, out, chosen, asking->end_tokens, err);
    nb_conversation_free(&both[NB_CHOSEN]);
    nb_conversation_free(&both[NB_REJECTED]);
    return ok;
}

/* A model's plain text lacks special tokens, such as one that ends it, so the answer must too. */
static bool expect(const nb_asking *asking, nb_question *out, nb_slice answer, nb_error *err)
{
    nb_tokens tokens = {0};
    bool ok = nb_tokenizer_encode(asking->tokenizer, &tokens, answer.text, answer.size, false, err);
    bool has_special = false;
    for (size_t i = 0; i < tokens.count; i++)
        has_special |= nb_tokenizer_is_special(asking->tokenizer, tokens.ids[i]);
    if (has_special)
        nb_tokenizer_decode(asking->tokenizer, &out->expected, tokens.ids, tokens.count, true);
    else
        nb_buffer_append(&out->expected, answer.text, answer.size);
    out->has_answer = nb_slice_trim(nb_slice_of_buffer(&out->expected)).size > 0;
    nb_tokens_free(&tokens);
    return ok;
}

static bool ask_plain(const nb_asking *asking, nb_question *out, const nb_row *row, nb_error *err)
{
    nb_slice prompt = nb_slice_of_json(row->text ? row->text : row->prompt);
    nb_slice answers[] = {
        nb_slice_of_json(row->answers[NB_CHOSEN] ? row->answers[NB_CHOSEN] : row->completion),
        nb_slice_of_json(row->answers[NB_REJECTED])};
    if (row->answers[NB_CHOSEN] && !row->prompt)
        prompt = nb_take_shared_prompt(answers);
    return expect(asking, out, answers[NB_CHOSEN], err) &&
           nb_tokenizer_encode_text(asking->tokenizer, &out->prompt, prompt.text, prompt.size, err);
}

/* The answer is the last run of labels. Where all are trained, the row is a text to continue. */
static bool ask_tokens(const nb_asking *asking, nb_question *out, const nb_row *row, nb_error *err)
{
    const json_t *chosen = row->answers[NB_CHOSEN];
    const json_t *ids = chosen ? json_object_get(chosen, "input_ids") : row->input_ids;
    const json_t *labels = chosen ? json_object_get(chosen, "labels") : row->labels;
    nb_encoding all = {0};
    bool ok = nb_label_tokens(&all, ids, labels, err);
    size_t end = all.tokens.count;
    while (end > 0 && !all.is_target.data[end - 1])
        end--;
    size_t first = end;
    while (first > 0 && all.is_target.data[first - 1])
        first--;
    if (first <= 1)
        first = end = all.tokens.count;
    for (size_t i = 0; i < first; i++)
        nb_tokens_push(&out->prompt, all.tokens.ids[i]);

    const nb_tokens *ends = asking->end_tokens;
    size_t count = 0;
    while (first + count < end &&
           nb_count_token(ends->ids, ends->count, all.tokens.ids[first + count]) == 0)
        count++;
    if (count > 0)
        nb_tokenizer_decode(asking->tokenizer, &out->expected, all.tokens.ids + first, count, true);
    out->has_answer = nb_slice_trim(nb_slice_of_buffer(&out->expected)).size > 0;
    nb_encoding_free(&all);
    return ok;
}

static bool ask_row(const nb_asking *asking, nb_question *out, const nb_row *row, nb_error *err)
{
    if (nb_shape_is_chat(row->shape))
        return ask_chat(asking, out, row, err);
    if (asking->system)
        return nb_fail(err,
                       "the row is no chat, so it cannot take --system; leave that out, or add "
                       "--columns question=prompt,answer=completion");
    return row->shape == NB_SHAPE_TOKENS ? ask_tokens(asking, out, row, err)
                                         : ask_plain(asking, out, row, err);
}

bool nb_ask_record(const nb_asking *asking, nb_question *out, nb_data_record *record, nb_error *err)
{
    nb_row row;
    json_t *empty = json_string("");
    bool ok = nb_row_recognize(&row, record, false, err);
    const nb_question_columns *lone = ok ? NULL : find_lone_question(asking, record);
    if (lone)
        ok = read_lone_question(&row, record, lone, empty, err);
    ok = ok && nb_row_check_unread(&row, record, err) && ask_row(asking, out, &row, err);
    json_decref(empty);
    return ok;
}
