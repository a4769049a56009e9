#include "text/data/pair_shape.h"

#include <string.h>

#include "base/macros.h"
#include "text/chat/json_fields.h"
#include "text/chat/messages.h"
#include "text/data/unread.h"

/* The columns of a chosen and a rejected answer. */
static const char *const pairs[][2] = {{"chosen", "rejected"},
                                       {"chosen_response", "rejected_response"},
                                       {"preferred_output", "non_preferred_output"}};
enum { OPENAI_PAIR = 2 };

const char *const *nb_find_pair_columns(const nb_data_record *record)
{
    for (size_t i = 0; i < record->count; i++)
        if (record->fields[i].ours &&
            nb_key_is_in(" answer response output completion ", nb_field_key(&record->fields[i])))
            return NULL;
    for (size_t i = 0; i < NB_COUNT(pairs); i++)
        if (nb_data_record_has_field(record, pairs[i][NB_CHOSEN]) &&
            nb_data_record_has_field(record, pairs[i][NB_REJECTED]))
            return pairs[i];
    return NULL;
}

/* Whether the column holds no more than a flag, a score or a blank. */
static bool is_note(const nb_data_record *record, const char *name)
{
    const nb_field *field = nb_data_record_field(record, name);
    if (!field)
        return true;
    nb_slice text = {field->text, field->size};
    if (!record->has_cells && text.text[0] == '"')
        text = (nb_slice){text.text + 1, text.size - 2};
    else if (!record->has_cells && !strchr("[{", text.text[0]))
        return true;
    return text.size == 0 || nb_is_mere_setting(text) || nb_key_is_in(" 0 1 ", text);
}

bool nb_pair_is_mere_notes(const nb_data_record *record, const char *const *columns)
{
    return is_note(record, columns[NB_CHOSEN]) && is_note(record, columns[NB_REJECTED]);
}

/* The answers are whole chats. UltraFeedback repeats their question in a column. */
static bool read_whole_chats(nb_row *row, nb_data_record *record, nb_error *err)
{
    static const char *const names[] = {"prompt", "question"};
    row->shape = NB_SHAPE_MESSAGES;
    for (size_t i = 0; i < NB_COUNT(names); i++) {
        const nb_field *field = nb_data_record_field(record, names[i]);
        if (field && nb_field_would_be_lost(record, field))
            return nb_fail(err,
                           "\"%s\" would be lost, as \"%s\" is a whole chat without it; put it "
                           "there, or pass over it with --columns ignore=%s",
                           names[i], row->answer_columns[NB_CHOSEN], names[i]);
        if (field && !nb_data_record_value(record, names[i], err))
            return false;
    }
    return nb_row_read_setting(row, record, err);
}

/* OpenAI's "input" is an object with the chat and its tools. */
static bool read_request(nb_row *row, nb_data_record *record, nb_error *err)
{
    const json_t *request = nb_data_record_structure(record, "input", err);
    if (!request)
        return false;
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)request, key, value) {
        if (!json_is_null(value) && !nb_json_is_blank(value) &&
            !nb_key_is_in(" messages tools tool_choice parallel_tool_calls ",
                          nb_slice_of_text(key)))
            return nb_fail(err,
                           "\"%.60s\" in \"input\" would be lost; put it into \"messages\" or "
                           "\"tools\" there, or remove it",
                           key);
    }
    row->shape = NB_SHAPE_MESSAGES;
    row->messages_column = "input";
    row->messages = nb_json_member(request, "messages");
    const json_t *tools = nb_json_member(request, "tools");
    row->tools = nb_json_is_blank(tools) ? NULL : tools;
    return row->messages ? nb_row_read_setting(row, record, err)
                         : nb_fail(err, "\"input\" has no \"messages\"; put the chat there");
}

/* As in TRL, three strings are plain text, and any message makes a chat. So does a system prompt.
 */
