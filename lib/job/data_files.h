/* What --data and --eval-data stand for. */
#pragma once

#include "base/json.h"
#include "base/list.h"

/* Adds the paths of the local files, in the order in which they are read. The caller frees them,
 * after a failure too. Each of `names` is the first of these that it can be:
 *
 *     a file, or a pipe
 *     FOLDER[:SPLIT]
 *     a pattern, as in file_pattern.h
 *     OWNER/NAME[/SUBSET][:SPLIT][@REVISION], whose files are downloaded into the hub's cache
 *
 * Of several splits, "train" is the default, unless the data `is_held_out`.
 *
 * `pins` is NULL, or an object that a job keeps with its checkpoints. Its member "data_commits" has
 * the commit of each "OWNER/NAME@REVISION". One that is there is used, and any other is added. */
bool nb_find_data_files(nb_list *files, nb_list names, bool is_held_out, json_t *pins,
                        nb_error *err);
