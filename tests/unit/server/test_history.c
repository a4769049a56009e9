#include "server/storage/metrics.h"
#include "support/suite.h"

START_TEST(each_point_of_a_long_curve_is_the_mean_of_its_steps)
{
    enum { STEP_COUNT = 5001 };
    nb_history history = {0};
    for (int32_t step = 1; step <= STEP_COUNT; step++)
        nb_history_add(&history, &(nb_step_metrics){.step = step, .loss = step});

    ck_assert_int_gt(history.point_count, NB_MAX_CURVE_POINTS / 2);
    ck_assert_int_le(history.point_count, NB_MAX_CURVE_POINTS);
    int32_t previous = 0;
    for (int32_t i = 0; i < history.point_count; previous = history.curve[i++].step)
        ck_assert_double_eq_tol(history.curve[i].loss, (previous + 1 + history.curve[i].step) / 2.0,
                                1e-9);
    ck_assert_int_eq(previous, STEP_COUNT);
}
END_TEST

START_TEST(the_time_left_overlooks_a_pause_and_follows_a_faster_fleet)
{
    nb_history history = {0};
    int32_t step = 0;
    while (++step <= 50)
        nb_history_add(&history,
                       &(nb_step_metrics){.step = step, .seconds = step == 50 ? 3600 : 4});
    ck_assert_double_eq(nb_history_seconds_left(&history, 100), 50 * 4);
    for (; step <= 55; step++)
        nb_history_add(&history, &(nb_step_metrics){.step = step, .seconds = 1});
    ck_assert_double_eq(nb_history_seconds_left(&history, 100), 45 * 1);
}
END_TEST

START_TEST(many_evaluations_are_thinned_out_evenly)
{
    nb_history history = {0};
    for (int32_t step = 1; step <= 1000; step++)
        nb_history_add(&history, &(nb_step_metrics){.step = step,
                                                    .was_evaluated = true,
                                                    .eval_loss = step + 1,
                                                    .initial_eval_loss = step == 1});

    ck_assert_double_eq(history.initial_eval_loss, 1);
    ck_assert_int_eq(history.best_eval.step, 1);
    ck_assert_int_eq(nb_history_eval_point_count(&history), 1000 / 16);
    for (int32_t i = 0; i < 1000 / 16; i++)
        ck_assert_int_eq(history.eval_curve[i].step, 16 * (int64_t)(i + 1));
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, many_evaluations_are_thinned_out_evenly);
    tcase_add_test(tests, each_point_of_a_long_curve_is_the_mean_of_its_steps);
    tcase_add_test(tests, the_time_left_overlooks_a_pause_and_follows_a_faster_fleet);
}
