/* Cuts a data file into the text of its records, in one pass, so that a pipe will do. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

typedef struct nb_reader nb_reader;

typedef struct {
    const char *text; /* lasts until the next read; NULL at the file's end */
    size_t size;
    int64_t line; /* from 1 */
} nb_record_text;

/* Borrows the path. Refuses a file that is not JSON Lines. */
nb_reader *nb_reader_open(const char *path, nb_error *err);
void nb_reader_free(nb_reader *reader); /* accepts NULL */

/* The next line that is not blank, without a byte-order mark or the whitespace around it. */
bool nb_reader_next(nb_reader *reader, nb_record_text *record, nb_error *err);
/* How much of the file has been read, or 0 if its size is unknown. */
double nb_reader_fraction(const nb_reader *reader);
