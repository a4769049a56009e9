#include "text/files/byte_stream.h"

#include <errno.h>
#include <iconv.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <zlib.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/wording.h"

enum { CHUNK_BYTES = 1 << 16, GZIP_WINDOW_BITS = 16 + MAX_WBITS };

typedef struct nb_byte_stream_source {
    FILE *file;
    size_t read_bytes, file_bytes;

    bool is_gzip, is_within_member;
    z_stream inflater;
    uint8_t packed[CHUNK_BYTES];

    nb_buffer undecoded;
    const char *encoding; /* NULL for UTF-8 */
    iconv_t converter;

    bool is_after_cr;
    nb_buffer window; /* ends with the stream's text */

    bool has_ended;
    /* A fault counts only once the text before it has been used up. */
    bool has_fault, fault_was_met;
    nb_error fault;
} source;

static int64_t count_lines(const char *text, size_t size_bytes)
{
    int64_t count = 0;
    for (const char *at = text; (at = memchr(at, '\n', size_bytes - (size_t)(at - text))); at++)
        count++;
    return count;
}

static size_t read_file(source *s, void *out)
{
    size_t count = fread(out, 1, CHUNK_BYTES, s->file);
    s->read_bytes += count;
    return count;
}

/* Not gzread, which passes in silence over what follows the last whole member. */
static bool inflate_chunk(source *s, nb_error *err)
{
    z_stream *z = &s->inflater;
    z->next_out = nb_buffer_extend(&s->undecoded, CHUNK_BYTES);
    z->avail_out = CHUNK_BYTES;
    int status = Z_OK;
    while (status == Z_OK && z->avail_out > 0) {
        if (z->avail_in == 0) {
            z->next_in = s->packed;
            z->avail_in = (uInt)read_file(s, s->packed);
        }
        s->has_ended = z->avail_in == 0 && !s->is_within_member;
        if (s->has_ended)
            break;
        status = inflate(z, Z_NO_FLUSH);
        s->is_within_member = status != Z_STREAM_END;
        if (status == Z_STREAM_END)
            status = inflateReset(z);
    }
    nb_buffer_truncate(&s->undecoded, s->undecoded.size - z->avail_out);
    return status == Z_OK || nb_fail(err, "the gzip data is %s; copy or compress the file again",
                                     status == Z_BUF_ERROR ? "cut short" : "damaged");
}

static bool unpack_chunk(source *s, nb_error *err)
{
    bool ok = true;
    if (s->is_gzip) {
        ok = inflate_chunk(s, err);
    } else {
        size_t count = read_file(s, nb_buffer_extend(&s->undecoded, CHUNK_BYTES));
        nb_buffer_truncate(&s->undecoded, s->undecoded.size - CHUNK_BYTES + count);
        s->has_ended = count < CHUNK_BYTES;
    }
    return ferror(s->file) ? nb_fail_errno(err, "cannot read on") : ok;
}

static void drop_start(nb_buffer *buffer, size_t size_bytes)
{
    if (size_bytes > 0)
        memmove(buffer->data, buffer->data + size_bytes, buffer->size - size_bytes);
    nb_buffer_truncate(buffer, buffer->size - size_bytes);
}

/* Moves the whole characters to the window. */
static bool decode_chunk(source *s, nb_error *err)
{
    if (!s->encoding) {
        nb_buffer_append(&s->window, s->undecoded.data, s->undecoded.size);
        nb_buffer_truncate(&s->undecoded, 0);
        return true;
    }
    size_t left = s->undecoded.size, room = 2 * left;
    char *in = s->undecoded.data, *out = nb_buffer_extend(&s->window, room);
    bool ok = iconv(s->converter, &in, &left, &out, &room) != (size_t)-1 ||
              (errno == EINVAL && !s->has_ended);
    nb_buffer_truncate(&s->window, s->window.size - room);
    drop_start(&s->undecoded, s->undecoded.size - left);
    return ok ||
           nb_fail(err, "the text is not valid %s; save the file again, as UTF-8", s->encoding);
}

