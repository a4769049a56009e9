#include "text/data/shape.h"

#include <string.h>

#include "base/macros.h"
#include "text/chat/json_fields.h"
#include "text/data/known_columns.h"
#include "text/data/pair_shape.h"

static json_t *parse_column(const nb_data_record *record, const char *name)
{
    const nb_field *field = nb_data_record_field(record, name);
    return field ? nb_data_record_parse_field(record, field) : NULL;
}

static bool read_tokens(nb_row *row, nb_data_record *record, nb_error *err)
{
    row->shape = NB_SHAPE_TOKENS;
    json_t *mask = parse_column(record, "attention_mask");
    json_t *positions = parse_column(record, "position_ids");
    json_t *lengths = parse_column(record, "seq_lengths");
    bool ok = nb_column_get(&row->input_ids, record, "input_ids", JSON_ARRAY, err) &&
              (!nb_data_record_has_value(record, "labels") ||
               nb_column_get(&row->labels, record, "labels", JSON_ARRAY, err)) &&
              nb_check_token_layout(mask, positions, lengths, err);
    json_decref(lengths);
    json_decref(positions);
    json_decref(mask);
    return ok;
}

/* A table cannot tell an empty answer from a missing one, so it counts as the first. */
static bool is_empty_cell(const json_t **value, nb_data_record *record, const char *name)
{
    *value = nb_data_record_empty_cell(record, name);
    return *value != NULL;
}

/* Such a column may also say only whether the model was to reason. */
static bool read_reasoning(nb_row *row, nb_data_record *record, nb_error *err)
{
    static const char *const names[] = {"reasoning", "reasoning_content", "thinking"};
    for (size_t i = 0; !row->reasoning && i < NB_COUNT(names); i++) {
        const json_t *value = NULL;
        if (!nb_column_get_optional(&value, record, names[i], err))
            return false;
        if (value && !json_is_boolean(value) && !nb_is_mere_setting(nb_slice_of_json(value)) &&
            !nb_column_get(&row->reasoning, record, names[i], JSON_STRING, err))
            return false;
    }
    return true;
}

static bool read_exchange(nb_row *row, nb_data_record *record, const nb_question_columns *columns,
                          nb_error *err)
{
    row->shape = columns->shape;
    return nb_column_get_words(&row->prompt, record, columns->question, err) &&
           (is_empty_cell(&row->completion, record, columns->answer) ||
            nb_column_get_words(&row->completion, record, columns->answer, err)) &&
           nb_row_read_background(row, record, err) && read_reasoning(row, record, err);
}

static bool read_completion(nb_row *row, nb_data_record *record, nb_error *err)
{
    if (!nb_column_get_side(&row->prompt, record, "prompt", err) ||
        (!is_empty_cell(&row->completion, record, "completion") &&
         !nb_column_get_side(&row->completion, record, "completion", err)))
        return false;
    bool is_chat = nb_is_message_list(row->prompt) || nb_is_message_list(row->completion);
    row->shape = is_chat ? NB_SHAPE_CHAT_COMPLETION : NB_SHAPE_COMPLETION;
    return !is_chat || nb_row_read_setting(row, record, err);
}

static bool read_text(nb_row *row, nb_data_record *record, nb_error *err)
{
    row->shape = NB_SHAPE_TEXT;
    return is_empty_cell(&row->text, record, "text") ||
           nb_column_get(&row->text, record, "text", JSON_STRING, err);
}

/* -- Choosing the shape -- */

static bool refuse_unknown_keys(const nb_data_record *record, nb_error *err)
{
    nb_buffer names = {0};
    nb_data_record_list_names(record, &names);
    nb_fail(err,
            "the row has %s; give it \"messages\", \"question\" and \"answer\", \"prompt\" and "
            "\"completion\", or \"text\", or name its columns, as in --columns "
            "question=NAME,answer=NAME",
            names.data);
    nb_buffer_free(&names);
    return false;
}

typedef bool column_test(const nb_data_record *record, const char *name);

/* Alpaca's rows have a "text" too, which must not stand in for an answer that was left empty. */
static bool lacks_its_answer(const nb_data_record *record)
{
    bool lacks = nb_data_record_has_value(record, "prompt") &&
                 nb_data_record_has_field(record, "completion");
    for (size_t i = 0; i < NB_EXCHANGE_COUNT; i++)
        lacks |= nb_data_record_has_value(record, nb_exchanges[i].question) &&
                 nb_data_record_has_field(record, nb_exchanges[i].answer);
    return lacks;
}

