#include "text/data/shape.h"

#include <string.h>

#include "base/macros.h"
#include "text/chat/json_fields.h"
#include "text/chat/messages.h"
#include "text/data/known_columns.h"

static const char *const chat_columns[] = {"messages", "conversations", "conversation"};

/* The columns of one question and its answer, in the order in which they are tried. */
typedef struct {
    nb_row_shape shape;
    const char *question, *answer;
} exchange;

static const exchange exchanges[] = {
    {NB_SHAPE_ALPACA, "instruction", "output"}, {NB_SHAPE_ALPACA, "instruction", "response"},
    {NB_SHAPE_QUESTION, "question", "answer"},  {NB_SHAPE_QUESTION, "question", "response"},
    {NB_SHAPE_QUESTION, "prompt", "response"},  {NB_SHAPE_QUESTION, "input", "output"},
};

/* The columns of a chosen and a rejected answer. */
static const char *const pairs[][2] = {{"chosen", "rejected"},
                                       {"chosen_response", "rejected_response"},
                                       {"preferred_output", "non_preferred_output"}};
enum { OPENAI_PAIR = 2 };

static bool get(const json_t **value, nb_data_record *record, const char *name, json_type type,
                nb_error *err)
{
    *value = nb_data_record_value(record, name, err);
    if (!*value)
        return false;
    return json_typeof(*value) == type ||
           nb_fail(err, "\"%s\" is %s; make it %s", name, nb_json_type_name(json_typeof(*value)),
                   nb_json_type_name(type));
}

static json_t *parse_column(const nb_data_record *record, const char *name)
{
    const nb_field *field = nb_data_record_field(record, name);
    return field ? nb_data_record_parse_field(record, field) : NULL;
}

/* Labels can leave padding untrained, but the text would still attend to what comes before it. */
static bool check_padding(const nb_data_record *record, nb_error *err)
{
    json_t *mask = parse_column(record, "attention_mask");
    bool seen_zero = false, is_before_text = false;
    for (size_t i = 0; i < json_array_size(mask); i++) {
        const json_t *item = json_array_get(mask, i);
        bool is_zero = !json_is_true(item) && json_number_value(item) == 0;
        is_before_text |= seen_zero && !is_zero;
        seen_zero |= is_zero;
    }
    json_decref(mask);
    return !is_before_text ||
           nb_fail(err, "\"attention_mask\" shows padding before the text; remove the padding");
}

/* Other trainers keep packed examples from attending to each other by these columns. */
static bool check_is_one_example(const nb_data_record *record, nb_error *err)
{
    json_t *lengths = parse_column(record, "seq_lengths");
    json_t *positions = parse_column(record, "position_ids");
    json_t *mask = parse_column(record, "attention_mask");
    const char *sign = json_array_size(lengths) > 1 ? "seq_lengths" : NULL;
    /* Padding may have the position 0 throughout, so it takes a count that starts again. */
    for (size_t i = 2; i < json_array_size(positions); i++)
        if (json_integer_value(json_array_get(positions, i - 1)) == 0 &&
            json_integer_value(json_array_get(positions, i)) == 1)
            sign = "position_ids";
    for (size_t i = 0; i < json_array_size(mask); i++)
        if (json_integer_value(json_array_get(mask, i)) > 1)
            sign = "attention_mask";
    json_decref(mask);
    json_decref(positions);
    json_decref(lengths);
    return !sign || nb_fail(err,
                            "\"%s\" shows several examples packed into one row; give each its own "
                            "row, as nibble packs them itself",
                            sign);
}

static bool read_tokens(nb_row *row, nb_data_record *record, nb_error *err)
{
    row->shape = NB_SHAPE_TOKENS;
    return get(&row->input_ids, record, "input_ids", JSON_ARRAY, err) &&
           (!nb_data_record_has_value(record, "labels") ||
            get(&row->labels, record, "labels", JSON_ARRAY, err)) &&
           check_padding(record, err) && check_is_one_example(record, err);
}

