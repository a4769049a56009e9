/* A record's named fields. A value is parsed only when it is asked for, so a field that nothing
 * uses costs little and may hold what jansson refuses: NaN, huge integers, half an emoji. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"

typedef struct {
    json_t *name;
    const char *text; /* the value as it was written */
    size_t size;
    json_t *value; /* NULL until it is asked for */
} nb_field;

/* A zeroed struct has no fields. */
typedef struct {
    nb_field *fields;
    size_t count, capacity;
} nb_record;

/* Finds the members of a JSON object, whose text the record borrows. The caller frees the record
 * even on failure. */
bool nb_record_parse(nb_record *record, const char *text, size_t size_bytes, nb_error *err);
void nb_record_free(nb_record *record);

bool nb_record_has_field(const nb_record *record, const char *name);
/* False too for null and NaN, which is how tables write an empty cell. */
bool nb_record_has_value(const nb_record *record, const char *name);
/* A value that the record owns. Refuses one that is absent, empty in that sense, or broken. */
const json_t *nb_record_value(nb_record *record, const char *name, nb_error *err);

/* Appends the first few names, for a message. */
void nb_record_list_names(const nb_record *record, nb_buffer *out);
