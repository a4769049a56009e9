/* What --data and --eval-data stand for. */
#pragma once

#include "base/json.h"
#include "base/list.h"
#include "text/data/reader.h"

/* Local files, in the order in which they are read. A zeroed struct is empty. */
typedef struct {
    nb_list paths;
    nb_row_range *ranges; /* [paths.count], none of them empty */
} nb_data_parts;

/* Adds the parts that the names stand for. The caller frees them, after a failure too. Each of
 * `names` is the first of these that it can be:
 *
 *     a file, or a pipe
 *     FOLDER[:SPLIT]
 *     a pattern, as in file_pattern.h
 *     OWNER/NAME[/SUBSET][:SPLIT][@REVISION], whose files are downloaded into the hub's cache
 *
 * Any may have a slice, as in data_slice.h, for which `columns` helps to find a table's header.
 * Of several splits, "train" is the default, unless the data `is_held_out`.
 *
 * `pins` is NULL, or an object that a job keeps with its checkpoints. Its member "data_commits" has
 * the commit of each "OWNER/NAME@REVISION". One that is there is used, and any other is added. */
bool nb_find_data_parts(nb_data_parts *parts, nb_list names, nb_list columns, bool is_held_out,
                        json_t *pins, nb_error *err);
void nb_data_parts_free(nb_data_parts *parts);
