/* Every instruction set that this machine has, in fp32 and in bf16, against the plain twin and
 * against itself. */
#include "kernels/plain/plain.h"
#include "support/suite.h"
#include "tables.h"

/* Sums of several slices, as in a real model. They try edges that only the
 * CPU's kernels have, and would be slow on the emulator. */
static const nb_case own_cases[] = {
    {"linear with several slices forward", nb_case_linear, .tokens = 83, .width = 1664,
     .format = NB_WEIGHT_NF4, .outputs = {64, 48}, .rank = 32, .has_bias = true,
     .has_residual = true},
    {"linear with several slices backward", nb_case_linear, .tokens = 80, .width = 64,
     .format = NB_WEIGHT_NF4, .outputs = {1600, 64}, .rank = 32, .dropout = 0.1F},
    {"linear with a lone row, across several panels", nb_case_linear, .tokens = 13, .width = 160,
     .format = NB_WEIGHT_BF16, .outputs = {267}, .rank = 5, .has_bias = true, .has_residual = true},
    {"linear in pieces", nb_case_linear, .tokens = 601, .width = 64, .format = NB_WEIGHT_NF4,
     .outputs = {64}, .rank = 16, .has_residual = true},
};

static int case_count(void)
{
    return nb_case_count + (int)NB_COUNT(own_cases);
}

/* A test's index runs through the cases in fp32, and then again in bf16. */
static const nb_case *case_at(int index)
{
    index %= case_count();
    return index < nb_case_count ? &nb_cases[index] : &own_cases[index - nb_case_count];
}

static nb_dtype dtype_at(int index)
{
    return index < case_count() ? NB_F32 : NB_BF16;
}

static void assert_sound(const nb_rig *rig, const nb_case *c)
{
    ck_assert_msg(!rig->failed, "%s: %s", c->name, rig->error.message);
}

static void assert_close(nb_rig actual, const nb_rig *expected, const nb_case *c)
{
    nb_error err;
    double worst = 0;
    assert_sound(&actual, c);
    assert_sound(expected, c);
    ck_assert_msg(
        nb_results_match(&actual.results, &expected->results, actual.precision, &worst, &err),
        "%s on %s: %s", c->name, actual.kernels->device_kind(actual.device), err.message);
    nb_rig_close(&actual);
}

static void assert_same_bits(nb_rig actual, const nb_rig *expected, const nb_case *c)
{
    nb_error err;
    assert_sound(&actual, c);
    assert_sound(expected, c);
    ck_assert_msg(nb_results_equal(&actual.results, &expected->results, &err), "%s on %s: %s",
                  c->name, actual.kernels->device_kind(actual.device), err.message);
    nb_rig_close(&actual);
}

START_TEST(matches_the_plain_twin)
{
    nb_case fitted = *case_at(_i), *c = &fitted;
    /* In bf16 a lone output, whose two terms may cancel, gives no scale for their rounding. */
    if (dtype_at(_i) == NB_BF16 && c->outputs[0] == 1)
        c->outputs[0] = 9;
    const nb_kernels *tables[MAX_TABLES];
    nb_rig plain = nb_case_run(c, (nb_rig_target){.kernels = nb_plain_kernels(),
                                                  .thread_count = 1,
                                                  .precision = dtype_at(_i)});
    for (int i = 0, count = list_tables(tables, dtype_at(_i)); i < count; i++)
        assert_close(nb_case_run(c, target_of(tables[i], 1)), &plain, c);
    nb_rig_close(&plain);
}
END_TEST

START_TEST(thread_count_changes_no_bit)
{
    const nb_case *c = case_at(_i);
    const int thread_counts[] = {2, 3, 5, 24};
    const nb_kernels *tables[MAX_TABLES];
    int count = list_tables(tables, dtype_at(_i));
    /* In bf16 the work is shared out by the same code, so the best table stands for all that have
     * its micro-kernel. */
    for (int t = dtype_at(_i) == NB_F32 ? 0 : count - 1 - nb_cpu_has_amx(); t < count; t++) {
        nb_rig alone = nb_case_run(c, target_of(tables[t], 1));
        for (size_t i = 0; i < NB_COUNT(thread_counts); i++)
            assert_same_bits(nb_case_run(c, target_of(tables[t], thread_counts[i])), &alone, c);
        nb_rig_close(&alone);
    }
}
END_TEST

START_TEST(limits_and_earlier_work_change_no_bit)
{
    const nb_kernels *tables[MAX_TABLES];
    int count = list_tables(tables, dtype_at(_i));
    const nb_kernels *kernels = tables[count - 1];
    const nb_kernel_limits roomy = {.token_count = 2000,
                                    .key_count = 2000,
                                    .feature_count = 4000,
                                    .hidden_size = 4000,
                                    .vocab_size = 5000,
                                    .loss_row_count = 64,
                                    NB_HEADS(80, 4, 512),
                                    .delta = {2, 128, 6, 128},
                                    .experts = {180, 8, 128},
                                    .rank = 700};
    const nb_case *c = case_at(_i);
    nb_rig used = nb_rig_open(target_of(kernels, 1), &roomy);
    for (int i = 1; i <= 3; i++) {
        const nb_case *earlier = case_at(_i + 13 * i);
        nb_case_run_on(&used, earlier);
    }
    nb_rig_restart(&used);
    nb_case_run_on(&used, c);

    nb_rig fresh = nb_case_run(c, target_of(kernels, 1));
    assert_same_bits(used, &fresh, c);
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
        nb_rig rig = nb_rig_open(target_of(kernels, 1), &(nb_kernel_limits){0});
        ck_assert_str_eq(kernels->device_kind(rig.device) + strlen("cpu "), nb_isa_name(isa));
        ck_assert(kernels->measure_peak_flops(rig.device) > 0);
        nb_rig_close(&rig);
    }
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, matches_the_plain_twin, 0, 2 * case_count());
    tcase_add_loop_test(tests, thread_count_changes_no_bit, 0, 2 * case_count());
    tcase_add_loop_test(tests, limits_and_earlier_work_change_no_bit, 0, 2 * case_count());
    tcase_add_test(tests, only_supported_instruction_sets_have_a_table);
}
