#include "text/batching/batcher.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/random.h"
#include "text/batching/packing.h"

struct nb_batcher {
    const nb_dataset *dataset;
    nb_batcher_options options;
    int32_t group_size; /* a group is an example, or a pair */
    int64_t group_count;
    int32_t *order;      /* [group_count]: the shuffled groups; NULL without shuffling */
    int64_t order_epoch; /* the epoch that `order` is for, from 0; or -1 */
    bool *is_left_out;   /* [group_count] */
    int64_t left_out_count;
};

nb_batcher *nb_batcher_new(const nb_dataset *dataset, const nb_batcher_options *options)
{
    NB_ASSERT(options->batch_size > 0 && options->micro_batch_tokens > 0);
    nb_batcher *batcher = nb_alloc(1, sizeof *batcher);
    int32_t group_size = nb_dataset_group_size(dataset);
    *batcher = (nb_batcher){.dataset = dataset,
                            .options = *options,
                            .group_size = group_size,
                            .group_count = nb_dataset_count(dataset).example_count / group_size,
                            .order_epoch = -1};
    batcher->is_left_out = nb_alloc((size_t)batcher->group_count, sizeof(bool));
    if (options->shuffle)
        batcher->order = nb_alloc((size_t)batcher->group_count, sizeof *batcher->order);
    return batcher;
}

void nb_batcher_free(nb_batcher *batcher)
{
    if (!batcher)
        return;
    free(batcher->is_left_out);
    free(batcher->order);
    free(batcher);
}

void nb_batcher_leave_out(nb_batcher *batcher, int64_t example_index)
{
    int64_t group = example_index / batcher->group_size;
    batcher->left_out_count += !batcher->is_left_out[group];
    batcher->is_left_out[group] = true;
}

bool nb_batcher_has_examples(const nb_batcher *batcher)
{
    return batcher->left_out_count < batcher->group_count;
}

/* The tokens of a group, and of its longest example. Zeros if it is left out. */
static nb_micro_batch_limits size_of(const nb_batcher *batcher, int64_t group)
{
    nb_micro_batch_limits size = {0};
    for (int32_t i = 0; !batcher->is_left_out[group] && i < batcher->group_size; i++) {
        int32_t length =
            nb_dataset_example(batcher->dataset, group * batcher->group_size + i).length;
        size.token_count += length;
        size.example_length = NB_MAX(size.example_length, length);
    }
    return size;
}

int64_t nb_batcher_steps_per_epoch(const nb_batcher *batcher)
{
    return NB_CEIL_DIV(batcher->group_count, batcher->options.batch_size);
}

/* The most tokens that a step can have: those of the batch_size longest groups. */
static int64_t largest_step_tokens(const nb_batcher *batcher, int32_t longest)
{
    int64_t *histogram = nb_alloc((size_t)longest + 1, sizeof *histogram);
    for (int64_t i = 0; i < batcher->group_count; i++)
        histogram[size_of(batcher, i).token_count]++;
    int64_t token_count = 0, places = batcher->options.batch_size;
    for (int32_t length = longest; length > 0; length--) {
        int64_t taken = NB_MIN(places, histogram[length]);
        token_count += taken * length;
        places -= taken;
    }
    free(histogram);
    return token_count;
}

nb_micro_batch_limits nb_batcher_limits(const nb_batcher *batcher)
{
    nb_micro_batch_limits limits = {0};
    for (int64_t i = 0; i < batcher->group_count; i++) {
        nb_micro_batch_limits size = size_of(batcher, i);
        limits.token_count = NB_MAX(limits.token_count, size.token_count);
        limits.example_length = NB_MAX(limits.example_length, size.example_length);
    }
    int64_t step_tokens = largest_step_tokens(batcher, limits.token_count);
    int32_t packed_tokens = (int32_t)NB_MIN(step_tokens, batcher->options.micro_batch_tokens);
    limits.token_count = NB_MAX(limits.token_count, packed_tokens);
    return limits;
}

/* Fisher-Yates, always from file order, so that an epoch does not depend on those before it. */
static void shuffle(nb_batcher *batcher, int64_t epoch)
{
    nb_random random = nb_random_start(batcher->options.seed, NB_RANDOM_SHUFFLE, (uint64_t)epoch);
    for (int64_t i = 0; i < batcher->group_count; i++) {
        uint64_t other = nb_random_below(&random, (uint64_t)i + 1);
        batcher->order[i] = batcher->order[other];
        batcher->order[other] = (int32_t)i;
    }
    batcher->order_epoch = epoch;
}