static void unify_line_ends(source *s, size_t start)
{
    char *text = s->window.data;
    if (!s->is_after_cr && !memchr(text + start, '\r', s->window.size - start))
        return;
    size_t kept = start;
    for (size_t at = start; at < s->window.size; at++) {
        char byte = text[at];
        if (byte != '\n' || !s->is_after_cr)
            text[kept++] = (char)(byte == '\r' ? '\n' : byte);
        s->is_after_cr = byte == '\r';
    }
    nb_buffer_truncate(&s->window, kept);
}

/* `was_unpacked` is false if unpacking failed; the source's fault then says why. */
static void add_chunk(nb_byte_stream *stream, bool was_unpacked)
{
    source *s = stream->source;
    drop_start(&s->window, s->window.size - stream->size);
    bool ok = decode_chunk(s, &s->fault) && was_unpacked;
    unify_line_ends(s, stream->size);
    stream->text = s->window.data;
    stream->size = s->window.size;
    if (ok)
        return;
    s->has_fault = true;
    nb_error_prefix(&s->fault, "%s, line %" PRId64, stream->path,
                    stream->line + count_lines(stream->text, stream->size));
}

bool nb_byte_stream_reach(nb_byte_stream *stream, size_t at)
{
    source *s = stream->source;
    while (at >= stream->size && !s->has_ended && !s->has_fault) {
        if (stream->size <= NB_MAX_ROW_BYTES) {
            add_chunk(stream, unpack_chunk(s, &s->fault));
            continue;
        }
        s->has_fault = true;
        nb_error_set(&s->fault, "%s, line %" PRId64 ": the row is over the limit of %s; split it",
                     stream->path, stream->line, nb_bytes_text(NB_MAX_ROW_BYTES).text);
    }
    s->fault_was_met |= at >= stream->size && s->has_fault;
    return at < stream->size;
}

/* NULL for UTF-8. The mark of UTF-32LE starts with that of UTF-16LE, so it is tried first. */
static const char *marked_encoding(const nb_buffer *head)
{
    static const struct {
        const char *mark;
        size_t mark_bytes;
        const char *encoding;
    } marks[] = {{"\xff\xfe\0\0", 4, "UTF-32LE"},
                 {"\0\0\xfe\xff", 4, "UTF-32BE"},
                 {"\xff\xfe", 2, "UTF-16LE"},
                 {"\xfe\xff", 2, "UTF-16BE"}};
    for (size_t i = 0; i < NB_COUNT(marks); i++)
        if (head->size >= marks[i].mark_bytes &&
            memcmp(head->data, marks[i].mark, marks[i].mark_bytes) == 0)
            return marks[i].encoding;
    return NULL;
}

/* UTF-16 without a mark can be valid UTF-8 too, and would be trained with all its zeros. */
static bool check_starts_as_text(const nb_buffer *head, const char *path, nb_error *err)
{
    return !memchr(head->data, '\0', NB_MIN(head->size, 2)) ||
           nb_fail(err,
                   "%s has a zero byte at its start and no byte-order mark; save it as UTF-8, or "
                   "convert it from its encoding, as in iconv -f UTF-16LE -t UTF-8",
                   path);
}

static bool start_decoding(source *s, const char *path, nb_error *err)
{
    const char *encoding = marked_encoding(&s->undecoded);
    if (!encoding)
        return check_starts_as_text(&s->undecoded, path, err);
    s->converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)s->converter == -1)
        return nb_fail(err, "%s is in %s, which this system cannot convert; save it as UTF-8", path,
                       encoding);
    s->encoding = encoding;
    return true;
}

/* The first chunk has been read already, to look for the magic number of gzip. */
static bool start_inflating(source *s, nb_error *err)
{
    int status = inflateInit2(&s->inflater, GZIP_WINDOW_BITS);
    NB_ASSERT(status == Z_OK);
    s->is_gzip = true;
    memcpy(s->packed, s->undecoded.data, s->undecoded.size);
    s->inflater.next_in = s->packed;
    s->inflater.avail_in = (uInt)s->undecoded.size;
    nb_buffer_truncate(&s->undecoded, 0);
    return unpack_chunk(s, err);
}

