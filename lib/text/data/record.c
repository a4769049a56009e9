#include "text/data/record.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/data/cell_value.h"
#include "text/data/known_columns.h"
#include "text/data/packed.h"

enum { MAX_LISTED_NAMES = 8, MAX_LISTED_NAME_BYTES = 60 };

static void add_field(nb_data_record *record, nb_field field)
{
    if (record->count == record->capacity) {
        record->capacity = 2 * record->capacity + 4;
        record->fields = nb_realloc(record->fields, record->capacity, sizeof *record->fields);
    }
    record->fields[record->count++] = field;
}

void nb_data_record_from_members(nb_data_record *record, nb_slice members)
{
    while (members.size > 0) {
        nb_slice quoted = nb_packed_take(&members), value = nb_packed_take(&members);
        nb_field field = {
            {quoted.text + 1, quoted.size - 2}, .text = value.text, .size = value.size};
        if (memchr(quoted.text, '\\', quoted.size))
            field.unescaped_name = json_loadb(quoted.text, quoted.size, JSON_DECODE_ANY, NULL);
        /* A name that does not parse stays as it was written, and is none that we look for. */
        if (field.unescaped_name)
            field.name = nb_slice_of_json(field.unescaped_name);
        field.name = nb_name_trim(field.name);
        add_field(record, field);
    }
}

void nb_data_record_from_cells(nb_data_record *record, nb_name names, nb_name cells)
{
    record->has_cells = true;
    while (names.size > 0) {
        nb_name name = nb_packed_take(&names), cell = nb_packed_take(&cells);
        add_field(record, (nb_field){name, .text = cell.text, .size = cell.size});
    }
}

void nb_data_record_free(nb_data_record *record)
{
    for (size_t i = 0; i < record->count; i++) {
        json_decref(record->fields[i].unescaped_name);
        json_decref(record->fields[i].value);
    }
    free(record->fields);
    *record = (nb_data_record){0};
}

static bool is_spelled(const char *text, size_t size_bytes, nb_name spelling)
{
    return size_bytes == spelling.size && memcmp(text, spelling.text, size_bytes) == 0;
}

nb_name nb_field_key(const nb_field *field)
{
    return field->ours ? nb_slice_of_text(field->ours) : field->name;
}

static bool is_empty(const nb_data_record *record, const nb_field *field)
{
    if (!record->has_cells)
        return is_spelled(field->text, field->size, nb_slice_of_text("null")) ||
               is_spelled(field->text, field->size, nb_slice_of_text("NaN"));
    for (size_t i = 0; i < field->size; i++)
        if (field->text[i] != ' ' && field->text[i] != '\t' && field->text[i] != '\n')
            return false;
    return true;
}

/* A renamed field is a copy, so that one column may serve as two. */
void nb_data_record_rename(nb_data_record *record, const nb_columns *columns)
{
    size_t written_count = record->count;
    for (size_t r = 0; r < columns->count; r++) {
        const nb_renaming *renaming = &columns->renamings[r];
        for (size_t i = 0; i < written_count; i++) {
            nb_field copy = record->fields[i];
            if (!nb_names_match(copy.name, renaming->theirs))
                continue;
            record->fields[i].is_hidden = true;
            if (nb_renaming_ignores(renaming))
                continue;
            add_field(record, (nb_field){copy.name, .ours = renaming->ours, .text = copy.text,
                                         .size = copy.size});
            record->renamings |= 1U << r;
        }
        for (size_t i = 0; record->renamings >> r & 1 && i < written_count; i++)
            record->fields[i].is_hidden |=
                nb_names_match(record->fields[i].name, nb_slice_of_text(renaming->ours));
    }
}

bool nb_data_record_narrow_to_renamed(nb_data_record *record)
{
    bool has_renamed = false;
    for (size_t i = 0; i < record->count; i++) {
        const nb_field *field = &record->fields[i];
        if (!field->ours || !nb_known_column_find(nb_field_key(field)).decides_shape)
            continue;
        if (field->value)
            return false;
        has_renamed |= !is_empty(record, field);
    }
    for (size_t i = 0; has_renamed && i < record->count; i++) {
        nb_field *field = &record->fields[i];
        field->is_hidden |= !field->ours && nb_known_column_find(field->name).decides_shape;
        json_decref(field->value);
        field->value = NULL;
    }
    return has_renamed;
}

/* How well a field fits a name, from 0 for not at all. Having a value beats the exact spelling. */
static int rank_of(const nb_data_record *record, const nb_field *field, nb_name name)
{
    nb_name own = nb_field_key(field);
    if (field->is_hidden || own.size != name.size || !nb_names_match(own, name))
        return 0;
    return 1 + is_spelled(own.text, own.size, name) + 2 * !is_empty(record, field);
}

/* Of a JSON object's members with the very same name the last counts, as in Python. Any other field
 * that answers as well, with another value, is a rival. */
