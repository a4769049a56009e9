/* Recognizes a preference pair, and where its prompt is. */
#pragma once

#include "text/data/row.h"

/* The columns of the chosen and the rejected answer. NULL if the record has none, or if --columns
 * names another answer to learn. */
const char *const *nb_find_pair_columns(const nb_data_record *record);

/* Whether both hold no more than a flag, a score or a blank. */
bool nb_pair_is_mere_notes(const nb_data_record *record, const char *const *columns);

/* Unless `needs_rejected`, that answer may be empty. */
bool nb_row_read_pair(nb_row *row, nb_data_record *record, const char *const *columns,
                      bool needs_rejected, nb_error *err);
