/* How examples that begin alike are packed. */
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "fixture.h"
#include "tensor/batch_rows.h"
#include "text/batching/batcher.h"
#include "text/batching/prefix_trees.h"

static const nb_sharing sharing = {.is_allowed = true};

/* Some equal tokens. */
typedef struct {
    int32_t token, count;
} run;

enum { MAX_RUNS = 5 };

typedef struct {
    run runs[MAX_RUNS];
} text;

static void write_tokens(FILE *file, const char *before, const text *example)
{
    for (const run *r = example->runs; r < example->runs + MAX_RUNS; r++)
        for (int32_t k = 0; k < r->count; k++, before = ",")
            fprintf(file, "%s%d", before, r->token);
}

static nb_dataset *dataset_of(const text *texts, int count, int group_size)
{
    nb_dataset_options options = data_options(NULL);
    options.max_length = NB_MAX_MICRO_BATCH_TOKENS / 2;
    FILE *file = fopen(options.paths.items[0], "we");
    ck_assert_ptr_nonnull(file);
    for (int i = 0; i < count; i++) {
        if (group_size == 2)
            fputs(i % 2 ? ", \"rejected\": " : "{\"chosen\": ", file);
        write_tokens(file, "{\"input_ids\": [", &texts[i]);
        write_tokens(file, "], \"labels\": [", &texts[i]);
        fputs(group_size == 1 ? "]}\n" : i % 2 ? "]}}\n" : "]}", file);
    }
    ck_assert_int_eq(fclose(file), 0);
    nb_error err;
    nb_dataset *dataset = nb_dataset_load(&options, &err);
    ASSERT_OK(dataset, err);
    return dataset;
}

typedef struct {
    int64_t row_count, micro_batch_count;
    int32_t most_rows, most_forks; /* that the limits allow */
    int32_t better_tokens;
} packed;

/* An epoch, whose every micro-batch a worker must accept. */
static packed pack(const text *texts, int count, int group_size, nb_batcher_options options,
                   nb_sharing rule)
{
    nb_dataset *dataset = dataset_of(texts, count, group_size);
    nb_batcher *batcher = nb_batcher_new(dataset, &options, rule);
    const nb_micro_batch_limits limits = nb_batcher_limits(batcher);
    const int32_t room = options.micro_batch_tokens;
    packed result = {.most_rows = limits.token_count,
                     .most_forks = limits.fork_count,
                     .better_tokens = nb_batcher_better_tokens(batcher)};
    int64_t row_count = 0;
    bool *is_used = nb_alloc((size_t)count, sizeof *is_used), is_right = true;
    for (int64_t step = 1; step <= nb_batcher_steps_per_epoch(batcher); step++) {
        nb_batch batch = nb_batcher_step(batcher, step);
        for (int32_t i = 0; i < batch.micro_batch_count; i++) {
            const nb_micro_batch *part = &batch.micro_batches[i];
            nb_error err;
            nb_batch_rows rows;
            ASSERT_OK(nb_batch_rows_make(&rows, part, limits, &err), err);
            ck_assert_int_le(part->token_count, NB_MAX_MICRO_BATCH_TOKENS);
            ck_assert(rows.row_count <= room || part->example_count == group_size);
            for (int32_t k = 0; k < part->example_count; k++) {
                int64_t id = part->example_ids[k];
                is_right &=
                    !is_used[id] && part->example_ids[k - k % group_size] == id - id % group_size;
                is_used[id] = true;
            }
            row_count += rows.row_count;
            nb_batch_rows_free(&rows);
        }
        result.row_count += batch.row_count;
        result.micro_batch_count += batch.micro_batch_count;
        nb_batch_free(&batch);
    }
    ck_assert(is_right && !memchr(is_used, false, (size_t)count));
    ck_assert_int_eq(result.row_count, row_count);
    free(is_used);
    nb_batcher_free(batcher);
    nb_dataset_free(dataset);
    return result;
}