/* Returns items[*count], which the caller frees. */
static nb_packing_item *choose_groups(nb_batcher *batcher, int64_t step, int32_t *count)
{
    int64_t steps_per_epoch = nb_batcher_steps_per_epoch(batcher);
    int64_t epoch = (step - 1) / steps_per_epoch;
    int64_t first = (step - 1) % steps_per_epoch * batcher->options.batch_size;
    if (batcher->order && batcher->order_epoch != epoch)
        shuffle(batcher, epoch);

    int64_t end = NB_MIN(first + batcher->options.batch_size, batcher->group_count);
    nb_packing_item *items = nb_alloc((size_t)(end - first), sizeof *items);
    *count = 0;
    for (int64_t place = first; place < end; place++) {
        int64_t id = batcher->order ? batcher->order[place] : place;
        if (!batcher->is_left_out[id])
            items[(*count)++] =
                (nb_packing_item){.id = id, .size = size_of(batcher, id).token_count};
    }
    return items;
}

/* Makes a micro-batch with room for each bin's items, and leaves its counts at 0. */
static nb_micro_batch *allocate_bins(const nb_packing_item *items, int32_t item_count,
                                     int32_t group_size, int32_t bin_count)
{
    nb_micro_batch *bins = nb_alloc((size_t)bin_count, sizeof *bins);
    for (int32_t i = 0; i < item_count; i++) {
        bins[items[i].bin].token_count += items[i].size;
        bins[items[i].bin].example_count += group_size;
    }
    for (int32_t i = 0; i < bin_count; i++) {
        bins[i] = nb_micro_batch_new(bins[i].token_count, bins[i].example_count);
        bins[i].token_count = bins[i].example_count = 0;
    }
    return bins;
}

static void append_example(nb_micro_batch *batch, nb_example example, int64_t id)
{
    size_t length = (size_t)example.length;
    memcpy(batch->tokens + batch->token_count, example.tokens, length * sizeof *example.tokens);
    memcpy(batch->is_target + batch->token_count, example.is_target, length);
    batch->token_count += example.length;
    batch->example_lengths[batch->example_count] = example.length;
    batch->example_ids[batch->example_count++] = id;
}

/* No two micro-batches of a step share an example, so this is a total order. */
static int compare_micro_batches(const void *a, const void *b)
{
    const nb_micro_batch *left = a, *right = b;
    if (left->token_count != right->token_count)
        return left->token_count > right->token_count ? -1 : 1;
    return (left->example_ids[0] > right->example_ids[0]) -
           (left->example_ids[0] < right->example_ids[0]);
}

nb_batch nb_batcher_step(nb_batcher *batcher, int64_t step)
{
    NB_ASSERT(step >= 1);
    int32_t item_count;
    nb_packing_item *items = choose_groups(batcher, step, &item_count);
    nb_batch batch = {0};
    batch.micro_batch_count = nb_pack(items, item_count, batcher->options.micro_batch_tokens);
    batch.micro_batches =
        allocate_bins(items, item_count, batcher->group_size, batch.micro_batch_count);
    for (int32_t i = 0; i < item_count; i++) {
        for (int32_t member = 0; member < batcher->group_size; member++) {
            int64_t id = items[i].id * batcher->group_size + member;
            nb_example example = nb_dataset_example(batcher->dataset, id);
            append_example(&batch.micro_batches[items[i].bin], example, id);
            batch.token_count += example.length;
            batch.target_count += example.target_count;
            if (batcher->group_size == 2 && member == 0) {
                batch.pair_count++;
                batch.chosen_target_count += example.target_count;
            }
        }
    }
    free(items);
    qsort(batch.micro_batches, (size_t)batch.micro_batch_count, sizeof *batch.micro_batches,
          compare_micro_batches);
    return batch;
}

void nb_batch_free(nb_batch *batch)
{
    for (int32_t i = 0; i < batch->micro_batch_count; i++)
        nb_micro_batch_free(&batch->micro_batches[i]);
    free(batch->micro_batches);
    *batch = (nb_batch){0};
}
