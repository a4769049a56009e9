/* A file passes through a block at a time: byte_stream.c makes it text, reader.c cuts that into
 * rows, record.c finds their fields, shape.c recognizes them and labels.c tokenizes them. Here they
 * are cut to length and kept. */
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "tensor/micro_batch.h"
#include "text/batching/dataset_report.h"
#include "text/batching/dataset_store.h"
#include "text/data/bad_rows.h"
#include "text/data/row_block.h"

typedef struct {
    const nb_dataset_options *options;
    nb_columns columns;
    nb_dataset *dataset;
    nb_labeller labeller;
    nb_row_block blocks[2]; /* one is read while the other is labelled */
    nb_bad_rows bad;
    uint16_t file_index;
    enum { UNDECIDED, PAIRS, SINGLES } kind; /* that of the first good row */
    nb_file_tally file;
} loader;

static bool add_example(loader *l, const nb_read_row *row, size_t start, size_t length,
                        bool counts_as_cut, nb_error *err)
{
    if (length > NB_MAX_MICRO_BATCH_TOKENS)
        return nb_fail(err, "the row has %zu tokens; lower --max-length to %d or less", length,
                       NB_MAX_MICRO_BATCH_TOKENS);
    if (!nb_dataset_make_room(l->dataset, length, err))
        return false;
    const nb_encoding *encoding = &row->labelled.encoding;
    nb_dataset_append(l->dataset, encoding->tokens.ids + start,
                      (const uint8_t *)encoding->is_target.data + start, length,
                      (nb_dataset_entry){.file = l->file_index,
                                         .shape = row->labelled.shape & 0x3f,
                                         .is_cut = counts_as_cut,
                                         .ends_pair = row->labelled.is_pair && start > 0,
                                         .row = (int32_t)l->dataset->counts.row_count,
                                         .line = (int32_t)row->place.line});
    l->file.longest_example = NB_MAX(l->file.longest_example, (int32_t)length);
    if (counts_as_cut && l->file.first_cut_line == 0)
        l->file.first_cut_line = row->place.line;
    return true;
}

static bool has_target(const nb_encoding *encoding, size_t start, size_t length)
{
    return length > 0 && memchr(encoding->is_target.data + start, 1, length);
}

static size_t length_of(const nb_encoding *encoding, size_t example)
{
    return nb_encoding_start(encoding, example + 1) - nb_encoding_start(encoding, example);
}

/* Cutting follows labelling, so a cut row gets no end token: its text does not end there. */
static bool keep_or_drop(loader *l, const nb_read_row *row, nb_error *err)
{
    const nb_encoding *encoding = &row->labelled.encoding;
    size_t count = nb_encoding_example_count(encoding), kept_count = 0;
    size_t max_length = (size_t)l->options->max_length;
    bool is_cut = false;
    size_t kept_length = 0;
    for (size_t i = 0; i < count; i++) {
        is_cut |= length_of(encoding, i) > max_length;
        kept_length += NB_MIN(length_of(encoding, i), max_length);
    }
    if (row->labelled.is_pair && kept_length > NB_MAX_MICRO_BATCH_TOKENS)
        return nb_fail(err, "the pair has %zu tokens; lower --max-length to %d or less",
                       kept_length, NB_MAX_MICRO_BATCH_TOKENS / 2);
    for (size_t i = 0; i < count; i++) {
        size_t start = nb_encoding_start(encoding, i);
        size_t length = NB_MIN(length_of(encoding, i), max_length);
        if (!has_target(encoding, start, length))
            continue;
        if (!add_example(l, row, start, length, is_cut && kept_count == 0, err))
            return false;
        kept_count++;
    }
    for (size_t i = 0; kept_count > 0 && i < encoding->end_tokens.count; i++)
        nb_tokens_push_new(&l->dataset->end_tokens, encoding->end_tokens.ids[i]);
    if (kept_count == 0) {
        l->dataset->counts.dropped_count++;
        if (l->file.first_dropped_line == 0)
            l->file.first_dropped_line = row->place.line;
        l->file.cut_away_count += has_target(encoding, 0, encoding->tokens.count);
    }
    return true;
}

