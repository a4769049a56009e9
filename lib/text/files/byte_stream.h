/* A file that a person saved, as text, in one pass so that a pipe will do. It may be gzipped, be in
 * any encoding that a byte-order mark names, and end its lines with CRLF or CR. It comes out as
 * UTF-8 with \n. Without a mark it is taken for UTF-8, and its reader checks that it is valid. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

#define NB_BYTE_ORDER_MARK "\xef\xbb\xbf"

/* How far ahead of what was taken one may look, and so the most that a row may have. */
enum { NB_MAX_ROW_BYTES = 64 << 20 };
/* In place of a byte, at the file's end or at a fault. nb_byte_stream_check tells which. */
enum { NB_BYTES_END = -1 };

typedef struct {
    const char *path;
    const char *text; /* read and not yet taken, with a NUL after it; a peek may move it */
    size_t size;
    int64_t line; /* of text[0], from 1 */
    struct nb_byte_stream_source *source;
} nb_byte_stream;

/* Borrows the path. The caller closes the stream even on failure. */
bool nb_byte_stream_open(nb_byte_stream *stream, const char *path, nb_error *err);
/* The same for a text that is not empty. Borrows it too. */
bool nb_byte_stream_open_text(nb_byte_stream *stream, const char *text, const char *name,
                              nb_error *err);
void nb_byte_stream_close(nb_byte_stream *stream);

/* Reads on until text[at] is there. */
bool nb_byte_stream_reach(nb_byte_stream *stream, size_t at);

static inline int nb_byte_stream_peek(nb_byte_stream *stream, size_t at)
{
    return at < stream->size || nb_byte_stream_reach(stream, at) ? (uint8_t)stream->text[at]
                                                                 : NB_BYTES_END;
}

/* The place of the first \n from `at` on, or else of the end. */
size_t nb_byte_stream_line_end(nb_byte_stream *stream, size_t at);
/* The place of the first byte from `at` on that is not in the set. */
size_t nb_byte_stream_span(nb_byte_stream *stream, size_t at, const char *set);
bool nb_byte_stream_has(nb_byte_stream *stream, size_t at, const char *text);

/* Drops the first bytes, or all if there are fewer. Also drops a byte-order mark that comes next,
 * since files that were joined with cat have those on later lines. */
void nb_byte_stream_take(nb_byte_stream *stream, size_t size_bytes);

/* Fails if a look ahead has met a fault: a read error, damage, or NB_MAX_ROW_BYTES. */
bool nb_byte_stream_check(const nb_byte_stream *stream, nb_error *err);
/* Whether its bytes are those of a regular file, which can so be opened again and read anywhere. */
bool nb_byte_stream_is_plain_file(const nb_byte_stream *stream);
/* How much of the file has been read, or 0 if its size is unknown. */
double nb_byte_stream_fraction(const nb_byte_stream *stream);
