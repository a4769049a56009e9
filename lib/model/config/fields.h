/* Typed members of the JSON objects that configure models and adapters. Each reader leaves *value
 * alone if the member is absent or null, so the caller sets the default first. Messages name the
 * key; the caller adds the file. */
#pragma once

#include <stdint.h>

#include "base/json.h"

bool nb_field_require(const json_t *object, const char *key, nb_error *err);
bool nb_field_integer(int32_t *value, const json_t *object, const char *key, int32_t min,
                      int32_t max, nb_error *err);
/* Required, and from 1 to max. */
bool nb_field_size(int32_t *value, const json_t *object, const char *key, int32_t max,
                   nb_error *err);
/* For a rate of dropout that nibble does not apply. */
bool nb_field_require_zero(const json_t *object, const char *key, nb_error *err);
bool nb_field_number(double *value, const json_t *object, const char *key, double min, double max,
                     nb_error *err);
bool nb_field_flag(bool *value, const json_t *object, const char *key, nb_error *err);
/* The text is borrowed from the object. */
bool nb_field_text(const char **value, const json_t *object, const char *key, nb_error *err);

/* Whether Python would take the member as true: it is not absent, null, false, zero or empty. */
bool nb_field_is_set(const json_t *object, const char *key);
