#include "text/data/format.h"

#include <string.h>

#define WITH_ICONV(encoding) "convert it: iconv -f " encoding " -t UTF-8 FILE > converted.jsonl"
#define WITH_DATASETS(loader)                                           \
    "convert it: python -c \"import datasets; datasets.Dataset." loader \
    ".to_json('converted.jsonl')\""

typedef struct {
    const char *name;
    const char *remedy;
} format;

static const format utf16 = {"UTF-16", WITH_ICONV("UTF-16")};
static const format utf16_le = {"UTF-16", WITH_ICONV("UTF-16LE")};
static const format utf16_be = {"UTF-16", WITH_ICONV("UTF-16BE")};
static const format arrow = {"an Arrow file", WITH_DATASETS("from_file('FILE')")};
static const format feather = {"an Arrow file",
                               "convert it: python -c \"import pandas; pandas.read_feather('FILE')"
                               ".to_json('converted.jsonl', orient='records', lines=True)\""};
static const format parquet = {"a Parquet file", WITH_DATASETS("from_parquet('FILE')")};
static const format gzip = {"compressed with gzip", "unpack it: gzip -dc FILE > converted.jsonl"};
static const format zip = {"a zip archive or a spreadsheet", "unpack it, or export its rows"};
static const format lfs = {"a Git LFS pointer", "fetch the file itself: git lfs pull"};
static const format array = {"a JSON array", "convert it: jq -c '.[]' FILE > converted.jsonl"};
static const format csv = {"CSV", WITH_DATASETS("from_csv('FILE')")};
static const format semicolons = {"CSV", WITH_DATASETS("from_csv('FILE', sep=';')")};
static const format tsv = {"TSV", WITH_DATASETS("from_csv('FILE', sep='\\t')")};
static const format plain = {"plain text",
                             "make a row of each line: jq -Rc '{text: .}' FILE > converted.jsonl"};

static const struct {
    const char *magic;
    const format *format;
} signatures[] = {
    {"\xff\xff\xff\xff", &arrow}, {"ARROW1", &feather},
    {"PAR1", &parquet},           {"\x1f\x8b", &gzip},
    {"PK\x03\x04", &zip},         {"\xff\xfe", &utf16},
    {"\xfe\xff", &utf16},         {"version https://git-lfs", &lfs},
};

static bool starts_with(const char *text, size_t size_bytes, const char *start)
{
    return size_bytes >= strlen(start) && memcmp(text, start, strlen(start)) == 0;
}

/* A header of column names has separators and, unlike prose, no space after them. */
static const format *table_or_prose(const char *text, size_t size_bytes)
{
    for (size_t at = 0; at + 1 < size_bytes && text[at] != '\n'; at++) {
        if (text[at] == '\t')
            return &tsv;
        if ((text[at] == ',' || text[at] == ';') && text[at + 1] != ' ')
            return text[at] == ',' ? &csv : &semicolons;
    }
    return &plain;
}

/* NULL for JSON Lines. */
static const format *recognize(const char *head, size_t size_bytes)
{
    for (size_t i = 0; i < NB_COUNT(signatures); i++)
        if (starts_with(head, size_bytes, signatures[i].magic))
            return signatures[i].format;
    if (size_bytes >= 2 && (head[0] == '\0') != (head[1] == '\0'))
        return head[0] ? &utf16_le : &utf16_be;

    size_t at = starts_with(head, size_bytes, NB_BYTE_ORDER_MARK) ? strlen(NB_BYTE_ORDER_MARK) : 0;
    while (at < size_bytes && head[at] && strchr(" \t\r\n", head[at]))
        at++;
    if (at == size_bytes || head[at] == '{')
        return NULL;
    return head[at] == '[' ? &array : table_or_prose(head + at, size_bytes - at);
}

bool nb_check_data_format(const char *head, size_t size_bytes, const char *path, nb_error *err)
{
    const format *found = recognize(head, size_bytes);
    return !found || nb_fail(err, "%s seems to be %s, but JSON Lines in UTF-8 is needed; %s", path,
                             found->name, found->remedy);
}