/* Leaves a value that is already set, so that the first of several names counts. */
static bool get_optional(const json_t **value, nb_data_record *record, const char *name,
                         nb_error *err)
{
    if (*value || !nb_data_record_has_value(record, name))
        return true;
    const json_t *found = nb_data_record_value(record, name, err);
    *value = nb_json_is_blank(found) ? NULL : found;
    return found != NULL;
}

/* A whole number has one spelling, and the answers of arithmetic often come as one. */
static bool get_words(const json_t **value, nb_data_record *record, const char *name, nb_error *err)
{
    return get(value, record, name, JSON_STRING, err) || json_is_integer(*value);
}

/* A table cannot tell an empty answer from a missing one, so it counts as the first. */
static bool is_empty_cell(const json_t **value, nb_data_record *record, const char *name)
{
    *value = nb_data_record_empty_cell(record, name);
    return *value != NULL;
}

static bool get_optional_words(const json_t **value, nb_data_record *record, const char *name,
                               nb_error *err)
{
    return *value || (get_optional(value, record, name, err) &&
                      (!*value || get_words(value, record, name, err)));
}

/* What any chat may have beside its messages. */
static bool read_setting(nb_row *row, nb_data_record *record, nb_error *err)
{
    if (!get_optional(&row->tools, record, "tools", err))
        return false;
    row->has_bare_tools = !row->tools || row->shape == NB_SHAPE_SHAREGPT;
    return get_optional(&row->tools, record, "functions", err) &&
           get_optional(&row->system, record, "system", err) &&
           get_optional(&row->system, record, "system_prompt", err) &&
           get_optional(&row->variables, record, "chat_template_kwargs", err);
}

static bool read_messages(nb_row *row, nb_data_record *record, const char *name, nb_error *err)
{
    row->shape = name == chat_columns[0] ? NB_SHAPE_MESSAGES : NB_SHAPE_SHAREGPT;
    row->messages_column = name;
    row->messages = nb_data_record_value(record, name, err);
    return row->messages && read_setting(row, record, err);
}

/* Such a column may also say only whether the model was to reason. */
static bool read_reasoning(nb_row *row, nb_data_record *record, nb_error *err)
{
    static const char *const names[] = {"reasoning", "reasoning_content", "thinking"};
    for (size_t i = 0; !row->reasoning && i < NB_COUNT(names); i++) {
        const json_t *value = NULL;
        if (!get_optional(&value, record, names[i], err))
            return false;
        if (value && !json_is_boolean(value) && !nb_is_mere_setting(nb_slice_of_json(value)) &&
            !get(&row->reasoning, record, names[i], JSON_STRING, err))
            return false;
    }
    return true;
}

/* What a question may have beside it. */
static bool read_background(nb_row *row, nb_data_record *record, nb_error *err)
{
    if (row->shape == NB_SHAPE_ALPACA && !get_optional_words(&row->context, record, "input", err))
        return false;
    return get_optional_words(&row->context, record, "context", err) &&
           get_optional(&row->history, record, "history", err) && read_setting(row, record, err);
}

static bool read_exchange(nb_row *row, nb_data_record *record, const exchange *columns,
                          nb_error *err)
{
    row->shape = columns->shape;
    return get_words(&row->prompt, record, columns->question, err) &&
           (is_empty_cell(&row->completion, record, columns->answer) ||
            get_words(&row->completion, record, columns->answer, err)) &&
           read_background(row, record, err) && read_reasoning(row, record, err);
}

static bool is_message_list(const json_t *value)
{
    return json_is_object(json_array_get(value, 0));
}

static bool get_side(const json_t **value, nb_data_record *record, const char *name, nb_error *err)
{
    return get(value, record, name, JSON_STRING, err) || is_message_list(*value);
}

