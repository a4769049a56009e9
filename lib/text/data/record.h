/* A record's named fields. A value is parsed only when it is asked for, so a field that nothing
 * uses costs little and may hold what jansson refuses: NaN, huge integers, half an emoji. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"
#include "text/data/columns.h"

typedef struct {
    nb_name name;
    json_t *unescaped_name; /* owns the name, if it was written with escapes */
    const char *ours;       /* the name that --columns gives it, or NULL */
    bool is_hidden;
    const char *text; /* the value as it was written */
    size_t size;
    json_t *value; /* NULL until it is asked for */
} nb_field;

/* The name that it goes by. */
nb_name nb_field_key(const nb_field *field);

/* A zeroed struct has no fields. */
typedef struct {
    nb_field *fields;
    size_t count, capacity;
    bool has_cells;     /* the values are a table's text, not JSON */
    uint32_t renamings; /* a bit for each of --columns that found its field */
} nb_data_record;

/* Borrows a JSON object's packed members (see json_scan.h). */
void nb_data_record_from_members(nb_data_record *record, nb_slice members);
/* Borrows a table's names and one row's cells, both packed. */
void nb_data_record_from_cells(nb_data_record *record, nb_name names, nb_name cells);
void nb_data_record_free(nb_data_record *record);

/* Borrows the columns. A renamed field hides one that has our name already. */
void nb_data_record_rename(nb_data_record *record, const nb_columns *columns);
/* If renamed fields of those that decide a shape have values and none has been asked for, hides the
 * others of that kind, forgets what has been asked for, and returns true. */
bool nb_data_record_narrow_to_renamed(nb_data_record *record);

/* A name is in lower case, and finds a field in any case and with any space around it. */
bool nb_data_record_has_field(const nb_data_record *record, const char *name);
/* False too for an empty cell, and for null and NaN, which is how tables export one. */
bool nb_data_record_has_value(const nb_data_record *record, const char *name);
/* The field that has such a value, or NULL. */
const nb_field *nb_data_record_field(const nb_data_record *record, const char *name);
/* A value that the record owns. Refuses one that is absent, empty in that sense, or broken. */
const json_t *nb_data_record_value(nb_data_record *record, const char *name, nb_error *err);

/* The same, but a table's cell is read as a list or an object if it spells one. */
const json_t *nb_data_record_structure(nb_data_record *record, const char *name, nb_error *err);

/* An empty string that the record owns, if the table has that column and its cell is empty. */
const json_t *nb_data_record_empty_cell(nb_data_record *record, const char *name);

/* Whether the field has a value that nb_data_record_value has not been asked for. */
bool nb_data_record_is_unread(const nb_data_record *record, const nb_field *field);
/* Its value, which the caller owns, or NULL if that is broken. It stays unread. */
json_t *nb_data_record_parse_field(const nb_data_record *record, const nb_field *field);

/* Appends the first few names, for a message. */
void nb_data_record_list_names(const nb_data_record *record, nb_buffer *out);
