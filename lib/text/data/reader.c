#include "text/data/reader.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "text/data/format.h"

enum { READ_BYTES = 1 << 16, MAX_LINE_BYTES = 64 << 20 };

struct nb_reader {
    const char *path;
    FILE *file;
    nb_buffer window; /* what has been read */
    size_t start;     /* of the next line, in the window */
    int64_t line;     /* the last one that was taken */
    size_t read_bytes, file_bytes;
};

/* Drops the lines that were taken, and reads on. */
static bool fill_window(nb_reader *reader, nb_error *err)
{
    nb_buffer *window = &reader->window;
    if (reader->start > 0) {
        memmove(window->data, window->data + reader->start, window->size - reader->start);
        nb_buffer_truncate(window, window->size - reader->start);
        reader->start = 0;
    }
    size_t kept = window->size;
    size_t count = fread(nb_buffer_extend(window, READ_BYTES), 1, READ_BYTES, reader->file);
    nb_buffer_truncate(window, kept + count);
    reader->read_bytes += count;
    return !ferror(reader->file) || nb_fail_errno(err, "cannot read %s", reader->path);
}

static bool open_file(nb_reader *reader, nb_error *err)
{
    if (nb_is_directory(reader->path))
        return nb_fail(err, "%s is a folder; name the JSON Lines file in it", reader->path);
    reader->file = fopen(reader->path, "rbe");
    if (!reader->file)
        return nb_fail_errno(err, "cannot read %s", reader->path);
    struct stat status;
    if (fstat(fileno(reader->file), &status) == 0 && S_ISREG(status.st_mode))
        reader->file_bytes = (size_t)status.st_size;
    return true;
}

nb_reader *nb_reader_open(const char *path, nb_error *err)
{
    nb_reader *reader = nb_alloc(1, sizeof *reader);
    reader->path = path;
    if (open_file(reader, err) && fill_window(reader, err) &&
        nb_check_data_format(reader->window.data, reader->window.size, path, err))
        return reader;
    nb_reader_free(reader);
    return NULL;
}

void nb_reader_free(nb_reader *reader)
{
    if (!reader)
        return;
    if (reader->file)
        fclose(reader->file);
    nb_buffer_free(&reader->window);
    free(reader);
}

/* Takes a line with its newline, if it has one. Only the file's end gives an empty line. */
static bool take_line(nb_reader *reader, nb_record_text *line, nb_error *err)
{
    for (size_t searched = 0;;) {
        const char *text = reader->window.data + reader->start;
        size_t size = reader->window.size - reader->start;
        const char *newline = memchr(text + searched, '\n', size - searched);
        if (newline)
            size = (size_t)(newline - text) + 1;
        if (size > MAX_LINE_BYTES)
            return nb_fail(err, "%s, line %" PRId64 ": the row is over the limit of %s; split it",
                           reader->path, reader->line + 1, nb_bytes_text(MAX_LINE_BYTES).text);
        if (newline || feof(reader->file)) {
            *line = (nb_record_text){text, size, ++reader->line};
            reader->start += size;
            return true;
        }
        searched = size;
        if (!fill_window(reader, err))
            return false;
    }
}

static bool is_blank(char byte)
{
    return byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n';
}

/* Files that were joined with cat have byte-order marks on later lines too. */
static void trim(nb_record_text *line)
{
    size_t mark_bytes = strlen(NB_BYTE_ORDER_MARK), start = 0, end = line->size;
    if (end >= mark_bytes && memcmp(line->text, NB_BYTE_ORDER_MARK, mark_bytes) == 0)
        start = mark_bytes;
    while (start < end && is_blank(line->text[start]))
        start++;
    while (start < end && is_blank(line->text[end - 1]))
        end--;
    line->text += start;
    line->size = end - start;
}

bool nb_reader_next(nb_reader *reader, nb_record_text *record, nb_error *err)
{
    do {
        if (!take_line(reader, record, err))
            return false;
        if (record->size == 0) {
            record->text = NULL;
            return true;
        }
        trim(record);
    } while (record->size == 0);
    return true;
}

double nb_reader_fraction(const nb_reader *reader)
{
    return reader->file_bytes > 0 ? (double)reader->read_bytes / (double)reader->file_bytes : 0;
}
