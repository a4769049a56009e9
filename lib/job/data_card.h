/* The subsets of a data set, as the YAML at the top of its README.md declares them. */
#pragma once

#include "base/json.h"

/* Gives an object for the caller to release, which is empty if the card declares none:
 *
 *     {SUBSET: {"is_default": true,
 *               "folder": "en",                   if the subset has one
 *               "splits": {SPLIT: [PATTERN]},     unless the files' names are to tell
 *               "unfollowed": "sample_by"}}       a setting that would change its rows, if any
 */
json_t *nb_data_card_read(const char *path, nb_error *err);
