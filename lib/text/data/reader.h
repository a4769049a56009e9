/* Cuts a data file of any format into rows, on one thread, and parses them on any. */
#pragma once

#include "text/data/cut.h"
#include "text/data/record.h"

typedef struct nb_reader nb_reader;

typedef struct {
    int64_t line;   /* where the row starts, from 1; in Parquet and Arrow, a row is a line */
    int64_t number; /* its place in the file, from 1, if its line has other rows; otherwise 0 */
} nb_row_place;

/* A file's rows from `first` up to, but without, `end`. They count from 0, bad ones too. */
typedef struct {
    int64_t first, end;
} nb_row_range;

#define NB_ALL_ROWS ((nb_row_range){0, INT64_MAX})

/* Borrows the path and the columns. */
nb_reader *nb_reader_open(const char *path, const nb_columns *columns, nb_error *err);
void nb_reader_free(nb_reader *reader); /* accepts NULL */
/* Makes it give only these rows. It must not have given any yet. */
void nb_reader_limit(nb_reader *reader, nb_row_range range);

/* Gives NB_CUT_ROW and packs the row into `text`, or gives NB_CUT_BAD_ROW, NB_CUT_END or
 * NB_CUT_FAULT. Only the message of a fault names the file and the line. */
nb_cut nb_reader_next(nb_reader *reader, nb_buffer *text, nb_row_place *place, nb_error *err);
/* The fields of a row that nb_reader_next gave. The record borrows the row, and the caller frees
 * it. This may run beside any call but nb_reader_free. */
nb_data_record nb_reader_record(const nb_reader *reader, nb_slice row);

/* Puts the file and the place before the message. */
void nb_row_place_prefix(nb_error *err, const char *path, nb_row_place place);

/* True of Parquet and Arrow, where a file that was cut short does not open. */
bool nb_reader_knows_file_is_whole(const nb_reader *reader);
/* How much of the file has been read, or 0 if its size is unknown. */
double nb_reader_fraction(const nb_reader *reader);
/* Logs how the file was read, if that was a judgement, and what was passed over. */
void nb_reader_report(const nb_reader *reader);
