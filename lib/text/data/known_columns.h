/* The columns that some shape of row reads. */
#pragma once

#include "text/data/names.h"

/* What a table's cell in the column holds. An answer may well be JSON that is to be learned, so
 * only the column can tell. */
typedef enum {
    NB_CELL_TEXT,
    NB_CELL_LIST, /* or an object */
    NB_CELL_TEXT_OR_MESSAGES,
    NB_CELL_ANSWER, /* the same, or one message */
} nb_cell_kind;

typedef struct {
    const char *name;
    nb_cell_kind cell;
    bool decides_shape; /* the others only add to a shape */
} nb_known_column;

/* In any letter case, with spaces for underscores. Gives a zeroed struct for any other name. */
nb_known_column nb_known_column_find(nb_name name);