static bool read_prompt_of_pair(nb_row *row, nb_data_record *record, nb_error *err)
{
    if (!nb_column_get_side(&row->prompt, record, "prompt", err) ||
        !nb_column_get_optional(&row->system, record, "system", err))
        return false;
    bool is_chat = row->system || nb_is_message_list(row->prompt) ||
                   !json_is_string(row->answers[NB_CHOSEN]) ||
                   !json_is_string(row->answers[NB_REJECTED]);
    row->shape = is_chat ? NB_SHAPE_CHAT_COMPLETION : NB_SHAPE_COMPLETION;
    return !is_chat || nb_row_read_setting(row, record, err);
}

static bool get_answer(const json_t **answer, nb_data_record *record, const char *name,
                       nb_error *err)
{
    return nb_column_get_side(answer, record, name, err) || json_is_object(*answer);
}

/* The chosen answer stands in for an empty rejected one that nothing needs. */
static bool read_answers(nb_row *row, nb_data_record *record, const char *const *columns,
                         bool needs_rejected, nb_error *err)
{
    const json_t **answers = row->answers;
    row->answer_columns[NB_CHOSEN] = columns[NB_CHOSEN];
    row->answer_columns[NB_REJECTED] = columns[NB_REJECTED];
    if (!get_answer(&answers[NB_CHOSEN], record, columns[NB_CHOSEN], err) ||
        !nb_column_get_optional(&answers[NB_REJECTED], record, columns[NB_REJECTED], err))
        return false;
    if (answers[NB_REJECTED] || needs_rejected)
        return get_answer(&answers[NB_REJECTED], record, columns[NB_REJECTED], err);
    answers[NB_REJECTED] = answers[NB_CHOSEN];
    return true;
}

static bool read_token_answers(nb_row *row, nb_error *err)
{
    row->shape = NB_SHAPE_TOKENS;
    for (int i = NB_CHOSEN; i <= NB_REJECTED; i++) {
        const json_t *answer = row->answers[i];
        if (!nb_check_token_layout(nb_json_member(answer, "attention_mask"),
                                   nb_json_member(answer, "position_ids"),
                                   nb_json_member(answer, "seq_lengths"), err))
            return nb_fail_at(err, "\"%s\"", row->answer_columns[i]);
    }
    return true;
}

bool nb_row_read_pair(nb_row *row, nb_data_record *record, const char *const *columns,
                      bool needs_rejected, nb_error *err)
{
    if (!read_answers(row, record, columns, needs_rejected, err))
        return false;
    if (json_object_get(row->answers[NB_CHOSEN], "input_ids"))
        return read_token_answers(row, err);
    bool is_whole = nb_message_is_prompt(json_array_get(row->answers[NB_CHOSEN], 0));
    if (is_whole != nb_message_is_prompt(json_array_get(row->answers[NB_REJECTED], 0)))
        return nb_fail(err,
                       "only one of \"%s\" and \"%s\" starts with the prompt; write both alike",
                       columns[NB_CHOSEN], columns[NB_REJECTED]);
    if (is_whole)
        return read_whole_chats(row, record, err);
    for (size_t i = 0; i < NB_CHAT_COLUMN_COUNT; i++)
        if (nb_data_record_has_value(record, nb_chat_columns[i]))
            return nb_row_read_messages(row, record, nb_chat_columns[i], err);
    if (columns == pairs[OPENAI_PAIR] && nb_data_record_has_value(record, "input"))
        return read_request(row, record, err);
    if (nb_data_record_has_value(record, "prompt"))
        return read_prompt_of_pair(row, record, err);
    for (size_t i = 0; i < NB_EXCHANGE_COUNT; i++) {
        if (!nb_data_record_has_value(record, nb_exchanges[i].question))
            continue;
        row->shape = nb_exchanges[i].shape;
        return nb_column_get_words(&row->prompt, record, nb_exchanges[i].question, err) &&
               nb_row_read_background(row, record, err);
    }
    row->shape = NB_SHAPE_COMPLETION;
    return (json_is_string(row->answers[NB_CHOSEN]) && json_is_string(row->answers[NB_REJECTED])) ||
           nb_fail(err, "\"%s\" and \"%s\" answer no prompt; add \"prompt\", or start both with it",
                   columns[NB_CHOSEN], columns[NB_REJECTED]);
}