static packed pack_step(const text *texts, int count, int32_t micro_batch_tokens, nb_sharing rule)
{
    const nb_batcher_options options = {.batch_size = count,
                                        .micro_batch_tokens = micro_batch_tokens};
    return pack(texts, count, 1, options, rule);
}

/* A system prompt of 30, two questions of 20, and for each three answers of 10, out of order. */
static const text samples[] = {
    {{{1, 30}, {2, 20}, {4, 10}}}, {{{1, 30}, {3, 20}, {4, 10}}}, {{{1, 30}, {2, 20}, {5, 10}}},
    {{{1, 30}, {3, 20}, {5, 10}}}, {{{1, 30}, {2, 20}, {6, 10}}}, {{{1, 30}, {3, 20}, {6, 10}}},
};

START_TEST(each_shared_token_counts_once)
{
    packed whole = pack_step(samples, 6, 130, sharing);
    ck_assert(whole.micro_batch_count == 1 && whole.row_count == 30 + 2 * 20 + 6 * 9);
    ck_assert_int_eq(pack_step(samples, 6, 130, (nb_sharing){0}).row_count, 6 * 59L);
    ck_assert_int_eq(pack_step(samples, 6, 1, sharing).micro_batch_count, 6);
}
END_TEST

START_TEST(fixed_steps_reserve_only_the_forks_that_they_have)
{
    ck_assert_int_eq(pack_step(samples, 6, 130, sharing).most_forks, 3);
    ck_assert_int_eq(pack_step(samples, 6, 129, sharing).most_forks, 1);
}
END_TEST

START_TEST(a_tree_is_cut_where_least_is_shared)
{
    packed cut = pack_step(samples, 6, 129, sharing);
    ck_assert(cut.micro_batch_count == 2 && cut.row_count == 2 * (30 + 20 + 3 * 9L));
}
END_TEST

START_TEST(a_short_fork_costs_only_its_own_tokens)
{
    const text texts[] = {
        {{{1, 20}, {2, 5}, {3, 10}}}, {{{1, 20}, {2, 5}, {4, 10}}}, {{{1, 20}, {5, 15}}}};
    ck_assert_int_eq(pack_step(texts, 3, 999, sharing).row_count, 20 + 3 * 14);
}
END_TEST

START_TEST(long_and_short_examples_share_only_with_their_like)
{
    const text texts[] = {
        {{{1, 30}, {2, 10}}}, {{{1, 30}, {3, 11}}}, {{{1, 30}, {4, 10}}}, {{{1, 30}, {5, 11}}}};
    const nb_sharing long_rope = {.is_allowed = true, .longest_short_example = 40};
    ck_assert_int_eq(pack_step(texts, 4, 999, long_rope).row_count, 2 * (30 + 9 + 10L));
}
END_TEST

START_TEST(more_room_for_a_long_beginning_is_advised_where_it_pays_and_never_taken)
{
    text texts[12];
    for (int i = 0; i < 12; i++)
        texts[i] = (text){{{1, 75}, {2 + i, 25}}};
    packed tight = pack_step(texts, 12, 100, sharing);
    ck_assert(tight.most_rows == 100 && tight.better_tokens == 175);
    ck_assert_int_eq(pack_step(texts, 12, 175, sharing).row_count, 3 * 75 + 12 * 24);

    for (int i = 0; i < 12; i++)
        texts[i].runs[1].count = 2;
    ck_assert_int_eq(pack_step(texts, 12, 100, sharing).better_tokens, 0);
    for (int i = 2; i < 12; i++)
        texts[i] = (text){{{2 + i, 100}}};
    ck_assert_int_eq(pack_step(texts, 12, 100, sharing).better_tokens, 0);
}
END_TEST

/* The forks are those of many trees, of one, or just one with many branches. */
START_TEST(a_micro_batch_has_no_more_forks_than_kernels_take)
{
    enum { COUNT = 4 * NB_MAX_FORKS };
    text texts[COUNT];
    for (int i = 0; i < COUNT; i++)
        texts[i] = (text){{{1, _i ? 16 : 0}, {2 + i / 2, _i < 2 ? 16 : 1}, {i % 2, 2}}};
    static const int64_t counts[] = {2, 3, 1};
    ck_assert_int_eq(pack_step(texts, COUNT, 65536, sharing).micro_batch_count, counts[_i]);
}
END_TEST

