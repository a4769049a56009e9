/* Reading the components of tokenizer.json: objects that name their kind in "type". */
#pragma once

#include "base/json.h"
#include "text/tokenizer/utf8.h"

/* The most steps in a normalizer or a pre-tokenizer. */
enum { NB_MAX_TOKENIZER_STEPS = 16 };

/* Fail like nb_fail, with a remedy. The format names a thing: "the normalizer %s". */
#define nb_fail_unsupported(err, ...)                                                           \
    (nb_error_set(err, __VA_ARGS__),                                                            \
     nb_fail(err, "%s is not supported; tokenize the data yourself and give rows of input_ids", \
             (err)->message))
#define nb_fail_malformed(err, ...)                                                    \
    (nb_error_set(err, __VA_ARGS__),                                                   \
     nb_fail(err, "%s is missing or malformed; replace the file with the model's own", \
             (err)->message))

typedef bool nb_component_reader(void *context, const json_t *component, const char *type,
                                 nb_error *err);

/* Calls `read` for a component or, if it is a Sequence, for each one in its member `list_key`.
 * NULL is an empty Sequence. */
bool nb_component_each(const json_t *component, const char *list_key, nb_component_reader *read,
                       void *context, nb_error *err);

bool nb_component_flag(const json_t *component, const char *key, bool if_absent);
/* Reads a member that must be a string of one character. */
bool nb_component_character(nb_character *character, const json_t *component, const char *key,
                            nb_error *err);
/* Reads a Replace, which must turn one character into another. */
bool nb_component_replace(nb_character *from, nb_character *to, const json_t *component,
                          nb_error *err);