static bool start_reading(nb_byte_stream *stream, nb_error *err)
{
    source *s = stream->source;
    bool was_unpacked = unpack_chunk(s, &s->fault);
    if (was_unpacked && strncmp(s->undecoded.data, "\x1f\x8b", 2) == 0)
        was_unpacked = start_inflating(s, &s->fault);
    if (!start_decoding(s, stream->path, err))
        return false;
    add_chunk(stream, was_unpacked);
    nb_byte_stream_take(stream, 0);
    return true;
}

bool nb_byte_stream_open(nb_byte_stream *stream, const char *path, nb_error *err)
{
    source *s = nb_alloc(1, sizeof *s);
    *stream = (nb_byte_stream){.path = path, .text = "", .line = 1, .source = s};
    if (nb_is_directory(path))
        return nb_fail(err, "%s is a folder; name a file in it", path);
    s->file = fopen(path, "rbe");
    if (!s->file)
        return nb_fail_errno(err, "cannot read %s", path);
    struct stat status;
    if (fstat(fileno(s->file), &status) == 0 && S_ISREG(status.st_mode))
        s->file_bytes = (size_t)status.st_size;
    return start_reading(stream, err);
}

bool nb_byte_stream_open_text(nb_byte_stream *stream, const char *text, const char *name,
                              nb_error *err)
{
    source *s = nb_alloc(1, sizeof *s);
    *stream = (nb_byte_stream){.path = name, .text = "", .line = 1, .source = s};
    s->file = fmemopen((void *)text, strlen(text), "r");
    return s->file ? start_reading(stream, err) : nb_fail_errno(err, "cannot read %s", name);
}

void nb_byte_stream_close(nb_byte_stream *stream)
{
    source *s = stream->source;
    if (s->file)
        fclose(s->file);
    if (s->is_gzip)
        inflateEnd(&s->inflater);
    if (s->encoding)
        iconv_close(s->converter);
    nb_buffer_free(&s->undecoded);
    nb_buffer_free(&s->window);
    free(s);
}

size_t nb_byte_stream_line_end(nb_byte_stream *stream, size_t at)
{
    for (; nb_byte_stream_peek(stream, at) != NB_BYTES_END; at = stream->size) {
        const char *newline = memchr(stream->text + at, '\n', stream->size - at);
        if (newline)
            return (size_t)(newline - stream->text);
    }
    return stream->size;
}

size_t nb_byte_stream_span(nb_byte_stream *stream, size_t at, const char *set)
{
    for (int byte; (byte = nb_byte_stream_peek(stream, at)) > 0 && strchr(set, byte);)
        at++;
    return at;
}

bool nb_byte_stream_has(nb_byte_stream *stream, size_t at, const char *text)
{
    for (; *text; text++)
        if (nb_byte_stream_peek(stream, at++) != (uint8_t)*text)
            return false;
    return true;
}

void nb_byte_stream_take(nb_byte_stream *stream, size_t size_bytes)
{
    /* The row that is being taken is whole, whatever fault lies just after it. */
    bool fault_was_met = stream->source->fault_was_met;
    do {
        size_bytes = NB_MIN(size_bytes, stream->size);
        stream->line += count_lines(stream->text, size_bytes);
        stream->text += size_bytes;
        stream->size -= size_bytes;
        size_bytes = strlen(NB_BYTE_ORDER_MARK);
    } while (nb_byte_stream_has(stream, 0, NB_BYTE_ORDER_MARK));
    stream->source->fault_was_met = fault_was_met;
}

bool nb_byte_stream_check(const nb_byte_stream *stream, nb_error *err)
{
    return !stream->source->fault_was_met || nb_fail(err, "%s", stream->source->fault.message);
}

bool nb_byte_stream_is_plain_file(const nb_byte_stream *stream)
{
    return stream->source->file_bytes > 0 && !stream->source->is_gzip;
}

double nb_byte_stream_fraction(const nb_byte_stream *stream)
{
    const source *s = stream->source;
    return s->file_bytes > 0 ? (double)s->read_bytes / (double)s->file_bytes : 0;
}