static bool read_completion(nb_row *row, nb_data_record *record, nb_error *err)
{
    if (!get_side(&row->prompt, record, "prompt", err) ||
        (!is_empty_cell(&row->completion, record, "completion") &&
         !get_side(&row->completion, record, "completion", err)))
        return false;
    bool is_chat = is_message_list(row->prompt) || is_message_list(row->completion);
    row->shape = is_chat ? NB_SHAPE_CHAT_COMPLETION : NB_SHAPE_COMPLETION;
    return !is_chat || read_setting(row, record, err);
}

static bool read_text(nb_row *row, nb_data_record *record, nb_error *err)
{
    row->shape = NB_SHAPE_TEXT;
    return is_empty_cell(&row->text, record, "text") ||
           get(&row->text, record, "text", JSON_STRING, err);
}

/* -- Preference pairs -- */

/* NULL if it has none, or if --columns names another answer to learn. */
static const char *const *find_pair_columns(const nb_data_record *record)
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

static bool has_part(nb_slice string, const void *part)
{
    return nb_slice_find(string, *(const nb_slice *)part) != NULL;
}

/* The answers are whole chats. UltraFeedback repeats their question in a column. */
static bool read_whole_chats(nb_row *row, nb_data_record *record, nb_error *err)
{
    static const char *const names[] = {"prompt", "question"};
    row->shape = NB_SHAPE_MESSAGES;
    for (size_t i = 0; i < NB_COUNT(names); i++) {
        const json_t *question = NULL;
        if (!get_optional(&question, record, names[i], err))
            return false;
        nb_slice text = nb_slice_trim(nb_slice_of_json(question));
        if (text.size > 0 &&
            !nb_json_any_string((json_t *)row->answers[NB_CHOSEN], has_part, &text))
            return nb_fail(err,
                           "\"%s\" would be lost, as \"%s\" is a whole chat without it; put it "
                           "there, or pass over it with --columns ignore=%s",
                           names[i], row->answer_columns[NB_CHOSEN], names[i]);
    }
    return read_setting(row, record, err);
}

/* OpenAI's "input" is an object with the chat and its tools. */
static bool read_request(nb_row *row, nb_data_record *record, nb_error *err)
{
    const json_t *request = nb_data_record_structure(record, "input", err);
    if (!request)
        return false;
    row->shape = NB_SHAPE_MESSAGES;
    row->messages_column = "input";
    row->messages = nb_json_member(request, "messages");
    const json_t *tools = nb_json_member(request, "tools");
    row->tools = nb_json_is_blank(tools) ? NULL : tools;
    return row->messages ? read_setting(row, record, err)
                         : nb_fail(err, "\"input\" has no \"messages\"; put the chat there");
}

/* As in TRL, three strings are plain text, and any message makes a chat. So does a system prompt.
 */
static bool read_prompt_of_pair(nb_row *row, nb_data_record *record, nb_error *err)
{
    if (!get_side(&row->prompt, record, "prompt", err) ||
        !get_optional(&row->system, record, "system", err))
        return false;
    bool is_chat = row->system || is_message_list(row->prompt) ||
                   !json_is_string(row->answers[NB_CHOSEN]) ||
                   !json_is_string(row->answers[NB_REJECTED]);
    row->shape = is_chat ? NB_SHAPE_CHAT_COMPLETION : NB_SHAPE_COMPLETION;
    return !is_chat || read_setting(row, record, err);
}

static bool read_answers(nb_row *row, nb_data_record *record, const char *const *columns,
                         nb_error *err)
{
    for (int i = NB_CHOSEN; i <= NB_REJECTED; i++) {
        const json_t **answer = &row->answers[i];
        row->answer_columns[i] = columns[i];
        if (!get_side(answer, record, columns[i], err) && !json_is_object(*answer))
            return false;
    }
    return true;
}

