#include "text/data/unread.h"

#include <string.h>

#include "text/chat/json_fields.h"
#include "text/chat/keys.h"
#include "text/chat/marks.h"
#include "text/tokenizer/encoding.h"

#define OR_IGNORE ", or pass over it with --columns ignore=%.*s"

static const char *const remedies[NB_HOLDS_COUNT] = {
    [NB_HOLDS_PREFERENCE] =
        "is half of a preference pair; name both halves, as in --columns "
        "chosen=NAME,rejected=NAME, name the one to learn, as in --columns answer=NAME",
    [NB_HOLDS_MEDIA] = "is not text, and only text can be trained on; remove the row",
    [NB_HOLDS_PROMPT] = "would be lost, as a row of this shape does not read it; put it into the "
                        "row's text, name the columns of a chat, as in --columns "
                        "question=prompt,answer=completion",
    [NB_HOLDS_REASONING] =
        "would be lost; put it into the answer, name it beside a question and an "
        "answer, as in --columns reasoning=NAME",
    [NB_HOLDS_QUESTION] = "would be lost; put it into the row's text, name it as in --columns "
                          "context=NAME",
    [NB_HOLDS_ANSWER] = "would be lost, as only \"text\" is read; name the two as in --columns "
                        "question=text,answer=NAME",
};

/* For a message, which has only so much room. */
static int shown_size(const nb_field *field)
{
    return (int)NB_MIN(field->name.size, 60);
}

/* -- Content -- */

static bool has_chosen_as_answer(const nb_data_record *record)
{
    for (size_t i = 0; i < record->count; i++) {
        const nb_field *field = &record->fields[i];
        if (field->value && nb_key_holds(field->name) == NB_HOLDS_PREFERENCE)
            return true;
    }
    return false;
}

static bool matters(nb_content_kind kind, const nb_row *row, const nb_data_record *record)
{
    switch (kind) {
    case NB_HOLDS_PREFERENCE:
        return !has_chosen_as_answer(record);
    case NB_HOLDS_MEDIA:
        return true;
    case NB_HOLDS_PROMPT:
    case NB_HOLDS_REASONING:
        return row->shape != NB_SHAPE_TOKENS;
    case NB_HOLDS_QUESTION:
        return row->prompt != NULL;
    case NB_HOLDS_ANSWER:
        return row->messages || row->text;
    default:
        return false;
    }
}

static bool holds(nb_slice string, const void *part)
{
    return nb_slice_find(string, *(const nb_slice *)part) != NULL;
}

/* Data sets often keep the columns from which they made their chats or texts. */
static bool is_lost(nb_slice string, const void *context)
{
    const nb_data_record *record = context;
    nb_slice part = nb_slice_trim(string);
    if (part.size == 0 || nb_is_mere_setting(part))
        return false;
    for (size_t i = 0; i < record->count; i++)
        if (nb_json_any_string(record->fields[i].value, holds, &part))
            return false;
    return true;
}

bool nb_field_would_be_lost(const nb_data_record *record, const nb_field *field)
{
    json_t *value = nb_data_record_parse_field(record, field);
    /* A copy of a chat may have other words for the roles. */
    for (size_t i = 0; i < json_array_size(value); i++) {
        json_object_del(json_array_get(value, i), "role");
        json_object_del(json_array_get(value, i), "from");
    }
    bool loses = !value || nb_json_any_string(value, is_lost, record);
    json_decref(value);
    return loses;
}

static bool has_items(const nb_data_record *record, const nb_field *field)
{
    json_t *value = nb_data_record_parse_field(record, field);
    bool has = json_array_size(value) > 0;
    json_decref(value);
    return has;
}

/* By its last word: "user_query" does, and "query_id" does not. */
static bool may_hold_question(nb_slice key)
{
    nb_slice word = {0};
    while (key.size > 0)
        word = nb_key_take_word(&key);
    return word.size > 0 &&
           nb_key_is_in(" prompt question query q problem statement request text content message "
                        "messages chat conversation conversations dialog dialogue ",
                        word);
}

/* Several words, or a script that has no spaces; not an id or a label. */
static bool holds_phrase(const nb_data_record *record, const nb_field *field)
{
    json_t *value = nb_data_record_parse_field(record, field);
    bool holds = false;
    for (const char *at = json_string_value(value); at && *at; at++)
        holds |= *at == ' ' || (unsigned char)*at > 0x7f;
    json_decref(value);
    return holds;
}

