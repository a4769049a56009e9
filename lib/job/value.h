/* The value of a setting or of another option: read from text, and written as JSON. */
#pragma once

#include "base/json.h"
#include "base/list.h"

/* Each with the C type of its field. */
typedef enum {
    NB_VALUE_SWITCH,  /* bool */
    NB_VALUE_TEXT,    /* const char *, never empty */
    NB_VALUE_CHOICE,  /* an enum whose order is that of the choices */
    NB_VALUE_INTEGER, /* int32_t */
    NB_VALUE_SEED,    /* uint64_t */
    NB_VALUE_SIZE,    /* size_t, in bytes */
    NB_VALUE_RATE,    /* double, in Gbit/s */
    NB_VALUE_REAL,    /* double */

    /* The rest are an nb_list. They differ in where one text is cut into items. */
    NB_VALUE_ITEMS,     /* at commas */
    NB_VALUE_TOKENS,    /* at commas, keeping the spaces */
    NB_VALUE_TEXTS,     /* nowhere */
    NB_VALUE_WORDS,     /* at commas and spaces */
    NB_VALUE_PATHS,     /* at commas, except within the name of a file that exists */
    NB_VALUE_PAIRS,     /* at commas, into NAME=TEXT */
    NB_VALUE_VARIABLES, /* as by nb_variables_split */
} nb_value_type;

static inline bool nb_value_is_list(nb_value_type type)
{
    return type >= NB_VALUE_ITEMS;
}

/* Whether its items have names, and so may be given as a mapping. */
static inline bool nb_value_has_pairs(nb_value_type type)
{
    return type == NB_VALUE_PAIRS || type == NB_VALUE_VARIABLES;
}

typedef struct {
    double min, max;
    enum { NB_CLOSED, NB_ABOVE_MIN, NB_BELOW_MAX } ends;
} nb_range;

/* Stores the value in `field`: a text borrows `text`, and a list gains copies of its items.
 * `choices`, as in choice.h, is for a choice, and `range` for an integer or a real. The error says
 * what was expected, and leaves it to the caller to say where. */
bool nb_value_parse(void *field, nb_value_type type, const char *choices, nb_range range,
                    const char *text, nb_error *err);
/* Adds an item of a sequence, unless it is empty. One that names a file keeps its commas. Words
 * and NAME=VALUE are cut as a flag's are, so that "a=1, b=2" is never taken for one value. */
void nb_value_add_item(nb_list *list, nb_value_type type, const char *text);
/* Adds a pair of a mapping, whatever commas it holds. `is_string` keeps a variable from being read
 * as a number or a word such as false. */
void nb_value_add_pair(nb_list *list, nb_value_type type, const char *name, const char *text,
                       bool is_string);

/* As checkpoints and training records hold it, which the caller releases. A text is made
 * printable, a list is one text, and either is null if it is empty. */
json_t *nb_value_to_json(const void *field, nb_value_type type, const char *choices);
