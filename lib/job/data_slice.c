#include "job/data_slice.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/log.h"
#include "base/macros.h"
#include "base/wording.h"

/* -- The text -- */

const char *nb_data_slice_find(const char *name)
{
    const char *open = strrchr(name, '[');
    if (!open)
        return NULL;
    size_t length = strspn(open + 1, "0123456789-_%.: ");
    const char *close = open + 1 + length;
    /* A parenthesis is how `datasets` asks for another rounding. */
    bool is_last = *close == ']' && (!close[1] || close[1] == '@' || close[1] == '(');
    return is_last && memchr(open, ':', length + 1) ? open : NULL;
}

/* Returns what follows it. Leaves `bound` alone if there is none. */
static const char *read_bound(int64_t *bound, bool *is_in_percent, const char *text)
{
    const char *digits = text + (*text == '-'), *end = digits;
    int64_t value = 0;
    for (; (*end == '_' || (*end >= '0' && *end <= '9')) && value < INT64_MAX / 100; end++)
        value = *end == '_' ? value : 10 * value + (*end - '0');
    if (end == digits)
        return text;
    *bound = digits > text ? -value : value;
    *is_in_percent |= *end == '%';
    return end + (*end == '%');
}

bool nb_data_slice_parse(nb_data_slice *slice, const char *text, nb_error *err)
{
    *slice = (nb_data_slice){.to = INT64_MAX};
    const char *colon = read_bound(&slice->from, &slice->is_in_percent, text + 1);
    const char *close =
        *colon == ':' ? read_bound(&slice->to, &slice->is_in_percent, colon + 1) : colon;
    if (*close != ']' || close[1] == '(')
        return nb_fail(err, "a slice has whole rows or percents, as in [:1000] or [90%%:]");
    if (slice->is_in_percent && slice->to == INT64_MAX)
        slice->to = 100;
    return !slice->is_in_percent || (llabs(slice->from) <= 100 && llabs(slice->to) <= 100) ||
           nb_fail(err, "a slice's percents are at most 100; give both ends in rows or in percent");
}

/* -- The rows -- */

/* Sets *count to the file's rows, good or bad, but to no more than `limit`. */
static bool count_rows(int64_t *count, const char *path, int64_t limit, const nb_columns *columns,
                       nb_error *err)
{
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        return nb_fail(err, "a slice reads its data twice, which a pipe cannot be; save it first");
    nb_reader *reader = nb_reader_open(path, columns, err);
    nb_cut cut = reader ? NB_CUT_ROW : NB_CUT_FAULT;
    nb_buffer text = {0};
    for (*count = 0; cut != NB_CUT_FAULT && *count < limit; ++*count) {
        nb_row_place place;
        nb_buffer_truncate(&text, 0);
        cut = nb_reader_next(reader, &text, &place, err);
        if (cut == NB_CUT_END)
            break;
        nb_progress("counting rows", nb_reader_fraction(reader), "%" PRId64 " rows", *count);
    }
    nb_progress_clear();
    nb_buffer_free(&text);
    nb_reader_free(reader);
    return cut != NB_CUT_FAULT;
}

/* A half goes to the even row, as in Python. */
static int64_t row_of(int64_t bound, bool is_in_percent, int64_t row_count)
{
    int64_t row = is_in_percent ? llrint((double)(bound * row_count) / 100) : bound;
    return row < 0 ? NB_MAX(row_count + row, 0) : NB_MIN(row, row_count);
}

bool nb_data_slice_divide(nb_row_range *ranges, nb_data_slice slice, nb_list paths,
                          const nb_columns *columns, nb_error *err)
{
    bool needs_total = slice.is_in_percent || slice.from < 0 || slice.to < 0;
    int64_t limit = needs_total ? INT64_MAX : slice.to, row_count = 0;
    for (size_t i = 0; i < paths.count; i++) {
        ranges[i] = (nb_row_range){0};
        if (row_count < limit &&
            !count_rows(&ranges[i].end, paths.items[i], limit - row_count, columns, err))
            return false;
        row_count += ranges[i].end;
    }
    int64_t first = row_of(slice.from, slice.is_in_percent, row_count);
    int64_t end = row_of(slice.to, slice.is_in_percent, row_count);
    if (first >= end && row_count == limit)
        return nb_fail(err, "the slice ends where it starts, or before; widen it");
    if (first >= end)
        return nb_fail(err, "the slice leaves none of the %" PRId64 " row%s; widen it", row_count,
                       nb_plural(row_count));
    int64_t earlier_count = 0;
    for (size_t i = 0; i < paths.count; i++) {
        int64_t own_count = ranges[i].end;
        ranges[i] = (nb_row_range){NB_MAX(first - earlier_count, 0),
                                   NB_MIN(end - earlier_count, own_count)};
        earlier_count += own_count;
    }
    return true;
}