/* Two answers alone make a pair, so a question in a column of another name would go unnoticed. */
static bool check_content_of_pair(const nb_row *row, const nb_data_record *record,
                                  const nb_field *field, nb_content_kind kind, nb_error *err)
{
    bool lacks_prompt = !row->prompt && !row->messages && json_is_string(row->answers[NB_CHOSEN]);
    bool may_matter = kind != NB_HOLDS_NOTHING || may_hold_question(nb_field_key(field)) ||
                      (lacks_prompt && holds_phrase(record, field));
    if (!may_matter || !nb_field_would_be_lost(record, field))
        return true;
    const char *remedy =
        kind == NB_HOLDS_ANSWER || kind == NB_HOLDS_PREFERENCE
            ? "name it as in --columns chosen=NAME"
        : kind == NB_HOLDS_REASONING
            ? "put it into an answer"
            : "put it into the pair's prompt, name it as in --columns question=NAME";
    return nb_fail(
        err, "\"%.*s\" would be lost, as this preference pair does not read it; %s" OR_IGNORE,
        shown_size(field), field->name.text, remedy, shown_size(field), field->name.text);
}

static bool check_content(nb_row *row, const nb_data_record *record, const nb_field *field,
                          nb_error *err)
{
    nb_content_kind kind = nb_key_holds(nb_field_key(field));
    if (row->answers[NB_CHOSEN] && row->shape != NB_SHAPE_TOKENS && kind != NB_HOLDS_MEDIA)
        return check_content_of_pair(row, record, field, kind, err);
    if (!matters(kind, row, record))
        return true;
    bool loses = (kind == NB_HOLDS_MEDIA && has_items(record, field)) ||
                 nb_field_would_be_lost(record, field);
    bool is_spare = kind == NB_HOLDS_ANSWER && row->messages;
    if (loses && is_spare)
        row->spare_answer = field->name;
    return !loses || is_spare ||
           nb_fail(err, "\"%.*s\" %s" OR_IGNORE, shown_size(field), field->name.text,
                   remedies[kind], shown_size(field), field->name.text);
}

/* -- Marks -- */

/* The first token is never trained. */
static bool labels_agree(const nb_row *row, nb_slice key, const json_t *flags)
{
    if (json_array_size(flags) != json_array_size(row->input_ids))
        return false;
    for (size_t i = 1; i < json_array_size(flags); i++)
        if (json_integer_value(json_array_get(row->labels, i)) != NB_NOT_TRAINED &&
            nb_wish_of_item(key, json_array_get(flags, i)) != NB_WISH_TRAIN)
            return false;
    return true;
}

static nb_wish wish_of_field(const nb_row *row, nb_slice key, const json_t *value)
{
    /* A text's label is its class, and a question's may be. In the shapes of KTO's data, 0 too
     * means a bad answer. */
    bool is_label = nb_key_is_in(" label kto_tag ", key);
    if (is_label && !row->completion && !row->messages)
        return NB_WISH_TRAIN;
    if (is_label && row->shape != NB_SHAPE_ALPACA && row->shape != NB_SHAPE_QUESTION &&
        nb_wish_of_item(key, value) == NB_WISH_LEAVE_OUT)
        return NB_WISH_LEAVE_OUT;
    nb_wish wish = nb_wish_of(key, value, NB_KEY_OF_ROW);
    if (wish != NB_WISH_PARTS || !row->input_ids)
        return wish;
    nb_error ignored;
    json_t *flags = nb_json_unquote(value, JSON_ARRAY, "", &ignored);
    bool agree = labels_agree(row, key, flags);
    json_decref(flags);
    return agree ? NB_WISH_TRAIN : wish;
}

static bool check_mark(const nb_row *row, const nb_data_record *record, const nb_field *field,
                       nb_error *err)
{
    nb_slice key = nb_field_key(field);
    json_t *value =
        nb_key_may_mark(key, NB_KEY_OF_ROW) ? nb_data_record_parse_field(record, field) : NULL;
    nb_wish wish = value ? wish_of_field(row, key, value) : NB_WISH_TRAIN;
    json_decref(value);
    const char *problem =
        wish == NB_WISH_LEAVE_OUT ? "marks the row as not to be learned; remove the row"
        : wish == NB_WISH_UNCLEAR ? NB_UNCLEAR_MARK
        : row->input_ids          ? "leaves tokens out; add \"labels\", with -100 for those"
                         : "leaves parts of the row out; mark whole messages with \"weight\": 0, "
                           "give \"input_ids\" and \"labels\"";
    return wish == NB_WISH_TRAIN ||
           nb_fail(err, "\"%.*s\" %s" OR_IGNORE, shown_size(field), field->name.text, problem,
                   shown_size(field), field->name.text);
}

bool nb_row_check_unread(nb_row *row, const nb_data_record *record, nb_error *err)
{
    for (size_t i = 0; i < record->count; i++) {
        const nb_field *field = &record->fields[i];
        if (nb_data_record_is_unread(record, field) &&
            (!check_mark(row, record, field, err) || !check_content(row, record, field, err)))
            return false;
    }
    return true;
}
