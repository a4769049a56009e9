/* Reads a job file in YAML: ours, which maps option names to values, or another trainer's. */
#pragma once

#include <jansson.h>
#include <stddef.h>

#include "base/error.h"

typedef enum {
    NB_CONFIG_NULL,   /* no items */
    NB_CONFIG_SCALAR, /* one */
    NB_CONFIG_SEQUENCE,
    NB_CONFIG_MAPPING, /* in which a name may come twice */
} nb_config_kind;

typedef struct {
    char *name; /* in a mapping; otherwise NULL */
    char *text;
    bool is_quoted; /* or a block, so that YAML calls it a string whatever it looks like */
} nb_config_item;

typedef struct {
    char *key; /* in lower case */
    nb_config_kind kind;
    nb_config_item *items;
    size_t item_count;
} nb_config_entry;

/* Borrows the entry. Its error is given the file and line. */
typedef bool nb_config_visitor(void *context, const nb_config_entry *entry, nb_error *err);

/* Refuses another trainer's job, and says how to import it. */
bool nb_config_file_read(const char *path, nb_config_visitor *visit, void *context, nb_error *err);

/* Any mapping, however nested, with its aliases and merge keys resolved. A scalar is null, a
 * boolean, or else a string, so that numbers stay as they were written. The caller releases it. */
json_t *nb_config_file_tree(const char *path, nb_error *err);
