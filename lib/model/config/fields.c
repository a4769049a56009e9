#include "model/config/fields.h"

#include <math.h>

bool nb_field_require(const json_t *object, const char *key, nb_error *err)
{
    return nb_json_get(object, key) ||
           nb_fail(err, "%s is missing; restore it or check that this is the right file", key);
}

bool nb_field_integer(int32_t *value, const json_t *object, const char *key, int32_t min,
                      int32_t max, nb_error *err)
{
    const json_t *member = nb_json_get(object, key);
    if (!member)
        return true;
    double number = json_number_value(member);
    if (!json_is_number(member) || number != floor(number) || number < min || number > max)
        return nb_fail(err, "%s must be a whole number from %d to %d", key, min, max);
    *value = (int32_t)number;
    return true;
}

bool nb_field_size(int32_t *value, const json_t *object, const char *key, int32_t max,
                   nb_error *err)
{
    return nb_field_require(object, key, err) && nb_field_integer(value, object, key, 1, max, err);
}

bool nb_field_number(double *value, const json_t *object, const char *key, double min, double max,
                     nb_error *err)
{
    const json_t *member = nb_json_get(object, key);
    if (!member)
        return true;
    double number = json_number_value(member);
    if (!json_is_number(member) || number < min || number > max)
        return nb_fail(err, "%s must be a number from %g to %g", key, min, max);
    *value = number;
    return true;
}

bool nb_field_require_zero(const json_t *object, const char *key, nb_error *err)
{
    double rate = 0;
    return nb_field_number(&rate, object, key, 0, 1, err) &&
           (rate == 0 || nb_fail(err, "%s %g is not supported; set it to 0", key, rate));
}

bool nb_field_flag(bool *value, const json_t *object, const char *key, nb_error *err)
{
    const json_t *member = nb_json_get(object, key);
    if (!member)
        return true;
    if (!json_is_boolean(member))
        return nb_fail(err, "%s must be true or false", key);
    *value = json_is_true(member);
    return true;
}

bool nb_field_text(const char **value, const json_t *object, const char *key, nb_error *err)
{
    const json_t *member = nb_json_get(object, key);
    if (!member)
        return true;
    if (!json_is_string(member))
        return nb_fail(err, "%s must be a string", key);
    *value = json_string_value(member);
    return true;
}

bool nb_field_is_set(const json_t *object, const char *key)
{
    /* Each of jansson's getters gives zero for a value of another type. */
    const json_t *member = json_object_get(object, key);
    return json_is_true(member) || json_number_value(member) != 0 ||
           json_string_length(member) > 0 || json_array_size(member) > 0 ||
           json_object_size(member) > 0;
}
