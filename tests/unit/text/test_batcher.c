/* Which examples make up a step, and how they are packed. */
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "fixture.h"
#include "text/batching/batcher.h"
#include "text/batching/packing.h"

enum { MAX_EXAMPLES = 40 };

/* Every token of example i is i. */
static nb_dataset *dataset_of(const int32_t *lengths, int count)
{
    nb_dataset_options options = data_options(NULL);
    FILE *file = fopen(options.paths.items[0], "we");
    ck_assert_ptr_nonnull(file);
    for (int i = 0; i < count; i++)
        for (int32_t k = 0; k < lengths[i]; k++)
            fprintf(file, "%s%d%s", k == 0 ? "{\"input_ids\": [" : "", i,
                    k + 1 < lengths[i] ? "," : "]}\n");
    ck_assert_int_eq(fclose(file), 0);
    nb_error err;
    nb_dataset *dataset = nb_dataset_load(&options, &err);
    ASSERT_OK(dataset, err);
    return dataset;
}

static nb_dataset *dataset_of_pairs(int count)
{
    int32_t lengths[MAX_EXAMPLES];
    for (int i = 0; i < count; i++)
        lengths[i] = 2;
    return dataset_of(lengths, count);
}

static nb_batcher *batcher_of(const nb_dataset *dataset, const nb_batcher_options *options)
{
    return nb_batcher_new(dataset, options, (nb_sharing){.is_allowed = true});
}

typedef struct {
    char text[256];
} description;

/* The examples of `count` steps as letters from a, with a space after each micro-batch. */
static description describe(nb_batcher *batcher, int64_t first_step, int count)
{
    description out = {""};
    char *at = out.text;
    for (int64_t step = first_step; step < first_step + count; step++) {
        nb_batch batch = nb_batcher_step(batcher, step);
        for (int32_t i = 0; i < batch.micro_batch_count; i++) {
            for (int32_t k = 0; k < batch.micro_batches[i].example_count; k++)
                *at++ = (char)('a' + batch.micro_batches[i].example_ids[k]);
            *at++ = ' ';
        }
        nb_batch_free(&batch);
    }
    return out;
}

/* Named, so that the text outlives the several statements of Check's macro. */
static void check_steps(nb_batcher *batcher, int64_t first_step, int count, const char *expected)
{
    description found = describe(batcher, first_step, count);
    ck_assert_str_eq(found.text, expected);
}

START_TEST(an_epochs_tail_is_a_step_of_its_own)
{
    nb_dataset *dataset = dataset_of_pairs(17);
    nb_batcher *batcher =
        batcher_of(dataset, &(nb_batcher_options){.batch_size = 16, .micro_batch_tokens = 99});
    ck_assert_int_eq(nb_batcher_steps_per_epoch(batcher), 2);
    check_steps(batcher, 1, 3, "abcdefghijklmnop q abcdefghijklmnop ");
    nb_batch tail = nb_batcher_step(batcher, 2);
    ck_assert_int_eq(tail.target_count, 1);
    nb_batch_free(&tail);
    nb_batcher_free(batcher);
    nb_dataset_free(dataset);
}
END_TEST

START_TEST(packing_is_first_fit_decreasing_with_the_largest_first)
{
    const int32_t lengths[] = {3, 7, 5, 12, 5, 2, 8, 4};
    nb_dataset *dataset = dataset_of(lengths, NB_COUNT(lengths));
    nb_batcher *batcher =
        batcher_of(dataset, &(nb_batcher_options){.batch_size = 8, .micro_batch_tokens = 10});
    check_steps(batcher, 1, 1, "d ba ce gf h ");
    nb_batcher_free(batcher);
    nb_dataset_free(dataset);
}
END_TEST

START_TEST(the_order_follows_the_seed_and_the_epoch_alone)
{
    nb_dataset *dataset = dataset_of_pairs(20);
    nb_batcher_options options = {.batch_size = 1, .micro_batch_tokens = 9, .shuffle = true};
    nb_batcher *batcher = batcher_of(dataset, &options);
    description first = describe(batcher, 1, 20), second = describe(batcher, 21, 20);
    ck_assert_str_ne(first.text, second.text);
    nb_batcher_free(batcher);

    batcher = batcher_of(dataset, &options);
    check_steps(batcher, 21, 20, second.text);
    check_steps(batcher, 1, 20, first.text);
    nb_batcher_free(batcher);

    options.seed = 1;
    batcher = batcher_of(dataset, &options);
    description other = describe(batcher, 1, 20);
    ck_assert_str_ne(other.text, first.text);
    ck_assert_str_ne(other.text, second.text);
    nb_batcher_free(batcher);
    nb_dataset_free(dataset);
}
END_TEST

START_TEST(every_order_is_as_likely)
{
    nb_dataset *dataset = dataset_of_pairs(3);
    nb_batcher *batcher = batcher_of(
        dataset, &(nb_batcher_options){.batch_size = 1, .micro_batch_tokens = 9, .shuffle = true});
    int counts[3][3] = {0};
    for (int64_t epoch = 0; epoch < 6000; epoch++) {
        description order = describe(batcher, 1 + 3 * epoch, 2);
        counts[order.text[0] - 'a'][order.text[2] - 'a']++;
    }
    for (int first = 0; first < 3; first++)
        for (int second = 0; second < 3; second++) /* 100 is 3.5 standard deviations */
            ck_assert_int_le(abs(counts[first][second] - (first == second ? 0 : 1000)), 100);
    nb_batcher_free(batcher);
    nb_dataset_free(dataset);
}
END_TEST