static nb_field *find_field(const nb_data_record *record, const char *name, const nb_field **rival)
{
    nb_field *best = NULL;
    nb_name wanted = nb_slice_of_text(name);
    int best_rank = 0;
    *rival = NULL;
    for (size_t i = 0; i < record->count; i++) {
        nb_field *field = &record->fields[i];
        int rank = rank_of(record, field, wanted);
        if (rank == 0 || rank < best_rank)
            continue;
        if (rank > best_rank)
            *rival = NULL;
        else if ((record->has_cells ||
                  !is_spelled(best->name.text, best->name.size, field->name)) &&
                 !is_spelled(best->text, best->size, (nb_name){field->text, field->size}))
            *rival = best;
        best = field;
        best_rank = rank;
    }
    return best;
}

bool nb_data_record_has_field(const nb_data_record *record, const char *name)
{
    const nb_field *rival;
    return find_field(record, name, &rival) != NULL;
}

const nb_field *nb_data_record_field(const nb_data_record *record, const char *name)
{
    const nb_field *rival, *field = find_field(record, name, &rival);
    return field && !is_empty(record, field) ? field : NULL;
}

bool nb_data_record_has_value(const nb_data_record *record, const char *name)
{
    return nb_data_record_field(record, name) != NULL;
}

const json_t *nb_data_record_empty_cell(nb_data_record *record, const char *name)
{
    const nb_field *rival;
    nb_field *field = find_field(record, name, &rival);
    if (!record->has_cells || !field || !is_empty(record, field))
        return NULL;
    if (!field->value)
        field->value = json_string("");
    return field->value;
}

bool nb_data_record_is_unread(const nb_data_record *record, const nb_field *field)
{
    return !field->is_hidden && !field->value && !is_empty(record, field);
}

static int listed_size(const nb_field *field)
{
    return (int)NB_MIN(field->name.size, MAX_LISTED_NAME_BYTES);
}

static json_t *parse_json(const nb_field *field, nb_error *err)
{
    json_error_t problem;
    json_t *value =
        json_loadb(field->text, field->size, JSON_DECODE_ANY | JSON_ALLOW_NUL, &problem);
    if (value)
        return value;
    if (json_error_code(&problem) == json_error_invalid_utf8)
        nb_fail(err, "is not UTF-8; convert the file from its encoding, as in iconv -f "
                     "WINDOWS-1252 -t UTF-8");
    else
        nb_fail(err, "is not valid JSON (%s); repair or remove the row", problem.text);
    return NULL;
}

/* The message goes on from the field's name. */
static json_t *parse_value(const nb_data_record *record, const nb_field *field,
                           const nb_field *rival, const char *name, nb_error *err)
{
    nb_name written =
        record->has_cells ? nb_slice_of_text("empty") : (nb_name){field->text, field->size};
    if (is_empty(record, field))
        nb_fail(err, "is %.*s; fill it in or remove the row", (int)written.size, written.text);
    else if (rival)
        nb_fail(err, "and \"%.*s\" differ, and either could be meant; rename one",
                listed_size(rival), rival->name.text);
    else
        return record->has_cells ? nb_cell_value((nb_name){field->text, field->size}, name, err)
                                 : parse_json(field, err);
    return NULL;
}

const json_t *nb_data_record_value(nb_data_record *record, const char *name, nb_error *err)
{
    const nb_field *rival;
    nb_field *field = find_field(record, name, &rival);
    if (!field) {
        nb_fail(err, "\"%s\" is missing; add it or remove the row", name);
        return NULL;
    }
    if (!field->value)
        field->value = parse_value(record, field, rival, name, err);
    if (!field->value)
        nb_fail(err, "\"%.*s\" %s", listed_size(field), field->name.text, err->message);
    return field->value;
}

const json_t *nb_data_record_structure(nb_data_record *record, const char *name, nb_error *err)
{
    const nb_field *rival;
    nb_field *field = find_field(record, name, &rival);
    if (record->has_cells && field && !rival && !field->value)
        field->value = nb_cell_list((nb_name){field->text, field->size});
    return nb_data_record_value(record, name, err);
}

json_t *nb_data_record_parse_field(const nb_data_record *record, const nb_field *field)
{
    nb_error ignored;
    if (!record->has_cells)
        return parse_json(field, &ignored);
    nb_name cell = {field->text, field->size};
    json_t *list = nb_cell_list(cell);
    return list ? list : nb_cell_value(cell, "", &ignored);
}

void nb_data_record_list_names(const nb_data_record *record, nb_buffer *out)
{
    size_t listed = 0;
    for (size_t i = 0; i < record->count; i++) {
        const nb_field *field = &record->fields[i];
        if (field->is_hidden || listed++ >= MAX_LISTED_NAMES)
            continue;
        nb_buffer_printf(out, "%s\"%.*s\"%s%s", listed > 1 ? ", " : "", listed_size(field),
                         field->name.text, field->ours ? " as " : "",
                         field->ours ? field->ours : "");
    }
    if (listed == 0)
        nb_buffer_append_text(out, "no keys");
    if (listed > MAX_LISTED_NAMES)
        nb_buffer_append_text(out, " and more");
}
