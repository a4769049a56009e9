/* The rows and the predictions that a micro-batch comes to. */
#include "support/suite.h"
#include "tensor/batch_rows.h"

enum { TRUNK = NB_SHORTEST_FORK, EXAMPLES = 5 };

static const nb_micro_batch_limits roomy = {100, 100, 1};

/* Each example is the tokens 0 to TRUNK - 1, and then these. A capital is a target. */
static nb_micro_batch batch_of(const char *const endings[EXAMPLES], const int32_t *shared)
{
    nb_micro_batch batch = nb_micro_batch_new(EXAMPLES * (TRUNK + 5), EXAMPLES);
    int32_t at = 0;
    for (int i = 0; i < EXAMPLES; i++) {
        for (int32_t k = 0; k < TRUNK; k++)
            batch.tokens[at++] = k;
        for (const char *letter = endings[i]; *letter; letter++) {
            batch.is_target[at] = *letter < 'a';
            batch.tokens[at++] = *letter | ('a' - 'A');
        }
        batch.example_lengths[i] = TRUNK + (int32_t)strlen(endings[i]);
    }
    batch.token_count = at;
    nb_micro_batch sharing = batch;
    sharing.shared_counts = (int32_t *)shared;
    sharing = nb_micro_batch_copy(&sharing);
    nb_micro_batch_free(&batch);
    return sharing;
}

/* One that ends at the fork, a branch with an untrained end, its copy, its sequel, and a branch. */
static nb_micro_batch sample(void)
{
    return batch_of((const char *[]){"A", "ABCd", "ABC", "abcDE", "XyZ"},
                    (const int32_t[]){0, TRUNK, TRUNK + 2, TRUNK + 2, TRUNK});
}

#define ASSERT_NUMBERS(array, ...) \
    ck_assert_mem_eq(array, ((const int32_t[]){__VA_ARGS__}), sizeof((int32_t[]){__VA_ARGS__}))

START_TEST(shared_rows_and_equal_targets_are_there_once)
{
    nb_error err;
    nb_batch_rows rows;
    nb_micro_batch batch = sample();
    ASSERT_OK(nb_batch_rows_make(&rows, &batch, roomy, &err), err);

    ck_assert_int_eq(rows.row_count, TRUNK + 6);
    ASSERT_NUMBERS(rows.tokens + TRUNK, 'a', 'b', 'c', 'd', 'x', 'y');
    ASSERT_NUMBERS(rows.positions + TRUNK, 16, 17, 18, 19, 16, 17);
    ASSERT_NUMBERS(rows.examples + TRUNK - 1, 0, 1, 1, 3, 3, 4, 4);
    ck_assert(rows.forest.limbs.rows == 3 && rows.forest.fork_count == 1);
    ck_assert(nb_limb_at(&rows.forest, 1).row_count == 4 &&
              nb_limb_at(&rows.forest, 2).parent == 0);

    ck_assert_int_eq(rows.prediction_count, 7);
    ASSERT_NUMBERS(rows.predicting_rows, 15, 15, 16, 17, 18, 19, 21);
    ASSERT_NUMBERS(rows.labels, 'a', 'x', 'b', 'c', 'd', 'e', 'z');
    ASSERT_NUMBERS(rows.predictions, 0, 0, 2, 3, 0, 2, 3, 4, 5, 1, 6);
    float sums[7];
    nb_weigh_predictions(sums, &rows, (const float[]){1, 2, 3, 4, 5, -3, 7, 8, 9, 10, 11});
    ck_assert_mem_eq(sums, ((const float[]){8, 10, 0, 11, 8, 9, 11}), sizeof sums);
    nb_batch_rows_free(&rows);
    nb_micro_batch_free(&batch);
}
END_TEST

START_TEST(what_a_kernel_could_not_take_is_refused)
{
    static const char *const reasons[] = {"alike", "alike", "alike", "alike",
                                          "short", "fork",  "rows"};
    nb_micro_batch batch = sample();
    nb_micro_batch_limits limits = roomy;
    batch.shared_counts[0] = _i == 0;
    batch.shared_counts[1] += _i == 1 ? 1 : _i == 2 ? -TRUNK - 1 : 0;
    batch.shared_counts[4] += _i == 3 ? 1 : _i == 4 ? -1 : 0;
    limits.fork_count -= _i == 5;
    limits.token_count = _i == 6 ? TRUNK + 5 : limits.token_count;
    nb_error err;
    nb_batch_rows rows;
    ASSERT_REFUSED(nb_batch_rows_make(&rows, &batch, limits, &err), err, reasons[_i]);
    nb_micro_batch_free(&batch);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, shared_rows_and_equal_targets_are_there_once);
    tcase_add_loop_test(tests, what_a_kernel_could_not_take_is_refused, 0, 7);
}
