#include "text/data/reader.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "text/data/arrow_rows.h"
#include "text/data/format.h"
#include "text/data/json_rows.h"
#include "text/data/table_rows.h"

struct nb_reader {
    const nb_columns *columns;
    nb_data_format format;
    nb_table_rows table; /* for plain text too */
    nb_json_rows json;
    nb_arrow_rows arrow;
    nb_byte_stream stream; /* of a file that Arrow reads, it only tells the format */
    nb_row_range range;
    int64_t row_count;
    int64_t header_line;
    int64_t remark_count, first_remark_line;
};

static bool open_format(nb_reader *reader, nb_error *err)
{
    nb_header header = {0};
    nb_arrow_format arrow_format = NB_PARQUET;
    if (!nb_data_format_find(&reader->format, &header, &arrow_format, &reader->stream,
                             reader->columns, err) ||
        !nb_byte_stream_check(&reader->stream, err))
        return false;
    if (reader->format == NB_FORMAT_ARROW)
        return nb_arrow_rows_open(&reader->arrow, reader->stream.path, arrow_format, err);
    if (reader->format == NB_FORMAT_PLAIN)
        nb_table_rows_open_plain(&reader->table);
    if (reader->format != NB_FORMAT_TABLE)
        return true;
    reader->header_line = 1;
    for (size_t at = 0; at < header.start; at++)
        reader->header_line += reader->stream.text[at] == '\n';
    return nb_table_rows_open(&reader->table, &reader->stream, &header, reader->columns, err);
}

nb_reader *nb_reader_open(const char *path, const nb_columns *columns, nb_error *err)
{
    nb_reader *reader = nb_alloc(1, sizeof *reader);
    reader->columns = columns;
    reader->range = NB_ALL_ROWS;
    if (nb_byte_stream_open(&reader->stream, path, err) && open_format(reader, err))
        return reader;
    nb_reader_free(reader);
    return NULL;
}

void nb_reader_free(nb_reader *reader)
{
    if (!reader)
        return;
    nb_byte_stream_close(&reader->stream);
    nb_table_rows_free(&reader->table);
    nb_arrow_rows_close(&reader->arrow);
    free(reader);
}

void nb_reader_limit(nb_reader *reader, nb_row_range range)
{
    reader->range = range;
}

static nb_cut cut_next(nb_reader *reader, nb_buffer *text, nb_error *err)
{
    if (reader->format == NB_FORMAT_JSON)
        return nb_json_rows_next(&reader->json, &reader->stream, reader->columns, text, err);
    if (reader->format == NB_FORMAT_ARROW)
        return nb_arrow_rows_next(&reader->arrow, text, err);
    if (reader->format == NB_FORMAT_TABLE)
        return nb_table_rows_next(&reader->table, &reader->stream, text, err);
    return nb_table_rows_next_plain(&reader->stream, text, err);
}

nb_cut nb_reader_next(nb_reader *reader, nb_buffer *text, nb_row_place *place, nb_error *err)
{
    for (size_t start = text->size;;) {
        int64_t number = reader->row_count + 1;
        *place = (nb_row_place){reader->format == NB_FORMAT_ARROW ? number : reader->stream.line,
                                reader->json.line_has_row ? number : 0};
        if (reader->row_count == reader->range.end)
            return NB_CUT_END;
        nb_cut cut = cut_next(reader, text, err);
        if (cut == NB_CUT_FAULT)
            nb_row_place_prefix(err, reader->stream.path, *place);
        /* What was cut short by a fault of the stream is no row, good or bad. */
        if (!nb_byte_stream_check(&reader->stream, err))
            return NB_CUT_FAULT;
        if (cut == NB_CUT_REMARK && reader->remark_count++ == 0)
            reader->first_remark_line = place->line;
        if (cut == NB_CUT_REMARK || cut == NB_CUT_BLANK)
            continue;
        if (cut == NB_CUT_END || cut == NB_CUT_FAULT || reader->row_count++ >= reader->range.first)
            return cut;
        nb_buffer_truncate(text, start);
    }
}

nb_data_record nb_reader_record(const nb_reader *reader, nb_slice row)
{
    nb_data_record record = {0};
    if (reader->format == NB_FORMAT_JSON || reader->format == NB_FORMAT_ARROW)
        nb_data_record_from_members(&record, row);
    else
        nb_data_record_from_cells(&record, nb_slice_of_buffer(&reader->table.names), row);
    nb_data_record_rename(&record, reader->columns);
    return record;
}

void nb_row_place_prefix(nb_error *err, const char *path, nb_row_place place)
{
    if (place.number > 0)
        nb_error_prefix(err, "%s, line %" PRId64 ", row %" PRId64, path, place.line, place.number);
    else
        nb_error_prefix(err, "%s, line %" PRId64, path, place.line);
}

bool nb_reader_knows_file_is_whole(const nb_reader *reader)
{
    return reader->format == NB_FORMAT_ARROW;
}

double nb_reader_fraction(const nb_reader *reader)
{
    return reader->format == NB_FORMAT_ARROW ? nb_arrow_rows_fraction(&reader->arrow)
                                             : nb_byte_stream_fraction(&reader->stream);
}

void nb_reader_report(const nb_reader *reader)
{
    const char *path = reader->stream.path;
    long title_count = (long)reader->table.header.title_count;
    if (reader->range.end < INT64_MAX)
        nb_log("%s: the slice has its rows %" PRId64 " to %" PRId64, path, reader->range.first + 1,
               reader->range.end);
    if (reader->format == NB_FORMAT_PLAIN)
        nb_log("%s: read as plain text, a row for each line", path);
    if (title_count > 0)
        nb_log("%s: took line %" PRId64 " as the header, and passed over %ld line%s above it", path,
               reader->header_line, title_count, nb_plural(title_count));
    if (reader->remark_count > 0)
        nb_log("%s: passed over %" PRId64 " line%s of comments, code fences or repeated headers "
               "(first at line %" PRId64 ")",
               path, reader->remark_count, nb_plural(reader->remark_count),
               reader->first_remark_line);
}
