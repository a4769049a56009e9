#include "text/batching/dataset.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/random.h"
#include "base/wording.h"
#include "text/batching/dataset_store.h"

#define MAX_TOKEN_COUNT ((UINT64_C(1) << 40) - 1)

static int32_t count_targets(const uint8_t *is_target, size_t length)
{
    int32_t count = 0;
    for (size_t i = 0; i < length; i++)
        count += is_target[i];
    return count;
}

/* Large arrays grow by remapping, and pages that are never written take no memory. */
bool nb_dataset_make_room(nb_dataset *dataset, size_t length, nb_error *err)
{
    size_t token_count = (size_t)dataset->counts.token_count + length;
    bool ok = true;
    if (token_count > dataset->token_capacity) {
        dataset->token_capacity = token_count + token_count / 2;
        int32_t *tokens = reallocarray(dataset->tokens, dataset->token_capacity, sizeof *tokens);
        uint8_t *is_target = realloc(dataset->is_target, dataset->token_capacity);
        dataset->tokens = tokens ? tokens : dataset->tokens;
        dataset->is_target = is_target ? is_target : dataset->is_target;
        ok = tokens && is_target;
    }
    if (ok && (size_t)dataset->counts.example_count == dataset->entry_capacity) {
        dataset->entry_capacity += dataset->entry_capacity / 2 + 64;
        nb_dataset_entry *entries =
            reallocarray(dataset->entries, dataset->entry_capacity, sizeof *entries);
        dataset->entries = entries ? entries : dataset->entries;
        ok = entries != NULL;
    }
    return ok ||
           nb_fail(err, "there is no memory for %zu tokens; use less data or a larger machine",
                   token_count);
}

void nb_dataset_append(nb_dataset *dataset, const int32_t *tokens, const uint8_t *is_target,
                       size_t length, nb_dataset_entry about)
{
    nb_dataset_counts *counts = &dataset->counts;
    counts->target_count += count_targets(is_target, length);
    memmove(dataset->tokens + counts->token_count, tokens, length * sizeof *tokens);
    memmove(dataset->is_target + counts->token_count, is_target, length);
    counts->token_count += (int64_t)length;
    counts->shape_counts[about.shape]++;
    counts->chat_count += nb_shape_is_chat(about.shape);
    counts->pair_count += about.ends_pair != 0;
    counts->cut_count += about.is_cut != 0;
    counts->longest_example = NB_MAX(counts->longest_example, (int32_t)length);
    about.end = (uint64_t)counts->token_count & MAX_TOKEN_COUNT;
    dataset->entries[counts->example_count++] = about;
}

bool nb_dataset_check_columns(const nb_dataset *dataset, const nb_dataset *other, nb_list list,
                              nb_error *err)
{
    nb_columns columns;
    uint32_t used = dataset->used_renamings | (other ? other->used_renamings : 0);
    return nb_columns_parse(&columns, list, err) && nb_columns_check_used(&columns, used, err);
}

/* Selection sampling: every set of `wanted` rows is as likely, and one pass keeps the order. */
static bool is_chosen(nb_random *random, int64_t wanted, int64_t remaining)
{
    return (int64_t)nb_random_below(random, (uint64_t)remaining) < wanted;
}

nb_dataset *nb_dataset_hold_out(nb_dataset *dataset, double fraction, uint64_t seed, nb_error *err)
{
    nb_dataset_counts before = dataset->counts;
    int64_t rows_left = before.row_count - before.dropped_count - before.skipped_count;
    int64_t wanted = NB_MAX(1, llround(fraction * (double)rows_left));
    if (wanted >= rows_left) {
        nb_fail(err,
                "--eval-fraction %g of %" PRId64 " example%s leaves none to train on; lower it, "
                "add rows or give --eval-data",
                fraction, rows_left, nb_plural(rows_left));
        return NULL;
    }
    nb_dataset *held = nb_alloc(1, sizeof *held);
    nb_list_add_all(&held->files, dataset->files);
    held->counts.row_count = wanted;
    dataset->counts = (nb_dataset_counts){.row_count = before.row_count - wanted,
                                          .dropped_count = before.dropped_count,
                                          .skipped_count = before.skipped_count};
    /* A stream that no epoch's shuffle uses. */
    nb_random random = nb_random_start(seed, NB_RANDOM_SHUFFLE, UINT64_MAX);
    bool moves = false;
    for (int64_t i = 0, start = 0, last_row = -1; i < before.example_count; i++) {
        nb_dataset_entry about = dataset->entries[i];
        size_t length = (size_t)((int64_t)about.end - start);
        /* A row's examples stay together: they are a pair, or the later hold the earlier. */
        if (about.row != last_row) {
            moves = is_chosen(&random, wanted, rows_left--);
            wanted -= moves;
            last_row = about.row;
        }
        if (moves && !nb_dataset_make_room(held, length, err)) {
            nb_dataset_free(held);
            return NULL;
        }
        nb_dataset_append(moves ? held : dataset, dataset->tokens + start,
                          dataset->is_target + start, length, about);
        start = (int64_t)about.end;
    }
    return held;
}

void nb_dataset_free(nb_dataset *dataset)
{
    if (!dataset)
        return;
    nb_list_free(&dataset->files);
    free(dataset->tokens);
    free(dataset->is_target);
    free(dataset->entries);
    nb_tokens_free(&dataset->end_tokens);
    free(dataset);
}

nb_dataset_counts nb_dataset_count(const nb_dataset *dataset)
{
    return dataset->counts;
}

const nb_tokens *nb_dataset_end_tokens(const nb_dataset *dataset)
{
    return &dataset->end_tokens;
}

int32_t nb_dataset_group_size(const nb_dataset *dataset)
{
    return dataset->counts.pair_count > 0 ? 2 : 1;
}

nb_example nb_dataset_example(const nb_dataset *dataset, int64_t index)
{
    NB_ASSERT(index >= 0 && index < dataset->counts.example_count);
    nb_dataset_entry found = dataset->entries[index];
    size_t start = index > 0 ? dataset->entries[index - 1].end : 0, length = found.end - start;
    return (nb_example){
        .path = dataset->files.items[found.file],
        .row = found.row,
        .line = found.line,
        .shape = found.shape,
        .length = (int32_t)length,
        .target_count = count_targets(dataset->is_target + start, length),
        .tokens = dataset->tokens + start,
        .is_target = dataset->is_target + start,
    };
}
