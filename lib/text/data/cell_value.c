#include "text/data/cell_value.h"

#include <string.h>

#include "base/buffer.h"
#include "text/data/known_columns.h"
#include "text/data/python_literal.h"
#include "text/tokenizer/utf8.h"

static json_t *parse_list(nb_name cell, json_error_t *problem)
{
    json_t *value = json_loadb(cell.text, cell.size, JSON_ALLOW_NUL, problem);
    if (value)
        return value;
    nb_buffer json = {0};
    nb_python_to_json(&json, cell);
    value = json_loadb(json.data, json.size, JSON_ALLOW_NUL, NULL);
    nb_buffer_free(&json);
    return value;
}

json_t *nb_cell_list(nb_name cell)
{
    json_error_t problem;
    return parse_list(cell, &problem);
}

static bool is_message(json_t *object)
{
    const char *key;
    const json_t *value;
    bool has_speaker = false, has_words = false;
    json_object_foreach (object, key, value) {
        has_speaker |= strcasecmp(key, "role") == 0 || strcasecmp(key, "from") == 0;
        has_words |= strcasecmp(key, "content") == 0 || strcasecmp(key, "value") == 0 ||
                     strcasecmp(key, "tool_calls") == 0;
    }
    return has_speaker && has_words;
}

json_t *nb_cell_value(nb_name cell, const char *column, nb_error *err)
{
    if (nb_utf8_valid_size(cell.text, cell.size) != cell.size) {
        nb_fail(err, "is not UTF-8; save the file as UTF-8, or convert it from its encoding, as in "
                     "iconv -f WINDOWS-1252 -t UTF-8");
        return NULL;
    }
    json_error_t problem;
    nb_cell_kind kind = nb_known_column_find(nb_slice_of_text(column)).cell;
    if (kind == NB_CELL_LIST) {
        json_t *list = parse_list(cell, &problem);
        if (!list)
            nb_fail(err, "is not a list in JSON (%s); repair or remove the row", problem.text);
        return list;
    }
    size_t head_size = NB_MIN(cell.size, 4);
    bool may_be_message = kind == NB_CELL_ANSWER && memchr(cell.text, '{', head_size);
    if (may_be_message || (kind != NB_CELL_TEXT && memchr(cell.text, '[', head_size))) {
        json_t *value = parse_list(cell, &problem);
        if (is_message(json_array_get(value, 0)) ||
            (may_be_message && (is_message(value) || json_object_get(value, "input_ids"))))
            return value;
        json_decref(value);
    }
    return json_stringn_nocheck(cell.text, cell.size);
}
