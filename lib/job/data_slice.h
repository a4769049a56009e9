/* [FROM:TO] at the end of a name of data, as `datasets` has it after a split: rows from 0, or
 * percents. Either may be left out, and one below zero counts from the end. */
#pragma once

#include "text/data/reader.h"

typedef struct {
    int64_t from, to; /* `to` is INT64_MAX if it was left out */
    bool is_in_percent;
} nb_data_slice;

/* The '[' of what is meant as a slice, or NULL. A revision may follow it. */
const char *nb_data_slice_find(const char *name);
/* `text` is what nb_data_slice_find gave. */
bool nb_data_slice_parse(nb_data_slice *slice, const char *text, nb_error *err);

/* Sets ranges[paths.count] to each file's share of the slice, which may be empty. Counts the files'
 * rows as far as it must, and refuses a slice without any. */
bool nb_data_slice_divide(nb_row_range *ranges, nb_data_slice slice, nb_list paths,
                          const nb_columns *columns, nb_error *err);
