/* The rows of a Parquet or Arrow file, in the form that those of a JSON file have. */
#pragma once

#include "base/buffer.h"
#include "text/arrow/module.h"
#include "text/data/cut.h"

/* A zeroed struct can be closed. */
typedef struct {
    const nb_arrow_module *module;
    nb_arrow_file *file;
} nb_arrow_rows;

/* Loads the module, or says how to install it. Close the rows after a failure too. */
bool nb_arrow_rows_open(nb_arrow_rows *rows, const char *path, nb_arrow_format format,
                        nb_error *err);
void nb_arrow_rows_close(nb_arrow_rows *rows);

/* Packs the next row's members (see json_scan.h). */
nb_cut nb_arrow_rows_next(nb_arrow_rows *rows, nb_buffer *packed, nb_error *err);
double nb_arrow_rows_fraction(const nb_arrow_rows *rows);
