/* The distribution of the draws, and logits that are not finite. */
#include <math.h>

#include "kernels/plain/plain.h"
#include "support/suite.h"
#include "tables.h"

enum { WORDS = 11, COLS = 16, DRAWS = 2000 };

static const float logits[COLS] = {0.5F,  -1.25F, 2,     1.5F,      -3, 0.5F,
                                   1.75F, -0.0F,  0.25F, -INFINITY, 1};

/* The softmax after transformers' TemperatureLogitsWarper, TopKLogitsWarper and TopPLogitsWarper.
 */
static const struct {
    nb_sampler sampler;
    double shares[WORDS];
} cases[] = {
    {{0, 1, 0, 1},
     {0.0628, 0.0109, 0.2814, 0.1707, 0.0019, 0.0628, 0.2191, 0.0381, 0.0489, 0, 0.1035}},
    {{0, 0.5F, 3, 1}, {0, 0, 0.5065, 0.1863, 0, 0, 0.3072, 0, 0, 0, 0}},
    {{0, 2, 5, 1}, {0.1121, 0, 0.2374, 0.1849, 0, 0.1121, 0.2095, 0, 0, 0, 0.1440}},
    {{0, 1, 0, 0.6F}, {0, 0, 0.4192, 0.2543, 0, 0, 0.3265, 0, 0, 0, 0}},
    {{0, 0.7F, 4, 0.8F}, {0, 0, 0.4568, 0.2236, 0, 0, 0.3196, 0, 0, 0, 0}},
    {{0, 1, 0, 1e-06F}, {0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0}},
    {{2, 1, 0, 0.5F}, {0, 0, 0.3749, 0.2911, 0, 0, 0.3340, 0, 0, 0, 0}},
};

/* Adds to counts[WORDS] the draws from one row, by uniforms that are evenly spread. */
static void count_draws(int *counts, const nb_kernels *kernels, const float *row,
                        nb_sampler sampler)
{
    int32_t tokens[DRAWS];
    float uniforms[DRAWS];
    for (int i = 0; i < DRAWS; i++)
        uniforms[i] = (float)i / DRAWS;
    nb_rig rig = nb_rig_open(target_of(kernels, 2),
                             &(nb_kernel_limits){.vocab_size = WORDS, .text_count = DRAWS});
    kernels->sample(rig.stream, nb_matrix(tokens, NB_I32, 1, DRAWS),
                    (nb_tensor){(void *)row, NB_F32, DRAWS, COLS, 0}, WORDS,
                    nb_matrix(uniforms, NB_F32, 1, DRAWS), &sampler);
    nb_rig_close(&rig);
    for (int i = 0; i < DRAWS; i++) {
        ck_assert(tokens[i] >= 0 && tokens[i] < WORDS);
        counts[tokens[i]]++;
    }
}

static int list_all_tables(const nb_kernels **tables)
{
    tables[0] = nb_plain_kernels();
    return 1 + list_tables(tables + 1, NB_F32);
}

START_TEST(draws_have_the_distribution_of_transformers)
{
    const nb_kernels *tables[MAX_TABLES + 1];
    for (int t = 0, count = list_all_tables(tables); t < count; t++) {
        int counts[WORDS] = {0};
        count_draws(counts, tables[t], logits, cases[_i].sampler);
        for (int word = 0; word < WORDS; word++) {
            ck_assert_double_eq_tol(counts[word], DRAWS * cases[_i].shares[word], 1.2);
            ck_assert(cases[_i].shares[word] > 0 || counts[word] == 0);
        }
    }
}
END_TEST

START_TEST(temperature_zero_takes_the_first_largest_logit)
{
    const nb_kernels *tables[MAX_TABLES + 1];
    for (int t = 0, count = list_all_tables(tables); t < count; t++) {
        int counts[WORDS] = {0};
        count_draws(counts, tables[t], (float[COLS]){-INFINITY, 2, 3, 3, 1, [WORDS] = 9},
                    (nb_sampler){.top_p = 1});
        ck_assert_int_eq(counts[2], DRAWS);
    }
}
END_TEST

START_TEST(logits_that_are_not_finite_still_give_a_word)
{
    const nb_kernels *tables[MAX_TABLES + 1];
    const float bad[] = {NAN, INFINITY, -INFINITY};
    float row[COLS];
    for (int i = 0; i < COLS; i++)
        row[i] = i == 3 && _i < 2 ? 1 : bad[_i];
    for (int t = 0, count = list_all_tables(tables); t < count; t++)
        count_draws((int[WORDS]){0}, tables[t], row, (nb_sampler){0, 1, 4, 0.5F});
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, draws_have_the_distribution_of_transformers, 0, NB_COUNT(cases));
    tcase_add_test(tests, temperature_zero_takes_the_first_largest_logit);
    tcase_add_loop_test(tests, logits_that_are_not_finite_still_give_a_word, 0, 3);
}
