/* The values themselves are held to PyTorch's by tests/cluster/test_mathematics.py. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "job/schedule.h"
#include "server/job/optimizer.h"
#include "support/suite.h"
#include "tensor/fixed_point.h"

enum { COUNT = 300001 }; /* several blocks, the last one short */

/* The values after three steps on seeded gradients. */
static float *train(int thread_count, double *norm)
{
    nb_error err;
    nb_optimizer *optimizer = nb_optimizer_new(COUNT, thread_count, &err);
    float *values = nb_alloc(COUNT, sizeof *values);
    int64_t *sum = nb_alloc(COUNT, sizeof *sum);
    nb_random random = nb_random_start(1, NB_RANDOM_SYNTHETIC, 0);
    for (int step = 1; step <= 3; step++) {
        for (int i = 0; i < COUNT; i++)
            sum[i] += (int64_t)nb_random_next(&random) >> 30;
        ck_assert(nb_optimizer_step(optimizer, values, sum, step,
                                    &(nb_adam){1e-3, 0.9, 0.999, 1e-8, 0.1, 1}, norm));
        ck_assert(sum[0] == 0 && sum[COUNT - 1] == 0);
    }
    free(sum);
    nb_optimizer_free(optimizer);
    return values;
}

START_TEST(the_update_does_not_depend_on_the_thread_count)
{
    double norm_alone, norm_shared;
    float *alone = train(1, &norm_alone), *shared = train(3, &norm_shared);
    ck_assert_mem_eq(alone, shared, COUNT * sizeof *alone);
    ck_assert(norm_alone == norm_shared && alone[COUNT - 1] != 0);
    /* The gradients are uniform within 1/8, so their mean square is 1/192. */
    ck_assert_double_eq_tol(norm_alone, sqrt(COUNT / 192.0), 0.2);
    free(alone);
    free(shared);
}
END_TEST

/* Sums below 2^51 take another way to floats than greater ones. */
START_TEST(a_sum_of_any_size_is_rounded_once)
{
    nb_error err;
    nb_optimizer *optimizer = nb_optimizer_new(1, 1, &err);
    for (int bit = 25; bit < 63; bit++) {
        /* Just above a tie, which two roundings would take for one. */
        int64_t magnitude = (INT64_C(1) << bit) + (INT64_C(1) << (bit - 24)) + 1;
        int64_t sum = bit % 2 ? magnitude : -magnitude;
        float value = 0;
        double norm;
        ck_assert(nb_optimizer_step(optimizer, &value, &sum, 1,
                                    &(nb_adam){1e-3, 0.9, 0.999, 1e-8, 0, 0}, &norm));
        ck_assert_double_eq(norm, ldexp(1 + 0x1p-23, bit - 36));
    }
    nb_optimizer_free(optimizer);
}
END_TEST

START_TEST(an_update_that_is_not_finite_is_reported)
{
    nb_error err;
    nb_optimizer *optimizer = nb_optimizer_new(1, 1, &err);
    float value = 0;
    int64_t sum = (int64_t)NB_GRADIENT_SCALE;
    double norm;
    ck_assert(!nb_optimizer_step(optimizer, &value, &sum, 1,
                                 &(nb_adam){1e39, 0.9, 0.999, 1e-8, 0, 0}, &norm));
    nb_optimizer_free(optimizer);
}
END_TEST

/* transformers takes ceil(100 * 0.07) in doubles, which is 8. */
START_TEST(a_fractional_warm_up_rounds_as_transformers_does)
{
    nb_schedule schedule = {NB_SCHEDULE_CONSTANT_WITH_WARMUP, .peak_rate = 8, .warmup = 0.07};
    ck_assert_double_eq(nb_schedule_rate(&schedule, 1, 100), 0);
    ck_assert_double_eq(nb_schedule_rate(&schedule, 8, 100), 7);
    ck_assert_double_eq(nb_schedule_rate(&schedule, 9, 100), 8);
    schedule.kind = NB_SCHEDULE_CONSTANT;
    ck_assert_double_eq(nb_schedule_rate(&schedule, 1, 100), 8);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, the_update_does_not_depend_on_the_thread_count);
    tcase_add_test(tests, a_sum_of_any_size_is_rounded_once);
    tcase_add_test(tests, an_update_that_is_not_finite_is_reported);
    tcase_add_test(tests, a_fractional_warm_up_rounds_as_transformers_does);
}