START_TEST(a_micro_batch_fits_a_lease_however_much_is_shared)
{
    enum { COUNT = 300 };
    text texts[COUNT];
    for (int i = 0; i < COUNT; i++)
        texts[i] = (text){{{1, 1000}}};
    ck_assert_int_eq(pack_step(texts, COUNT, 4096, sharing).micro_batch_count, 2);
}
END_TEST

static int32_t below(nb_random *random, int32_t end)
{
    return (int32_t)nb_random_below(random, (uint64_t)end);
}

/* Runs of only two tokens part from each other at any depth, and are often each other's starts. */
START_TEST(any_trees_stay_within_the_limits)
{
    nb_random random = nb_random_start((uint64_t)_i, NB_RANDOM_SYNTHETIC, 0);
    text texts[200];
    int count = 2 + 2 * below(&random, 100), group_size = 1 + _i % 2, trunk = below(&random, 60);
    for (int i = 0; i < count; i++) {
        texts[i].runs[0] = (run){below(&random, 8) == 0, 2 + trunk};
        for (int k = 1; k + 1 < MAX_RUNS; k++)
            texts[i].runs[k] = (run){below(&random, 2), below(&random, 5) * (_i % 3 ? 7 : 16)};
        texts[i].runs[MAX_RUNS - 1] = (run){i % group_size, 1}; /* a pair's answers must differ */
    }
    nb_batcher_options options = {.batch_size = 1 + below(&random, 100), .shuffle = _i % 4 < 2};
    options.micro_batch_tokens = 1 + below(&random, _i % 5 ? 300 : 9000);
    const nb_sharing rule = {.is_allowed = true, .longest_short_example = _i % 7 ? 0 : 70};
    ck_assert_int_le(pack(texts, count, group_size, options, rule).row_count,
                     pack(texts, count, group_size, options, (nb_sharing){0}).row_count);
}
END_TEST

/* Comparing each example with each would take 10^11 steps. */
START_TEST(a_huge_batch_is_joined)
{
    enum { COUNT = 400000, LENGTH = NB_SHORTEST_FORK + 1, TREE_PATHS = 100 };
    int32_t *tokens = nb_alloc((size_t)COUNT * LENGTH, sizeof *tokens), tree_count;
    nb_paths paths = {nb_alloc(COUNT, sizeof *paths.items), COUNT, 1};
    for (int64_t i = 0; i < COUNT; i++) {
        tokens[(i + 1) * LENGTH - 1] = (int32_t)(i * 7919 % COUNT);
        paths.items[i] = (nb_path){
            .id = i, .tokens = tokens + i * LENGTH, .length = LENGTH, .row_count = LENGTH};
    }
    nb_sort_paths(paths);
    free(nb_join_paths(paths, NB_SHORTEST_FORK + 2 * TREE_PATHS, &tree_count));
    ck_assert_int_eq(tree_count, COUNT / TREE_PATHS);
    free(paths.items);
    free(tokens);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, each_shared_token_counts_once);
    tcase_add_test(tests, fixed_steps_reserve_only_the_forks_that_they_have);
    tcase_add_test(tests, a_tree_is_cut_where_least_is_shared);
    tcase_add_test(tests, a_short_fork_costs_only_its_own_tokens);
    tcase_add_test(tests, long_and_short_examples_share_only_with_their_like);
    tcase_add_test(tests, more_room_for_a_long_beginning_is_advised_where_it_pays_and_never_taken);
    tcase_add_loop_test(tests, a_micro_batch_has_no_more_forks_than_kernels_take, 0, 3);
    tcase_add_test(tests, a_micro_batch_fits_a_lease_however_much_is_shared);
    tcase_add_loop_test(tests, any_trees_stay_within_the_limits, 0, 120);
    tcase_add_test(tests, a_huge_batch_is_joined);
}