/* Reads the first shape whose columns pass the tests. False if there is none. */
static bool try_shapes(bool *ok, nb_row *row, nb_data_record *record, column_test *has,
                       column_test *has_answer, nb_error *err)
{
    if (has(record, "input_ids")) {
        *ok = read_tokens(row, record, err);
        return true;
    }
    if (has(record, "prompt") && has_answer(record, "completion")) {
        *ok = read_completion(row, record, err);
        return true;
    }
    for (size_t i = 0; i < NB_CHAT_COLUMN_COUNT; i++)
        if (has(record, nb_chat_columns[i])) {
            *ok = nb_row_read_messages(row, record, nb_chat_columns[i], err);
            return true;
        }
    for (size_t i = 0; i < NB_EXCHANGE_COUNT; i++)
        if (has(record, nb_exchanges[i].question) && has_answer(record, nb_exchanges[i].answer)) {
            *ok = read_exchange(row, record, &nb_exchanges[i], err);
            return true;
        }
    if (!has(record, "text") || lacks_its_answer(record))
        return false;
    *ok = read_text(row, record, err);
    return true;
}

static bool read_first_shape(nb_row *row, nb_data_record *record, bool needs_rejected,
                             nb_error *err)
{
    *row = (nb_row){0};
    const char *const *pair = nb_find_pair_columns(record);
    if (pair && !nb_pair_is_mere_notes(record, pair) &&
        !nb_data_record_has_value(record, "input_ids"))
        return nb_row_read_pair(row, record, pair, needs_rejected, err);
    bool ok = false;
    /* If values are missing, the later tries go by the columns alone, so that the message can name
     * the one that is empty. */
    if (!try_shapes(&ok, row, record, nb_data_record_has_value, nb_data_record_has_value, err) &&
        !try_shapes(&ok, row, record, nb_data_record_has_value, nb_data_record_has_field, err) &&
        !try_shapes(&ok, row, record, nb_data_record_has_field, nb_data_record_has_field, err))
        return pair ? nb_row_read_pair(row, record, pair, needs_rejected, err)
                    : refuse_unknown_keys(record, err);
    return ok;
}

static bool holds_objects(const nb_field *field)
{
    return field->text[0] == '[' && field->text[1 + strspn(field->text + 1, " \t\n")] == '{';
}

/* Says more than that the row has no known keys, if it has the look of {"data": [ROWS]}. */
static void explain_wrapper(const nb_data_record *record, nb_error *err)
{
    const nb_field *list = NULL;
    for (size_t i = 0; !record->has_cells && i < record->count; i++) {
        const nb_field *field = &record->fields[i];
        if (nb_known_column_find(nb_field_key(field)).name)
            return;
        if (!list && holds_objects(field))
            list = field;
    }
    if (!list)
        return;
    int size = (int)NB_MIN(list->name.size, 60);
    nb_fail(err,
            "the row has no known key, but \"%.*s\" holds a list; if that is a chat, add "
            "--columns messages=%.*s, and if it is the rows, take them out: jq -c "
            "'.[\"%.*s\"][]' FILE > converted.jsonl",
            size, list->name.text, size, list->name.text, size, list->name.text);
}

bool nb_row_recognize(nb_row *row, nb_data_record *record, bool needs_rejected, nb_error *err)
{
    bool ok = read_first_shape(row, record, needs_rejected, err);
    nb_error second_problem;
    if (nb_data_record_narrow_to_renamed(record))
        return read_first_shape(row, record, needs_rejected, ok ? err : &second_problem);
    if (!ok)
        explain_wrapper(record, err);
    return ok;
}

const char *nb_shape_name(nb_row_shape shape)
{
    static const char *const names[NB_SHAPE_COUNT] = {
        [NB_SHAPE_TOKENS] = "tokens",
        [NB_SHAPE_COMPLETION] = "prompt and completion",
        [NB_SHAPE_TEXT] = "text",
        [NB_SHAPE_MESSAGES] = "messages",
        [NB_SHAPE_SHAREGPT] = "ShareGPT",
        [NB_SHAPE_CHAT_COMPLETION] = "prompt and completion messages",
        [NB_SHAPE_ALPACA] = "Alpaca",
        [NB_SHAPE_QUESTION] = "question and answer",
    };
    return names[shape];
}
