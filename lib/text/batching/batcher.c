#include "text/batching/batcher.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/random.h"
#include "tensor/forest.h"
#include "text/batching/packing.h"
#include "text/batching/prefix_trees.h"

enum { SAMPLE_GROUPS = 8192 }; /* the first steps, with about this many, stand for the job */

struct nb_batcher {
    const nb_dataset *dataset;
    nb_batcher_options options;
    nb_sharing sharing;
    int32_t group_size; /* a group is an example, or a pair */
    int64_t group_count;
    int32_t *order;      /* [group_count]: the shuffled groups; NULL without shuffling */
    int64_t order_epoch; /* the epoch that `order` is for, from 0; or -1 */
    bool *is_left_out;   /* [group_count] */
    int64_t left_out_count;
};

/* -- A step's examples -- */

int64_t nb_batcher_steps_per_epoch(const nb_batcher *batcher)
{
    return NB_CEIL_DIV(batcher->group_count, batcher->options.batch_size);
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

static nb_path path_of_example(nb_example example, int64_t id, nb_sharing sharing)
{
    int32_t longest_short = sharing.longest_short_example;
    return (nb_path){
        .id = id,
        .tokens = example.tokens,
        .is_target = example.is_target,
        .target_count = example.target_count,
        .length = example.length,
        .row_count = nb_example_row_count(example.is_target, example.length),
        .kin = sharing.is_allowed ? longest_short && example.length > longest_short : id,
    };
}

static nb_path path_of(const nb_batcher *batcher, int64_t id)
{
    return path_of_example(nb_dataset_example(batcher->dataset, id), id, batcher->sharing);
}

/* Sorted. The caller frees the paths. */
static nb_paths choose_examples(nb_batcher *batcher, int64_t step)
{
    int64_t steps_per_epoch = nb_batcher_steps_per_epoch(batcher);
    int64_t epoch = (step - 1) / steps_per_epoch;
    int64_t first = (step - 1) % steps_per_epoch * batcher->options.batch_size;
    if (batcher->order && batcher->order_epoch != epoch)
        shuffle(batcher, epoch);

    int64_t end = NB_MIN(first + batcher->options.batch_size, batcher->group_count);
    nb_paths paths = {.group_size = batcher->group_size};
    paths.items = nb_alloc((size_t)((end - first) * paths.group_size), sizeof *paths.items);
    for (int64_t place = first; place < end; place++) {
        int64_t group = batcher->order ? batcher->order[place] : place;
        for (int32_t i = 0; !batcher->is_left_out[group] && i < paths.group_size; i++)
            paths.items[paths.count++] = path_of(batcher, group * paths.group_size + i);
    }
    nb_sort_paths(paths);
    return paths;
}

/* -- What the first steps tell -- */

static int64_t sample_step_count(const nb_batcher *batcher)
{
    return NB_CEIL_DIV(NB_MIN(batcher->group_count, SAMPLE_GROUPS), batcher->options.batch_size);
}

double nb_batcher_saved_share(nb_batcher *batcher)
{
    int64_t token_count = 0, row_count = 0;
    for (int64_t step = 1; step <= sample_step_count(batcher); step++) {
        nb_batch batch = nb_batcher_step(batcher, step);
        token_count += batch.token_count;
        row_count += batch.row_count;
        nb_batch_free(&batch);
    }
    return token_count > 0 ? 1 - (double)row_count / (double)token_count : 0;
}

/* The most tokens that a quarter of the groups share with the one before them in their step. */
static int32_t usual_beginning(nb_batcher *batcher)
{
    int32_t length = nb_dataset_count(batcher->dataset).longest_example;
    int64_t *histogram = nb_alloc((size_t)length + 1, sizeof *histogram), count = 0;
    for (int64_t step = 1; step <= sample_step_count(batcher); step++) {
        nb_paths paths = choose_examples(batcher, step);
        for (int32_t i = paths.group_size; i < paths.count; i += paths.group_size, count++)
            histogram[paths.items[i].shared_count]++;
        free(paths.items);
    }
    for (int64_t reached = 0; length > 0; length--) {
        reached += histogram[length];
        if (reached > count / 4)
            break;
    }
    free(histogram);
    return length;
}

int32_t nb_batcher_better_tokens(nb_batcher *batcher)
{
    const int32_t length = usual_beginning(batcher), given = batcher->options.micro_batch_tokens;
    if (length <= given / 2)
        return 0;
    /* Room for the beginning, and at least as much again for what follows it. */
    const int32_t better = NB_MIN(length + NB_MAX(given, length), NB_MAX_MICRO_BATCH_TOKENS);
    nb_batcher_options options = batcher->options;
    options.micro_batch_tokens = better;
    nb_batcher *roomier = nb_batcher_new(batcher->dataset, &options, batcher->sharing);
    bool pays = 1 - nb_batcher_saved_share(roomier) <= 0.9 * (1 - nb_batcher_saved_share(batcher));
    nb_batcher_free(roomier);
    return pays ? better : 0;
}

/* -- The batcher -- */

nb_batcher *nb_batcher_new(const nb_dataset *dataset, const nb_batcher_options *options,
                           nb_sharing sharing)
{
    NB_ASSERT(options->batch_size > 0 && options->micro_batch_tokens > 0);
    nb_batcher *batcher = nb_alloc(1, sizeof *batcher);
    int32_t group_size = nb_dataset_group_size(dataset);
    *batcher = (nb_batcher){.dataset = dataset,
                            .options = *options,
                            .sharing = sharing,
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

/* -- Its limits -- */

/* The most that a group adds to a micro-batch, and its longest example. Zeros if it is left out. */
static nb_micro_batch_limits size_of(const nb_batcher *batcher, int64_t group)
{
    nb_micro_batch_limits size = {0};
    if (batcher->is_left_out[group])
        return size;
    nb_path paths[2];
    for (int32_t i = 0; i < batcher->group_size; i++) {
        paths[i] = path_of(batcher, group * batcher->group_size + i);
        size.token_count += paths[i].row_count + 1;
        size.example_length = NB_MAX(size.example_length, paths[i].length);
    }
    if (batcher->group_size == 2)
        size.token_count -= nb_least_shared_count(&paths[0], &paths[1]);
    size.token_count = NB_MAX(size.token_count, size.example_length);
    return size;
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

/* A recurrent layer keeps megabytes for each fork. So they are counted where all epochs are alike
 * and short, as in an evaluation, whose large rounds would otherwise reserve the most. */
static int32_t most_forks(nb_batcher *batcher, int32_t row_count)
{
    int64_t step_groups = NB_MIN(batcher->options.batch_size, batcher->group_count);
    int32_t bound = nb_most_forks(row_count, step_groups * batcher->group_size), counted = 0;
    if (batcher->options.shuffle || batcher->group_count > SAMPLE_GROUPS)
        return bound;
    for (int64_t step = 1; step <= nb_batcher_steps_per_epoch(batcher); step++) {
        nb_batch batch = nb_batcher_step(batcher, step);
        counted = NB_MAX(counted, batch.most_forks);
        nb_batch_free(&batch);
    }
    return NB_MIN(bound, counted);
}

nb_micro_batch_limits nb_batcher_limits(nb_batcher *batcher)
{
    nb_micro_batch_limits limits = {0};
    for (int64_t i = 0; i < batcher->group_count; i++) {
        nb_micro_batch_limits size = size_of(batcher, i);
        limits.token_count = NB_MAX(limits.token_count, size.token_count);
        limits.example_length = NB_MAX(limits.example_length, size.example_length);
    }
    int64_t step_tokens = largest_step_tokens(batcher, limits.token_count);
    int32_t most_packed = batcher->options.micro_batch_tokens;
    limits.token_count = NB_MAX(limits.token_count, (int32_t)NB_MIN(step_tokens, most_packed));
    if (batcher->sharing.is_allowed)
        limits.fork_count = most_forks(batcher, limits.token_count);
    return limits;
}

/* -- A step's micro-batches -- */

/* A tree's size as the packing sees it. Where it takes a greater share of a micro-batch's forks, or
 * of a lease's tokens, than of the capacity, that share counts, so one sum keeps all three limits.
 */
static int32_t packing_size(const nb_tree *tree, int64_t capacity)
{
    int64_t by_forks = NB_CEIL_DIV(tree->fork_count * capacity, NB_MAX_FORKS);
    int64_t by_tokens = NB_CEIL_DIV(tree->token_count * capacity, NB_MAX_MICRO_BATCH_TOKENS);
    return (int32_t)NB_MAX(tree->size, NB_MAX(by_forks, by_tokens));
}

/* Makes a micro-batch with room for each bin's trees, and leaves its counts at 0. */
static nb_micro_batch *allocate_bins(const nb_packing_item *items, const nb_tree *trees,
                                     int32_t tree_count, int32_t bin_count)
{
    nb_micro_batch *bins = nb_alloc((size_t)bin_count, sizeof *bins);
    for (int32_t i = 0; i < tree_count; i++) {
        bins[items[i].bin].token_count += trees[items[i].id].token_count;
        bins[items[i].bin].example_count += trees[items[i].id].path_count;
    }
    for (int32_t i = 0; i < bin_count; i++) {
        bins[i] = nb_micro_batch_new(bins[i].token_count, bins[i].example_count);
        bins[i].shared_counts = nb_alloc((size_t)bins[i].example_count, sizeof(int32_t));
        bins[i].token_count = bins[i].example_count = 0;
    }
    return bins;
}

static void append_tree(nb_batch *batch, nb_micro_batch *bin, const nb_tree *tree, bool has_pairs)
{
    for (int32_t i = 0; i < tree->path_count; i++) {
        const nb_path *path = &tree->paths[i];
        size_t length = (size_t)path->length;
        int32_t shared_count = i > 0 ? path->shared_count : 0;
        memcpy(bin->tokens + bin->token_count, path->tokens, length * sizeof *path->tokens);
        memcpy(bin->is_target + bin->token_count, path->is_target, length);
        bin->token_count += path->length;
        bin->example_lengths[bin->example_count] = path->length;
        bin->shared_counts[bin->example_count] = shared_count;
        bin->example_ids[bin->example_count++] = path->id;

        batch->token_count += path->length;
        batch->row_count += path->row_count - shared_count;
        batch->target_count += path->target_count;
        if (has_pairs && i % 2 == 0) {
            batch->pair_count++;
            batch->chosen_target_count += path->target_count;
        }
    }
}

/* No two micro-batches of a step share an example, so this is a total order. */
static int compare_micro_batches(const void *a, const void *b)
{
    const nb_micro_batch *left = a, *right = b;
    int32_t left_rows = nb_count_rows(left), right_rows = nb_count_rows(right);
    if (left_rows != right_rows)
        return left_rows > right_rows ? -1 : 1;
    return (left->example_ids[0] > right->example_ids[0]) -
           (left->example_ids[0] < right->example_ids[0]);
}

/* Frees the paths, which are sorted. */
static nb_batch pack_paths(nb_paths paths, int32_t capacity)
{
    int32_t tree_count;
    nb_tree *trees = nb_join_paths(paths, capacity, &tree_count);
    nb_packing_item *items = nb_alloc((size_t)tree_count, sizeof *items);
    for (int32_t i = 0; i < tree_count; i++)
        items[i] = (nb_packing_item){.id = i, .size = packing_size(&trees[i], capacity)};

    nb_batch batch = {.micro_batch_count = nb_pack(items, tree_count, capacity)};
    batch.micro_batches = allocate_bins(items, trees, tree_count, batch.micro_batch_count);
    int32_t *fork_counts = nb_alloc((size_t)batch.micro_batch_count, sizeof *fork_counts);
    for (int32_t i = 0; i < tree_count; i++) {
        const nb_tree *tree = &trees[items[i].id];
        append_tree(&batch, &batch.micro_batches[items[i].bin], tree, paths.group_size == 2);
        fork_counts[items[i].bin] += tree->fork_count;
        batch.most_forks = NB_MAX(batch.most_forks, fork_counts[items[i].bin]);
    }
    free(fork_counts);
    qsort(batch.micro_batches, (size_t)batch.micro_batch_count, sizeof *batch.micro_batches,
          compare_micro_batches);
    free(items);
    free(trees);
    free(paths.items);
    return batch;
}

nb_batch nb_batcher_step(nb_batcher *batcher, int64_t step)
{
    NB_ASSERT(step >= 1);
    return pack_paths(choose_examples(batcher, step), batcher->options.micro_batch_tokens);
}

nb_batch nb_batch_of_examples(const nb_example *examples, const bool *is_alone, int32_t count,
                              int32_t micro_batch_tokens, nb_sharing sharing)
{
    nb_paths paths = {
        .items = nb_alloc((size_t)count, sizeof(nb_path)), .count = count, .group_size = 1};
    for (int32_t i = 0; i < count; i++) {
        paths.items[i] = path_of_example(examples[i], i, sharing);
        if (is_alone[i])
            paths.items[i].kin = -1 - i;
    }
    nb_sort_paths(paths);
    return pack_paths(paths, micro_batch_tokens);
}

void nb_batch_free(nb_batch *batch)
{
    for (int32_t i = 0; i < batch->micro_batch_count; i++)
        nb_micro_batch_free(&batch->micro_batches[i]);
    free(batch->micro_batches);
    *batch = (nb_batch){0};
}