static bool read_pair(nb_row *row, nb_data_record *record, const char *const *columns,
                      nb_error *err)
{
    if (!read_answers(row, record, columns, err))
        return false;
    if (json_object_get(row->answers[NB_CHOSEN], "input_ids")) {
        row->shape = NB_SHAPE_TOKENS;
        return true;
    }
    bool is_whole = nb_message_is_prompt(json_array_get(row->answers[NB_CHOSEN], 0));
    if (is_whole != nb_message_is_prompt(json_array_get(row->answers[NB_REJECTED], 0)))
        return nb_fail(err,
                       "only one of \"%s\" and \"%s\" starts with the prompt; write both alike",
                       columns[NB_CHOSEN], columns[NB_REJECTED]);
    if (is_whole)
        return read_whole_chats(row, record, err);
    for (size_t i = 0; i < NB_COUNT(chat_columns); i++)
        if (nb_data_record_has_value(record, chat_columns[i]))
            return read_messages(row, record, chat_columns[i], err);
    if (columns == pairs[OPENAI_PAIR] && nb_data_record_has_value(record, "input"))
        return read_request(row, record, err);
    if (nb_data_record_has_value(record, "prompt"))
        return read_prompt_of_pair(row, record, err);
    for (size_t i = 0; i < NB_COUNT(exchanges); i++) {
        if (!nb_data_record_has_value(record, exchanges[i].question))
            continue;
        row->shape = exchanges[i].shape;
        return get_words(&row->prompt, record, exchanges[i].question, err) &&
               read_background(row, record, err);
    }
    row->shape = NB_SHAPE_COMPLETION;
    return (json_is_string(row->answers[NB_CHOSEN]) && json_is_string(row->answers[NB_REJECTED])) ||
           nb_fail(err, "\"%s\" and \"%s\" answer no prompt; add \"prompt\", or start both with it",
                   columns[NB_CHOSEN], columns[NB_REJECTED]);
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
    for (size_t i = 0; i < NB_COUNT(exchanges); i++)
        lacks |= nb_data_record_has_value(record, exchanges[i].question) &&
                 nb_data_record_has_field(record, exchanges[i].answer);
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
    for (size_t i = 0; i < NB_COUNT(chat_columns); i++)
        if (has(record, chat_columns[i])) {
            *ok = read_messages(row, record, chat_columns[i], err);
            return true;
        }
    for (size_t i = 0; i < NB_COUNT(exchanges); i++)
        if (has(record, exchanges[i].question) && has_answer(record, exchanges[i].answer)) {
            *ok = read_exchange(row, record, &exchanges[i], err);
            return true;
        }
    if (!has(record, "text") || lacks_its_answer(record))
        return false;
    *ok = read_text(row, record, err);
    return true;
}

static bool read_first_shape(nb_row *row, nb_data_record *record, nb_error *err)
{
    *row = (nb_row){0};
    const char *const *pair = find_pair_columns(record);
    bool are_notes = pair && is_note(record, pair[NB_CHOSEN]) && is_note(record, pair[NB_REJECTED]);
    if (pair && !are_notes && !nb_data_record_has_value(record, "input_ids"))
        return read_pair(row, record, pair, err);
    bool ok = false;
    /* If values are missing, the later tries go by the columns alone, so that the message can name
     * the one that is empty. */
    if (!try_shapes(&ok, row, record, nb_data_record_has_value, nb_data_record_has_value, err) &&
        !try_shapes(&ok, row, record, nb_data_record_has_value, nb_data_record_has_field, err) &&
        !try_shapes(&ok, row, record, nb_data_record_has_field, nb_data_record_has_field, err))
        return pair ? read_pair(row, record, pair, err) : refuse_unknown_keys(record, err);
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

bool nb_row_recognize(nb_row *row, nb_data_record *record, nb_error *err)
{
    bool ok = read_first_shape(row, record, err);
    nb_error second_problem;
    if (nb_data_record_narrow_to_renamed(record))
        return read_first_shape(row, record, ok ? err : &second_problem);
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