/* Neither kind is a bad row here, or --skip-bad-rows could drop most of the data for its first. */
static bool check_kind(loader *l, const nb_read_row *row, nb_error *err)
{
    bool is_pair = row->labelled.is_pair;
    if (l->kind == UNDECIDED)
        l->kind = is_pair ? PAIRS : SINGLES;
    return is_pair == (l->kind == PAIRS) ||
           nb_fail(err,
                   "the row %s a preference pair, unlike those before it; give --objective sft to "
                   "train on all, with the chosen answers of the pairs, or --objective dpo "
                   "--skip-bad-rows to train on the pairs alone",
                   is_pair ? "is" : "is not");
}

static bool add_row(loader *l, const nb_read_row *row, nb_error *err)
{
    nb_dataset_counts *counts = &l->dataset->counts;
    if (row->place.line > INT32_MAX || counts->row_count == INT32_MAX)
        return nb_fail(err, "there are too many lines or rows; use less data");
    if (row->state == NB_ROW_BAD && row->labelled.job_is_at_fault)
        return nb_fail(err, "%s", row->problem);
    if (row->state == NB_ROW_BAD) {
        nb_bad_rows_add(&l->bad, l->file.path, row->place, counts->row_count, row->problem);
        counts->skipped_count++;
    } else if (check_kind(l, row, err) && keep_or_drop(l, row, err)) {
        counts->preference_count += row->labelled.has_preference;
    } else {
        return false;
    }
    l->dataset->used_renamings |= row->renamings;
    counts->row_count++;
    return true;
}

static bool get_tokenizer(loader *l, nb_error *err)
{
    const nb_tokenizer *tokenizer = l->options->tokenizer(l->options->tokenizer_context, err);
    if (tokenizer)
        nb_labeller_take_tokenizer(&l->labeller, tokenizer, &l->options->end_tokens);
    return tokenizer != NULL;
}

/* Takes the rows in file order, so the result and the messages are the same on any threads. */
static bool add_block(loader *l, nb_row_block *block, nb_reader *reader, nb_error *err)
{
    for (size_t i = 0; i < block->row_count; i++) {
        const nb_read_row *row = &block->rows[i];
        if (row->state == NB_ROW_WAITING) {
            if (!get_tokenizer(l, err))
                return false;
            nb_row_block_label(block, NULL, reader, &l->labeller, l->options->thread_count);
        }
        if (!add_row(l, row, err)) {
            nb_row_place_prefix(err, l->file.path, row->place);
            return false;
        }
    }
    return !block->fault || nb_fail(err, "%s", block->fault);
}

static bool add_rows(loader *l, nb_reader *reader, nb_error *err)
{
    int thread_count = l->options->thread_count;
    nb_row_block_read(&l->blocks[0], reader, thread_count);
    for (size_t turn = 0;; turn++) {
        nb_row_block *block = &l->blocks[turn % 2], *next = &l->blocks[1 - turn % 2];
        nb_row_block_label(block, block->is_last ? NULL : next, reader, &l->labeller, thread_count);
        if (!add_block(l, block, reader, err))
            return false;
        if (block->is_last)
            return true;
        nb_progress("reading data", nb_reader_fraction(reader), "%" PRId64 " rows",
                    l->dataset->counts.row_count);
    }
}

static bool is_refused(const loader *l)
{
    return l->bad.count > 0 && !l->options->skip_bad_rows;
}

