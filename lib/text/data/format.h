/* Tells a data file's format. Its content decides, since a pipe has no telling name and many files
 * have a wrong one; the name settles what the content leaves open. */
#pragma once

#include "text/arrow/module.h"
#include "text/data/header.h"

typedef enum { NB_FORMAT_JSON, NB_FORMAT_TABLE, NB_FORMAT_PLAIN, NB_FORMAT_ARROW } nb_data_format;

/* Takes nothing from the stream. Fills in `header` for a table, and `arrow_format` for what Arrow
 * reads. Refuses a format that is known but not read, such as zip, with the way to convert it. */
bool nb_data_format_find(nb_data_format *format, nb_header *header, nb_arrow_format *arrow_format,
                         nb_byte_stream *stream, const nb_columns *columns, nb_error *err);