/* A random job, and what one of its epochs has held so far. */
typedef struct {
    int32_t lengths[MAX_EXAMPLES];
    int example_count;
    nb_batcher_options options;
    nb_micro_batch_limits limits;
    int uses[MAX_EXAMPLES];
} job;

static void check_micro_batch(job *j, const nb_micro_batch *batch)
{
    ck_assert_int_le(batch->token_count, j->limits.token_count);
    ck_assert(batch->token_count <= j->options.micro_batch_tokens || batch->example_count == 1);
    int32_t at = 0;
    for (int32_t i = 0; i < batch->example_count; i++) {
        int64_t id = batch->example_ids[i];
        j->uses[id]++;
        ck_assert_int_eq(batch->example_lengths[i], j->lengths[id]);
        ck_assert_int_le(j->lengths[id], j->limits.example_length);
        bool intact = true;
        for (int32_t k = 0; k < j->lengths[id]; k++, at++)
            intact = intact && batch->tokens[at] == id && batch->is_target[at] == (k > 0);
        ck_assert(intact);
    }
    ck_assert_int_eq(at, batch->token_count);
}

static void check_batch(job *j, const nb_batch *batch, int expected_examples)
{
    int64_t token_count = 0, example_count = 0;
    for (int32_t i = 0; i < batch->micro_batch_count; i++) {
        const nb_micro_batch *micro_batch = &batch->micro_batches[i];
        check_micro_batch(j, micro_batch);
        ck_assert(i == 0 || nb_count_rows(micro_batch) <= nb_count_rows(micro_batch - 1));
        token_count += micro_batch->token_count;
        example_count += micro_batch->example_count;
    }
    ck_assert_int_eq(example_count, expected_examples);
    ck_assert_int_eq(batch->token_count, token_count);
    ck_assert_int_eq(batch->target_count, token_count - example_count);
}

static void check_epoch(job *j, nb_batcher *batcher, int64_t epoch)
{
    int64_t step = 1 + epoch * nb_batcher_steps_per_epoch(batcher);
    for (int left = j->example_count; left > 0; left -= j->options.batch_size) {
        nb_batch batch = nb_batcher_step(batcher, step++);
        check_batch(j, &batch, NB_MIN(left, j->options.batch_size));
        nb_batch_free(&batch);
    }
    for (int i = 0; i < j->example_count; i++)
        ck_assert_int_eq(j->uses[i], epoch + 1);
}

static int compare_falling(const void *a, const void *b)
{
    return *(const int32_t *)b - *(const int32_t *)a;
}

/* Sorts the job's lengths. */
static void check_limits_are_tight(job *j)
{
    qsort(j->lengths, (size_t)j->example_count, sizeof *j->lengths, compare_falling);
    int32_t longest_step = 0;
    for (int i = 0; i < NB_MIN(j->example_count, j->options.batch_size); i++)
        longest_step += j->lengths[i];
    ck_assert_int_eq(j->limits.example_length, j->lengths[0]);
    ck_assert_int_le(j->limits.token_count, longest_step);
    ck_assert_int_le(j->limits.token_count, NB_MAX(j->lengths[0], j->options.micro_batch_tokens));
}

static int32_t between(nb_random *random, int32_t lowest, int32_t highest)
{
    return lowest + (int32_t)nb_random_below(random, (uint64_t)highest - (uint64_t)lowest + 1);
}

START_TEST(any_epoch_holds_each_example_once_within_tight_limits)
{
    nb_random random = nb_random_start((uint64_t)_i, NB_RANDOM_SYNTHETIC, 0);
    job j = {.example_count = between(&random, 1, MAX_EXAMPLES), .options.shuffle = _i % 4 != 0};
    j.options.batch_size = between(&random, 1, 12);
    j.options.micro_batch_tokens = between(&random, 1, 120);
    for (int i = 0; i < j.example_count; i++)
        j.lengths[i] = between(&random, 2, 30);

    nb_dataset *dataset = dataset_of(j.lengths, j.example_count);
    nb_batcher *batcher = batcher_of(dataset, &j.options);
    j.limits = nb_batcher_limits(batcher);
    for (int64_t epoch = 0; epoch < 5; epoch++)
        check_epoch(&j, batcher, epoch);
    check_limits_are_tight(&j);
    nb_batcher_free(batcher);
    nb_dataset_free(dataset);
}
END_TEST

/* Trying the bins one by one would take 10^11 steps. */
START_TEST(a_huge_batch_is_packed)
{
    enum { ITEMS = 1000000 };
    nb_packing_item *items = nb_alloc(ITEMS, sizeof *items);
    for (int32_t i = 0; i < ITEMS; i++)
        items[i] = (nb_packing_item){.id = i, .size = i % 2 ? 7 : 3};
    ck_assert_int_eq(nb_pack(items, ITEMS, 10), ITEMS / 2);
    int misplaced_count = 0;
    for (int32_t i = 0; i < ITEMS; i++)
        misplaced_count += items[i].bin != items[i].id / 2;
    ck_assert_int_eq(misplaced_count, 0);
    free(items);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, an_epochs_tail_is_a_step_of_its_own);
    tcase_add_test(tests, packing_is_first_fit_decreasing_with_the_largest_first);
    tcase_add_test(tests, the_order_follows_the_seed_and_the_epoch_alone);
    tcase_add_test(tests, every_order_is_as_likely);
    tcase_add_loop_test(tests, any_epoch_holds_each_example_once_within_tight_limits, 0, 60);
    tcase_add_test(tests, a_huge_batch_is_packed);
}
