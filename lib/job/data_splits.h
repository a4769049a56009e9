/* Which files make up which split of a data set, by the rules of `datasets`. Splits are an object,
 * {SPLIT: [PATH]}, which the caller releases. `files` has the data set's paths, sorted. */
#pragma once

#include "base/json.h"
#include "base/list.h"

/* Going by the names of the files below `folder`, which is empty or ends with a slash. */
json_t *nb_splits_by_names(nb_list files, const char *folder);
/* Going by `patterns`, which is {SPLIT: [PATTERN]}. A split may be left with no file. */
json_t *nb_splits_by_patterns(nb_list files, const char *folder, json_t *patterns);

/* Adds the paths of a split that have its commonest format. */
void nb_keep_commonest_format(nb_list *kept, const json_t *paths);

/* Whether it has an extension such as .jsonl or .parquet, also before another, such as .gz. */
bool nb_is_named_as_data(const char *path);
