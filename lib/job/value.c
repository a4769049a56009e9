#include "job/value.h"

#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/choice.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "text/chat/sources.h"

static bool parse_switch(bool *field, const char *text, nb_error *err)
{
    int index = nb_choice_find("false|true|no|yes|off|on|0|1", text);
    *field = index % 2 == 1;
    return index >= 0 || nb_fail(err, "expected true or false, not \"%s\"", text);
}

static bool parse_seed(uint64_t *field, const char *text, nb_error *err)
{
    char *end;
    errno = 0;
    *field = strtoull(text, &end, 10);
    return (isdigit((unsigned char)*text) && !*end && errno == 0) ||
           nb_fail(err, "expected a whole number from 0 to 2^64 - 1, not \"%s\"", text);
}

static bool parse_size(size_t *field, const char *text, nb_error *err)
{
    char *unit;
    double bytes = strtod(text, &unit);
    int index = nb_choice_find("B||KiB|KB|MiB|MB|GiB|GB|TiB|TB", unit + strspn(unit, " "));
    for (int power = 0; power < index / 2; power++)
        bytes *= index % 2 ? 1000 : 1024;
    if (unit == text || index < 0 || !(bytes >= 0 && bytes < 0x1p63))
        return nb_fail(err, "expected a size such as 24GiB or 500MB, not \"%s\"", text);
    *field = (size_t)bytes;
    return true;
}

static bool parse_rate(double *field, const char *text, nb_error *err)
{
    char *unit;
    *field = strtod(text, &unit);
    unit += strspn(unit, " ");
    /* "GB" would be bytes, so a bare "Gb" is refused with it. */
    if (nb_choice_find("M|Mbit|Mbit/s|Mbps", unit) >= 0)
        *field /= 1000;
    else if (nb_choice_find("|G|Gbit|Gbit/s|Gbps", unit) < 0)
        *field = 0;
    return (*field >= 1e-3 && *field <= 1e6) ||
           nb_fail(err, "expected a rate such as 10Gbit or 500Mbit, not \"%s\"", text);
}

static bool is_in_range(double number, nb_range range)
{
    return (range.ends == NB_ABOVE_MIN ? number > range.min : number >= range.min) &&
           (range.ends == NB_BELOW_MAX ? number < range.max : number <= range.max);
}

static bool parse_number(void *field, bool whole, nb_range range, const char *text, nb_error *err)
{
    char *end;
    double number = strtod(text, &end);
    if (end != text && !*end && is_in_range(number, range) && (!whole || number == floor(number))) {
        if (whole)
            *(int32_t *)field = (int32_t)number;
        else
            *(double *)field = number;
        return true;
    }
    char upper[48] = "";
    if (range.max < DBL_MAX)
        snprintf(upper, sizeof upper, " and %s %.0f",
                 range.ends == NB_BELOW_MAX ? "below" : "at most", range.max);
    return nb_fail(err, "expected a %snumber %s %.0f%s, not \"%s\"", whole ? "whole " : "",
                   range.ends == NB_ABOVE_MIN ? "above" : "of at least", range.min, upper, text);
}

/* The size of the shortest start of the text that names a file, or else of its first item. */
static size_t first_path_size(const char *text)
{
    size_t item_size = strcspn(text, ",");
    for (size_t size = item_size; size < PATH_MAX; size += 1 + strcspn(text + size + 1, ",")) {
        char *path = nb_format("%.*s", (int)size, text);
        bool is_file = nb_path_exists(path) && !nb_is_directory(path);
        free(path);
        if (is_file)
            return size;
        if (!text[size])
            break;
    }
    return item_size;
}

static void split_paths(nb_list *paths, const char *text)
{
    for (; *text; text += strspn(text, ", ")) {
        size_t size = first_path_size(text);
        if (size > 0)
            nb_list_add(paths, text, size);
        text += size;
    }
}

static void split_tokens(nb_list *tokens, const char *text)
{
    for (text += strspn(text, ","); *text; text += strspn(text, ",")) {
        size_t size_bytes = strcspn(text, ",");
        nb_list_add(tokens, text, size_bytes);
        text += size_bytes;
    }
}

