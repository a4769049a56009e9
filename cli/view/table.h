/* A table that fits the screen. Its first two columns are a name and a state, which always stay. */
#pragma once

#include <stdio.h>

#include "cli/view/page.h"

enum { NB_MAX_COLUMNS = 10, NB_CELL_BYTES = 128 };

typedef struct {
    const char *title;
    bool is_number;
    int rank; /* from 1. In a narrow terminal, those of the lowest go first. 0 never goes */
} nb_column_style;

typedef struct {
    char cells[NB_MAX_COLUMNS][NB_CELL_BYTES];
} nb_table_row;

#define NB_SET_CELL(row, column, ...) snprintf((row)->cells[column], NB_CELL_BYTES, __VA_ARGS__)

/* Adds the titles and the rows, and a last line that counts those which are `left_out`. An empty
 * cell shows as "-". */
void nb_view_table(nb_page *page, const nb_column_style *columns, int column_count,
                   const nb_table_row *rows, size_t row_count, size_t left_out);
