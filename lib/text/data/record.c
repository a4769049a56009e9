#include "text/data/record.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum { MAX_LISTED_NAMES = 8, MAX_LISTED_NAME_BYTES = 60 };

typedef struct {
    const char *at, *end;
} cursor;

static bool is_at(const cursor *c, const char *any_of)
{
    return c->at < c->end && *c->at && strchr(any_of, *c->at);
}

static void skip_space(cursor *c)
{
    while (is_at(c, " \t\r\n"))
        c->at++;
}

/* Passes a punctuation mark, if it comes next, and the space around it. */
static bool take(cursor *c, const char *mark)
{
    skip_space(c);
    if (!is_at(c, mark))
        return false;
    c->at++;
    skip_space(c);
    return true;
}

static bool skip_string(cursor *c)
{
    if (!is_at(c, "\""))
        return false;
    for (c->at++; c->at < c->end && *c->at != '"'; c->at++)
        if (*c->at == '\\' && c->at + 1 < c->end)
            c->at++;
    if (c->at == c->end)
        return false;
    c->at++;
    return true;
}

static bool skip_container(cursor *c)
{
    for (size_t depth = 0; c->at < c->end;) {
        if (*c->at == '"') {
            if (!skip_string(c))
                return false;
            continue;
        }
        char byte = *c->at++;
        if (byte == '[' || byte == '{')
            depth++;
        else if ((byte == ']' || byte == '}') && --depth == 0)
            return true;
    }
    return false;
}

/* Finds a value's end without judging what it holds. */
static bool skip_value(cursor *c)
{
    if (is_at(c, "\""))
        return skip_string(c);
    if (is_at(c, "[{"))
        return skip_container(c);
    const char *start = c->at;
    while (c->at < c->end && !is_at(c, " \t\r\n,:\"[]{}"))
        c->at++;
    return c->at > start;
}

static bool add_member(nb_record *record, cursor *c)
{
    const char *name = c->at;
    if (!skip_string(c))
        return false;
    size_t name_size = (size_t)(c->at - name);
    if (!take(c, ":"))
        return false;
    const char *value = c->at;
    if (!skip_value(c))
        return false;

    if (record->count == record->capacity) {
        record->capacity = 2 * record->capacity + 4;
        record->fields = nb_realloc(record->fields, record->capacity, sizeof *record->fields);
    }
    /* A name that does not parse is none that we look for. */
    json_t *parsed_name = json_loadb(name, name_size, JSON_DECODE_ANY, NULL);
    if (parsed_name)
        record->fields[record->count++] =
            (nb_field){.name = parsed_name, .text = value, .size = (size_t)(c->at - value)};
    return true;
}

static bool add_members(nb_record *record, cursor *c)
{
    if (take(c, "}"))
        return true;
    do {
        if (!add_member(record, c))
            return false;
    } while (take(c, ","));
    return take(c, "}");
}

bool nb_record_parse(nb_record *record, const char *text, size_t size_bytes, nb_error *err)
{
    cursor c = {text, text + size_bytes};
    if (!take(&c, "{"))
        return nb_fail(err, "the row is not a JSON object; write it like {\"text\": \"...\"}");
    if (add_members(record, &c))
        return c.at == c.end ||
               nb_fail(err, "more follows the row's closing }; put each row on a line of its own");
    if (c.at == c.end)
        return nb_fail(err, "the line ends within the row; complete the row or, if it goes on "
                            "below, put each on one line: jq -c . FILE > converted.jsonl");
    return nb_fail(err, "the row is not valid JSON at byte %td; check its commas and double quotes",
                   c.at - text + 1);
}

void nb_record_free(nb_record *record)
{
    for (size_t i = 0; i < record->count; i++) {
        json_decref(record->fields[i].name);
        json_decref(record->fields[i].value);
    }
    free(record->fields);
    *record = (nb_record){0};
}

/* Of fields with one name the last counts, as in Python. */
static nb_field *find_field(const nb_record *record, const char *name)
{
    for (size_t i = record->count; i-- > 0;)
        if (strcmp(json_string_value(record->fields[i].name), name) == 0)
            return &record->fields[i];
    return NULL;
}

static bool is_written_as(const nb_field *field, const char *text)
{
    return field->size == strlen(text) && memcmp(field->text, text, field->size) == 0;
}

static bool is_empty_cell(const nb_field *field)
{
    return is_written_as(field, "null") || is_written_as(field, "NaN");
}

bool nb_record_has_field(const nb_record *record, const char *name)
{
    return find_field(record, name) != NULL;
}

bool nb_record_has_value(const nb_record *record, const char *name)
{
    const nb_field *field = find_field(record, name);
    return field && !is_empty_cell(field);
}

static bool parse_value(nb_field *field, const char *name, nb_error *err)
{
    if (is_empty_cell(field))
        return nb_fail(err, "\"%s\" is %.*s; fill it in or remove the row", name, (int)field->size,
                       field->text);
    json_error_t problem;
    field->value = json_loadb(field->text, field->size, JSON_DECODE_ANY | JSON_ALLOW_NUL, &problem);
    if (field->value)
        return true;
    if (json_error_code(&problem) == json_error_invalid_utf8)
        return nb_fail(err, "\"%s\" is not UTF-8; convert the file, for example with iconv", name);
    return nb_fail(err, "\"%s\" is not valid JSON (%s); repair or remove the row", name,
                   problem.text);
}

const json_t *nb_record_value(nb_record *record, const char *name, nb_error *err)
{
    nb_field *field = find_field(record, name);
    if (!field) {
        nb_fail(err, "\"%s\" is missing; add it or remove the row", name);
        return NULL;
    }
    return field->value || parse_value(field, name, err) ? field->value : NULL;
}

void nb_record_list_names(const nb_record *record, nb_buffer *out)
{
    for (size_t i = 0; i < NB_MIN(record->count, MAX_LISTED_NAMES); i++) {
        char *name = nb_format("%s\"%.*s\"", i > 0 ? ", " : "", MAX_LISTED_NAME_BYTES,
                               json_string_value(record->fields[i].name));
        nb_buffer_append_text(out, name);
        free(name);
    }
    if (record->count == 0)
        nb_buffer_append_text(out, "no keys");
    if (record->count > MAX_LISTED_NAMES)
        nb_buffer_append_text(out, " and more");
}