static void split_list(nb_list *list, nb_value_type type, const char *text)
{
    if (type == NB_VALUE_TEXTS && *text)
        nb_list_add(list, text, strlen(text));
    else if (type == NB_VALUE_TOKENS)
        split_tokens(list, text);
    else if (type == NB_VALUE_PATHS)
        split_paths(list, text);
    else if (type == NB_VALUE_VARIABLES)
        nb_variables_split(list, text);
    else
        nb_list_split(list, text, type == NB_VALUE_WORDS ? ", " : ",");
}

static bool refuse_empty(nb_error *err)
{
    return nb_fail(err, "the value is empty; give one");
}

static bool parse_list(nb_list *list, nb_value_type type, const char *text, nb_error *err)
{
    if (type == NB_VALUE_TOKENS && strstr(text, ", "))
        return nb_fail(err,
                       "a space after a comma may or may not be part of a token; leave it out, "
                       "or give a token that starts with a space in an option of its own");
    size_t earlier_count = list->count;
    split_list(list, type, text);
    return list->count > earlier_count || refuse_empty(err);
}

bool nb_value_parse(void *field, nb_value_type type, const char *choices, nb_range range,
                    const char *text, nb_error *err)
{
    switch (type) {
    case NB_VALUE_SWITCH:
        return parse_switch(field, text, err);
    case NB_VALUE_TEXT:
        *(const char **)field = text;
        return *text || refuse_empty(err);
    case NB_VALUE_CHOICE: {
        int choice = nb_choice_find(choices, text);
        memcpy(field, &choice, sizeof choice);
        return choice >= 0 || nb_fail(err, "expected one of %s, not \"%s\"", choices, text);
    }
    case NB_VALUE_SEED:
        return parse_seed(field, text, err);
    case NB_VALUE_SIZE:
        return parse_size(field, text, err);
    case NB_VALUE_RATE:
        return parse_rate(field, text, err);
    case NB_VALUE_INTEGER:
    case NB_VALUE_REAL:
        return parse_number(field, type == NB_VALUE_INTEGER, range, text, err);
    default:
        return parse_list(field, type, text, err);
    }
}

void nb_value_add_item(nb_list *list, nb_value_type type, const char *text)
{
    if (type == NB_VALUE_WORDS || nb_value_has_pairs(type))
        split_list(list, type, text);
    else if (*text)
        nb_list_add(list, text, strlen(text));
}

void nb_value_add_pair(nb_list *list, nb_value_type type, const char *name, const char *text,
                       bool is_string)
{
    json_t *string = is_string && type == NB_VALUE_VARIABLES ? json_string(text) : NULL;
    char *quoted = json_dumps(string, JSON_ENCODE_ANY);
    char *pair = nb_format("%s=%s", name, quoted ? quoted : text);
    nb_list_add(list, pair, strlen(pair));
    free(pair);
    free(quoted);
    json_decref(string);
}

static json_t *text_to_json(const char *text)
{
    if (!text)
        return json_null();
    char *printable = nb_printable_copy(text);
    json_t *json = json_string(printable);
    free(printable);
    return json;
}

static json_t *list_to_json(const nb_list *list, nb_value_type type)
{
    char *text = type == NB_VALUE_VARIABLES
                     ? nb_variables_join(*list)
                     : nb_list_join(*list, type == NB_VALUE_WORDS ? ", " : ",");
    json_t *json = text_to_json(text);
    free(text);
    return json;
}

json_t *nb_value_to_json(const void *field, nb_value_type type, const char *choices)
{
    switch (type) {
    case NB_VALUE_SWITCH:
        return json_boolean(*(const bool *)field);
    case NB_VALUE_TEXT:
        return text_to_json(*(const char *const *)field);
    case NB_VALUE_CHOICE: {
        int choice;
        memcpy(&choice, field, sizeof choice);
        return json_string(nb_choice_name(choices, choice).text);
    }
    case NB_VALUE_INTEGER:
        return json_integer(*(const int32_t *)field);
    case NB_VALUE_SEED: /* too wide for a JSON integer */
        return json_sprintf("%" PRIu64, *(const uint64_t *)field);
    case NB_VALUE_SIZE:
        return json_integer((json_int_t)(*(const size_t *)field));
    case NB_VALUE_RATE:
    case NB_VALUE_REAL:
        return json_real(*(const double *)field);
    default:
        return list_to_json(field, type);
    }
}