/* Once the data is refused, the later files are read only for their bad rows. */
static bool add_file(loader *l, size_t index, nb_error *err)
{
    l->file_index = (uint16_t)index;
    l->file = (nb_file_tally){.path = l->dataset->files.items[index], .before = l->dataset->counts};
    nb_reader *reader = nb_reader_open(l->file.path, &l->columns, err);
    if (reader && l->options->ranges)
        nb_reader_limit(reader, l->options->ranges[index]);
    bool ok = reader && add_rows(l, reader, err);
    nb_progress_clear();
    if (ok)
        nb_reader_report(reader);
    /* Writers that work in parallel leave such parts. If all are empty, the last is refused. */
    int64_t row_count = l->dataset->counts.row_count;
    bool is_empty_part = ok && nb_reader_knows_file_is_whole(reader) &&
                         row_count == l->file.before.row_count &&
                         (row_count > 0 || index + 1 < l->dataset->files.count);
    nb_reader_free(reader);
    if (!ok || is_refused(l) || is_empty_part)
        return ok;
    return nb_report_file(&l->file, l->dataset->counts, l->options->max_length, err);
}

static bool refuse_bad_rows(loader *l, nb_error *err)
{
    const char *first = l->bad.messages[0];
    bool some_are_good = l->bad.count < l->dataset->counts.row_count;
    if (l->bad.count == 1)
        return nb_fail(err, "%s%s", first, some_are_good ? " (--skip-bad-rows drops it)" : "");
    nb_bad_rows_log(&l->bad);
    return nb_fail(err, "%.900s (the first of %" PRId64 " bad rows, listed above%s)", first,
                   l->bad.count, some_are_good ? "; --skip-bad-rows drops them" : "");
}

/* An absent file is refused at once, so that nobody waits for the others to load first. */
static bool check_paths(nb_list paths, nb_error *err)
{
    enum { MAX_FILES = 1 << 16 }; /* what an entry can number */
    for (size_t i = 0; i < paths.count; i++)
        if (access(paths.items[i], F_OK) != 0)
            return nb_fail_errno(err, "cannot read %s", paths.items[i]);
    return (paths.count > 0 && paths.count <= MAX_FILES) ||
           nb_fail(err, "%zu data files are named; name from 1 to %d", paths.count, MAX_FILES);
}

static bool add_files(loader *l, nb_error *err)
{
    nb_list *files = &l->dataset->files;
    nb_list_add_all(files, l->options->paths);
    bool ok = nb_columns_parse(&l->columns, l->options->columns, err) && check_paths(*files, err);
    l->labeller.ignored_keys = nb_columns_ignored_keys(&l->columns);
    for (size_t i = 0; ok && i < files->count; i++)
        ok = add_file(l, i, err);
    if (ok && is_refused(l)) {
        /* A misspelt name is the likely cause. */
        if (!nb_columns_check_used(&l->columns, l->dataset->used_renamings, err))
            nb_warn("%s", err->message);
        return refuse_bad_rows(l, err);
    }
    nb_bad_rows_log(&l->bad);
    if (ok && files->count > 1)
        nb_report_counts("in all", l->dataset->counts);
    return ok;
}

nb_dataset *nb_dataset_load(const nb_dataset_options *options, nb_error *err)
{
    NB_ASSERT(options->max_length > 0);
    loader l = {.options = options,
                .dataset = nb_alloc(1, sizeof *l.dataset),
                .labeller = {.end_token = -1,
                             .vocab_size = options->vocab_size,
                             .chat = options->chat,
                             .train_on = options->train_on,
                             .train_on_is_inherited = options->train_on_is_inherited,
                             .objective = options->objective,
                             .max_length = options->max_length}};
    bool ok = add_files(&l, err);
    nb_row_block_free(&l.blocks[0]);
    nb_row_block_free(&l.blocks[1]);
    nb_bad_rows_free(&l.bad);
    nb_tokens_free(&l.labeller.end_tokens);
    json_decref(l.labeller.ignored_keys);
    if (ok)
        return l.dataset;
    nb_dataset_free(l.dataset);
    return NULL;
}
