/* Every instruction set that this machine has, against the plain twin and against itself. */
#include "cases.h"
#include "kernels/cpu/cpu.h"
#include "kernels/plain/plain.h"
#include "support/suite.h"

/* Of a tensor's largest value: some 40 roundings of fp32. */
static const double tolerance = 5e-6;

static void assert_matches(nb_rig actual, nb_rig *expected, double within, const nb_case *c)
{
    nb_error err;
    ck_assert_msg(nb_rig_compare(&actual, expected, within, &err), "%s: %s", c->name, err.message);
    nb_rig_close(&actual);
}

START_TEST(matches_the_plain_twin)
{
    const nb_case *c = &nb_cases[_i];
    nb_rig plain = nb_case_run(c, nb_plain_kernels(), 1);
    for (nb_isa isa = 0; isa < NB_ISA_COUNT; isa++) {
        if (nb_cpu_supports(isa))
            assert_matches(nb_case_run(c, nb_cpu_kernels(isa), 1), &plain,
                           c->run == nb_case_moves ? 0 : tolerance, c);
    }
    nb_rig_close(&plain);
}
END_TEST

START_TEST(l4_thread_count_changes_no_bit)
{
    const nb_case *c = &nb_cases[_i];
    const int thread_counts[] = {2, 3, 5, 24};
    for (nb_isa isa = 0; isa < NB_ISA_COUNT; isa++) {
        if (!nb_cpu_supports(isa))
            continue;
        nb_rig alone = nb_case_run(c, nb_cpu_kernels(isa), 1);
        for (size_t i = 0; i < NB_COUNT(thread_counts); i++)
            assert_matches(nb_case_run(c, nb_cpu_kernels(isa), thread_counts[i]), &alone, 0, c);
        nb_rig_close(&alone);
    }
}
END_TEST

START_TEST(limits_and_earlier_work_change_no_bit)
{
    const nb_kernels *kernels = nb_cpu_kernels(nb_cpu_best_isa());
    const nb_kernel_limits roomy = {.token_count = 2000,
                                    .key_count = 2000,
                                    .feature_count = 4000,
                                    .hidden_size = 4000,
                                    .vocab_size = 5000,
                                    .loss_row_count = 64,
                                    HEADS(80, 4, 256),
                                    .rank = 700};
    const nb_case *c = &nb_cases[_i];
    nb_rig used = nb_rig_open(kernels, 1, &roomy);
    for (int i = 1; i <= 3; i++) {
        const nb_case *earlier = &nb_cases[(_i + 13 * i) % nb_case_count];
        earlier->run(&used, earlier);
    }
    nb_rig_restart(&used);
    c->run(&used, c);

    nb_rig fresh = nb_case_run(c, kernels, 1);
    assert_matches(used, &fresh, 0, c);
    nb_rig_close(&fresh);
}
END_TEST

START_TEST(only_supported_instruction_sets_have_a_table)
{
    for (nb_isa isa = 0; isa < NB_ISA_COUNT; isa++) {
        const nb_kernels *kernels = nb_cpu_kernels(isa);
        ck_assert((kernels != NULL) == nb_cpu_supports(isa));
        if (!kernels)
            continue;
        nb_rig rig = nb_rig_open(kernels, 1, &(nb_kernel_limits){0});
        ck_assert_str_eq(kernels->device_kind(rig.device) + strlen("cpu "), nb_isa_name(isa));
        ck_assert(kernels->measure_peak_flops(rig.device) > 0);
        nb_rig_close(&rig);
    }
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, matches_the_plain_twin, 0, nb_case_count);
    tcase_add_loop_test(tests, l4_thread_count_changes_no_bit, 0, nb_case_count);
    tcase_add_loop_test(tests, limits_and_earlier_work_change_no_bit, 0, nb_case_count);
    tcase_add_test(tests, only_supported_instruction_sets_have_a_table);
}
