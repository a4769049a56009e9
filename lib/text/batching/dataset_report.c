#include "text/batching/dataset_report.h"

#include <inttypes.h>

#include "base/log.h"
#include "base/wording.h"

static bool refuse_empty_file(const nb_file_tally *file, nb_dataset_counts counts,
                              int32_t max_length, nb_error *err)
{
    const char *path = file->path;
    if (counts.row_count == 0)
        return nb_fail(err, "%s has no rows; check that it is the right file", path);
    if (counts.skipped_count == counts.row_count)
        return nb_fail(err, "%s has only bad rows; repair them, or leave the file out", path);
    if (file->cut_away_count > 0)
        return nb_fail(err,
                       "%s: no row has a token to train on within its first %d; raise --max-length",
                       path, max_length);
    return nb_fail(err,
                   "%s: no row has a token to train on; a chat needs an answer of the assistant "
                   "that is not empty, and ids need one after the first that is not labelled -100",
                   path);
}

void nb_report_counts(const char *name, nb_dataset_counts counts)
{
    bool has_pairs = counts.pair_count > 0;
    int64_t count = has_pairs ? counts.pair_count : counts.example_count;
    nb_log("%s: %" PRId64 " %s%s, %" PRId64 " tokens, %" PRId64 " trained; the longest %shas %d",
           name, count, has_pairs ? "pair" : "example", nb_plural(count), counts.token_count,
           counts.target_count, has_pairs ? "prompt with an answer " : "", counts.longest_example);
}

static void log_file(const nb_file_tally *file, nb_dataset_counts counts, int32_t max_length)
{
    nb_report_counts(file->path, counts);
    if (counts.example_count - counts.pair_count >
        counts.row_count - counts.dropped_count - counts.skipped_count)
        nb_log("%s: some chats give several examples, so that each answer follows the very prompt "
               "that the chat template gives for it",
               file->path);
    if (counts.cut_count > 0)
        nb_warn("%s: cut %" PRId64 " row%s to %d tokens (first at line %" PRId64
                "); raise --max-length to keep more",
                file->path, counts.cut_count, nb_plural(counts.cut_count), max_length,
                file->first_cut_line);
    if (counts.dropped_count > 0)
        nb_warn("%s: dropped %" PRId64 " row%s with no token to train on (first at line %" PRId64
                ")%s",
                file->path, counts.dropped_count, nb_plural(counts.dropped_count),
                file->first_dropped_line,
                file->cut_away_count > 0 ? "; raise --max-length to keep more" : "");
    if (counts.skipped_count > 0)
        nb_warn("%s: skipped %" PRId64 " bad row%s of %" PRId64, file->path, counts.skipped_count,
                nb_plural(counts.skipped_count), counts.row_count);
}

bool nb_report_file(const nb_file_tally *file, nb_dataset_counts all, int32_t max_length,
                    nb_error *err)
{
    const nb_dataset_counts *before = &file->before;
    nb_dataset_counts counts = {.row_count = all.row_count - before->row_count,
                                .example_count = all.example_count - before->example_count,
                                .pair_count = all.pair_count - before->pair_count,
                                .cut_count = all.cut_count - before->cut_count,
                                .dropped_count = all.dropped_count - before->dropped_count,
                                .skipped_count = all.skipped_count - before->skipped_count,
                                .token_count = all.token_count - before->token_count,
                                .target_count = all.target_count - before->target_count,
                                .longest_example = file->longest_example};
    if (counts.example_count == 0)
        return refuse_empty_file(file, counts, max_length, err);
    log_file(file, counts, max_length);
    return true;
}
