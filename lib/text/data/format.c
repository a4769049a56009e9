#include "text/data/format.h"

#include <string.h>
#include <strings.h>

#include "text/data/json_rows.h"

#define MAGIC(bytes) bytes, sizeof(bytes) - 1

static const struct {
    const char *magic;
    size_t magic_bytes;
    nb_arrow_format format;
} arrow_formats[] = {
    {MAGIC("PAR1\x15"), NB_PARQUET},
    {MAGIC("ARROW1\0"), NB_ARROW_FILE},
    {MAGIC("\xff\xff\xff\xff"), NB_ARROW_STREAM},
};

static const struct {
    const char *magic;
    size_t magic_bytes;
    const char *name;
    const char *before_path, *after_path; /* the remedy */
} unread_formats[] = {
    {MAGIC("PK\x03\x04"), "a zip archive or a spreadsheet", "unpack ",
     ", or save its sheet as CSV UTF-8"},
    {MAGIC("\xd0\xcf\x11\xe0"), "an Office file", "open ", " and save it as CSV UTF-8"},
    {MAGIC("\x28\xb5\x2f\xfd"), "compressed with zstd", "unpack it: zstd -dc ", " > unpacked"},
    {MAGIC("\xfd\x37zXZ"), "compressed with xz", "unpack it: xz -dc ", " > unpacked"},
    {MAGIC("BZh91AY&SY"), "compressed with bzip2", "unpack it: bzip2 -dc ", " > unpacked"},
    {MAGIC("\x1f\x8b"), "gzipped twice", "unpack it once: gzip -dc ", " > unpacked.gz"},
    {MAGIC("%PDF-"), "a PDF file", "take out its text: pdftotext ", " converted.txt"},
    {MAGIC("version https://git-lfs"), "a Git LFS pointer",
     "fetch the file itself: git lfs pull --include ", ""},
};

static void append_for_shell(nb_buffer *out, const char *word)
{
    nb_buffer_append_text(out, "'");
    for (; *word; word++)
        nb_buffer_printf(out, *word == '\'' ? "'\\%c'" : "%c", *word);
    nb_buffer_append_text(out, "'");
}

static bool starts_with(const nb_byte_stream *stream, const char *magic, size_t magic_bytes)
{
    return stream->size >= magic_bytes && memcmp(stream->text, magic, magic_bytes) == 0;
}

static bool check_readable(nb_byte_stream *stream, nb_error *err)
{
    for (size_t i = 0; i < NB_COUNT(unread_formats); i++) {
        if (!starts_with(stream, unread_formats[i].magic, unread_formats[i].magic_bytes))
            continue;
        nb_buffer path = {0};
        append_for_shell(&path, stream->path);
        nb_fail(err, "%s is %s, which cannot be read as it is; %s%s%s", stream->path,
                unread_formats[i].name, unread_formats[i].before_path, path.data,
                unread_formats[i].after_path);
        nb_buffer_free(&path);
        return false;
    }
    return true;
}

typedef enum { NAMED_NOTHING, NAMED_JSON, NAMED_TABLE, NAMED_PLAIN } naming;

static bool drop_suffix(const char *path, size_t *size, const char *suffix)
{
    size_t suffix_size = strlen(suffix);
    if (*size < suffix_size || strncasecmp(path + *size - suffix_size, suffix, suffix_size) != 0)
        return false;
    *size -= suffix_size;
    return true;
}

static naming naming_of(const char *path)
{
    static const struct {
        const char *suffix;
        naming naming;
    } suffixes[] = {
        {".jsonl", NAMED_JSON}, {".ndjson", NAMED_JSON}, {".json", NAMED_JSON},
        {".csv", NAMED_TABLE},  {".tsv", NAMED_TABLE},   {".txt", NAMED_PLAIN},
        {".text", NAMED_PLAIN}, {".md", NAMED_PLAIN},
    };
    size_t size = strlen(path);
    drop_suffix(path, &size, ".gz");
    for (size_t i = 0; i < NB_COUNT(suffixes); i++)
        if (drop_suffix(path, &size, suffixes[i].suffix))
            return suffixes[i].naming;
    return NAMED_NOTHING;
}

/* Prose has commas and words such as "text" too, but it has a space after a comma, and its lines do
 * not agree in their counts of them. Excel saves "Unicode text" as a .txt file with tabs. */
static bool is_table(const nb_header *header, naming name)
{
    bool is_first = header->title_count == 0, has_tabs = header->dialect.separator == '\t';
    bool is_regular = header->filled_count > 1 && header->next_row_agrees;
    if (name == NAMED_TABLE)
        return header->filled_count > 0;
    if (header->known_count > 1)
        return is_first || (is_regular && !header->dialect.is_padded);
    if (header->known_count == 1 && header->count == 1)
        return is_first && name == NAMED_NOTHING;
    if (!is_regular || header->dialect.is_padded)
        return false;
    if (header->known_count == 1)
        return is_first || has_tabs || name == NAMED_NOTHING;
    return is_first && (has_tabs || name != NAMED_PLAIN);
}

bool nb_data_format_find(nb_data_format *format, nb_header *header, nb_arrow_format *arrow_format,
                         nb_byte_stream *stream, const nb_columns *columns, nb_error *err)
{
    for (size_t i = 0; i < NB_COUNT(arrow_formats); i++) {
        if (!starts_with(stream, arrow_formats[i].magic, arrow_formats[i].magic_bytes))
            continue;
        *format = NB_FORMAT_ARROW;
        *arrow_format = arrow_formats[i].format;
        return nb_byte_stream_is_plain_file(stream) ||
               nb_fail(err,
                       "%s holds Parquet or Arrow, which cannot be read from a pipe or through "
                       "gzip; save it as a file, unpacked",
                       stream->path);
    }
    if (!check_readable(stream, err))
        return false;
    naming name = naming_of(stream->path);
    *format = NB_FORMAT_JSON;
    if (nb_json_rows_recognize(stream, name == NAMED_PLAIN))
        return true;
    *header = nb_header_find(stream, columns);
    if (is_table(header, name) && (name != NAMED_JSON || header->known_count > 0))
        *format = NB_FORMAT_TABLE;
    else if (name != NAMED_JSON)
        *format = NB_FORMAT_PLAIN;
    return true;
}
