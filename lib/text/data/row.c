#include "text/data/row.h"

#include "text/chat/json_fields.h"

const char *const nb_chat_columns[] = {"messages", "conversations", "conversation"};

const nb_question_columns nb_exchanges[] = {
    {NB_SHAPE_ALPACA, "instruction", "output"}, {NB_SHAPE_ALPACA, "instruction", "response"},
    {NB_SHAPE_QUESTION, "question", "answer"},  {NB_SHAPE_QUESTION, "question", "response"},
    {NB_SHAPE_QUESTION, "prompt", "response"},  {NB_SHAPE_QUESTION, "input", "output"},
};

bool nb_column_get(const json_t **value, nb_data_record *record, const char *name, json_type type,
                   nb_error *err)
{
    *value = nb_data_record_value(record, name, err);
    if (!*value)
        return false;
    return json_typeof(*value) == type ||
           nb_fail(err, "\"%s\" is %s; make it %s", name, nb_json_type_name(json_typeof(*value)),
                   nb_json_type_name(type));
}

bool nb_is_message_list(const json_t *value)
{
    return json_is_object(json_array_get(value, 0));
}

bool nb_column_get_side(const json_t **value, nb_data_record *record, const char *name,
                        nb_error *err)
{
    return nb_column_get(value, record, name, JSON_STRING, err) || nb_is_message_list(*value);
}

bool nb_column_get_optional(const json_t **value, nb_data_record *record, const char *name,
                            nb_error *err)
{
    if (*value || !nb_data_record_has_value(record, name))
        return true;
    const json_t *found = nb_data_record_value(record, name, err);
    *value = nb_json_is_blank(found) ? NULL : found;
    return found != NULL;
}

bool nb_column_get_words(const json_t **value, nb_data_record *record, const char *name,
                         nb_error *err)
{
    return nb_column_get(value, record, name, JSON_STRING, err) || json_is_integer(*value);
}

static bool get_optional_words(const json_t **value, nb_data_record *record, const char *name,
                               nb_error *err)
{
    return *value || (nb_column_get_optional(value, record, name, err) &&
                      (!*value || nb_column_get_words(value, record, name, err)));
}

bool nb_row_read_setting(nb_row *row, nb_data_record *record, nb_error *err)
{
    if (!nb_column_get_optional(&row->tools, record, "tools", err))
        return false;
    row->has_bare_tools = !row->tools || row->shape == NB_SHAPE_SHAREGPT;
    return nb_column_get_optional(&row->tools, record, "functions", err) &&
           nb_column_get_optional(&row->system, record, "system", err) &&
           nb_column_get_optional(&row->system, record, "system_prompt", err) &&
           nb_column_get_optional(&row->variables, record, "chat_template_kwargs", err);
}

bool nb_row_read_messages(nb_row *row, nb_data_record *record, const char *name, nb_error *err)
{
    row->shape = name == nb_chat_columns[0] ? NB_SHAPE_MESSAGES : NB_SHAPE_SHAREGPT;
    row->messages_column = name;
    row->messages = nb_data_record_value(record, name, err);
    return row->messages && nb_row_read_setting(row, record, err);
}

bool nb_row_read_background(nb_row *row, nb_data_record *record, nb_error *err)
{
    if (row->shape == NB_SHAPE_ALPACA && !get_optional_words(&row->context, record, "input", err))
        return false;
    return get_optional_words(&row->context, record, "context", err) &&
           nb_column_get_optional(&row->history, record, "history", err) &&
           nb_row_read_setting(row, record, err);
}

/* Labels can leave padding untrained, but the text would still attend to what comes before it. */
static bool check_padding(const json_t *mask, nb_error *err)
{
    bool seen_zero = false, is_before_text = false;
    for (size_t i = 0; i < json_array_size(mask); i++) {
        const json_t *item = json_array_get(mask, i);
        bool is_zero = !json_is_true(item) && json_number_value(item) == 0;
        is_before_text |= seen_zero && !is_zero;
        seen_zero |= is_zero;
    }
    return !is_before_text ||
           nb_fail(err, "\"attention_mask\" shows padding before the text; remove the padding");
}

/* Other trainers keep packed examples from attending to each other by these columns. */
static bool check_is_one_example(const json_t *mask, const json_t *positions, const json_t *lengths,
                                 nb_error *err)
{
    const char *sign = json_array_size(lengths) > 1 ? "seq_lengths" : NULL;
    /* Padding may have the position 0 throughout, so it takes a count that starts again. */
    for (size_t i = 2; i < json_array_size(positions); i++)
        if (json_integer_value(json_array_get(positions, i - 1)) == 0 &&
            json_integer_value(json_array_get(positions, i)) == 1)
            sign = "position_ids";
    for (size_t i = 0; i < json_array_size(mask); i++)
        if (json_integer_value(json_array_get(mask, i)) > 1)
            sign = "attention_mask";
    return !sign || nb_fail(err,
                            "\"%s\" shows several examples packed into one row; give each its own "
                            "row, as nibble packs them itself",
                            sign);
}

bool nb_check_token_layout(const json_t *mask, const json_t *positions, const json_t *lengths,
                           nb_error *err)
{
    return check_padding(mask, err) && check_is_one_example(mask, positions, lengths, err);
}
