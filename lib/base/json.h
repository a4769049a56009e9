/* jansson, with our errors. The caller releases results with json_decref. */
#pragma once

#include <jansson.h>
#include <sys/types.h>

#include "base/error.h"

/* Parses an object, after any byte-order mark. `origin` names the text in messages. */
json_t *nb_json_parse(const char *text, size_t size_bytes, size_t jansson_flags, const char *origin,
                      nb_error *err);
/* Reads a file that holds one object. */
json_t *nb_json_read(const char *path, size_t jansson_flags, nb_error *err);
/* Writes an indented file atomically. */
bool nb_json_write(const char *path, const json_t *value, mode_t mode, nb_error *err);

/* An object's member; NULL if it is absent or null, or if `object` is no object. */
json_t *nb_json_get(const json_t *object, const char *key);
/* The same for a member that must be a string. */
const char *nb_json_text(const json_t *object, const char *key);

/* Consumes a value of our own making, and gives it as one line of text. The caller frees it. */
char *nb_json_line(json_t *value);
