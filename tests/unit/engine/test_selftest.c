/* The self-check catches each way in which a kernel can be wrong, and says where. */
#include "engine/selftest/selftest.h"

#include <math.h>

#include "engine/rig/results.h"
#include "fake_gpus.h"
#include "fixture.h"
#include "kernels/host/host.h"

static nb_kernels sound;
static bool has_faulted;

static void slightly_off(nb_stream *s, nb_tensor y, nb_tensor gate, nb_tensor up, nb_activation a)
{
    sound.glu(s, y, gate, up, a);
    nb_row(y, y.rows - 1)[y.cols - 1] += 1e-3F;
}

static void skips_a_row(nb_stream *s, nb_tensor y, nb_tensor gate, nb_tensor up, nb_activation a)
{
    sound.glu(s, nb_tensor_rows(y, 1, y.rows - 1), nb_tensor_rows(gate, 1, y.rows - 1),
              nb_tensor_rows(up, 1, y.rows - 1), a);
}

static void gives_nan(nb_stream *s, nb_tensor y, nb_tensor gate, nb_tensor up, nb_activation a)
{
    sound.glu(s, y, gate, up, a);
    nb_row(y, 2)[3] = NAN;
}

static void overruns(nb_stream *s, nb_tensor y, nb_tensor gate, nb_tensor up, nb_activation a)
{
    sound.glu(s, y, gate, up, a);
    nb_row(y, 0)[y.cols] = 0;
}

static void spoils_its_input(nb_stream *s, nb_tensor y, nb_tensor gate, nb_tensor up,
                             nb_activation a)
{
    sound.glu(s, y, gate, up, a);
    nb_row(gate, 0)[0] = 0;
}

static void varies(nb_stream *s, nb_tensor y, nb_tensor gate, nb_tensor up, nb_activation a)
{
    static int call_count;
    sound.glu(s, y, gate, up, a);
    if (call_count++ % 2)
        nb_row(y, 0)[0] = nextafterf(nb_row(y, 0)[0], INFINITY);
}

static void faults(nb_stream *s, nb_tensor y, nb_tensor gate, nb_tensor up, nb_activation a)
{
    (void)s, (void)y, (void)gate, (void)up, (void)a;
    has_faulted = true;
}

static bool report_fault(nb_stream *s, nb_error *err)
{
    (void)s;
    return !has_faulted || nb_fail(err, "an illegal address");
}

static const struct {
    void (*glu)(nb_stream *s, nb_tensor y, nb_tensor gate, nb_tensor up, nb_activation a);
    const char *words;
} defects[] = {
    {slightly_off, "kernel glu gave y[18, 95]"},
    {skips_a_row, "kernel glu gave y[0, 0]"},
    {gives_nan, "kernel glu gave y[2, 3] = nan"},
    {overruns, "kernel glu wrote outside its outputs, in or near y"},
    {spoils_its_input, "kernel glu wrote outside its outputs, in or near x"},
    {varies, "a second run differed from the first: kernel glu"},
    {faults, "kernel glu: an illegal address"},
};

START_TEST(gpu_with_a_broken_kernel_does_not_train)
{
    nb_error err;
    tiny_model model = tiny_model_new("{}");
    nb_backend backend = fake_gpu_backend(1);
    sound = gpus.kernels;
    gpus.kernels.glu = defects[_i].glu;
    gpus.kernels.synchronize = report_fault;
    ASSERT_REFUSED(nb_node_open(&backend, &model.workload, &err), err, defects[_i].words);
    ck_assert_ptr_nonnull(strstr(err.message, "device 0 (cpu"));
    tiny_model_free(&model);
}
END_TEST

/* Granite's scale is 1 by default, however large the heads. */
START_TEST(sound_bf16_device_passes_with_a_large_softmax_scale)
{
    nb_error err;
    tiny_model model = tiny_model_new("{\"model_type\": \"granite\", \"head_dim\": 128, "
                                      "\"num_attention_heads\": 32, \"num_key_value_heads\": 8}");
    nb_backend backend = cpu_backend(1);
    ASSERT_OK(nb_backend_set_precision(&backend, NB_PRECISION_BF16, &err) &&
                  nb_selftest_workload(&backend, &model.workload, &err),
              err);
    tiny_model_free(&model);
}
END_TEST

static nb_device *open_with_index_as_threads(int index, int thread_count, nb_error *err)
{
    (void)thread_count;
    return sound.device_open(0, index + 1, err);
}

static void wrong_on_device_1(nb_stream *s, nb_tensor y, nb_tensor gate, nb_tensor up,
                              nb_activation a)
{
    (s->device->thread_count == 2 ? skips_a_row : sound.glu)(s, y, gate, up, a);
}

static void count_failures(void *context, const char *case_name, int device, double worst,
                           const nb_error *failure)
{
    (void)worst;
    int *counts = context;
    counts[device] += failure != NULL;
    ck_assert(!failure || strstr(case_name, "glu") || strstr(case_name, "mlp"));
}

START_TEST(whole_check_goes_on_and_blames_only_the_broken_device)
{
    nb_error err;
    int failure_counts[2] = {0};
    nb_backend backend = fake_gpu_backend(2);
    sound = gpus.kernels;
    gpus.kernels.device_open = open_with_index_as_threads;
    gpus.kernels.glu = wrong_on_device_1;
    ASSERT_REFUSED(nb_selftest_kernels(&backend, count_failures, failure_counts, &err), err,
                   "device 1");
    ck_assert_int_eq(failure_counts[0], 0);
    ck_assert_int_gt(failure_counts[1], 1);
}
END_TEST

START_TEST(rounding_to_bf16_takes_the_nearest_and_ties_to_even)
{
    ck_assert_float_eq(nb_round_to(NB_BF16, 1 + 0x1p-8F), 1);
    ck_assert_float_eq(nb_round_to(NB_BF16, 1 + 0x1.01p-8F), 1 + 0x1p-7F);
    ck_assert_float_eq(nb_round_to(NB_BF16, -1 - 0x3p-8F), -1 - 0x1p-6F);
}
END_TEST

/* Whether a device may give `stored` for every element whose exact value is `exact`. */
static bool accepts(nb_accuracy accuracy, float stored, float exact)
{
    uint16_t bits = (uint16_t)(nb_float_bits(stored) >> 16);
    nb_result actual = {"kernel", "y", accuracy, nb_matrix(&bits, NB_BF16, 1, 1)};
    nb_result expected = {"kernel", "y", accuracy, nb_matrix(&exact, NB_F32, 1, 1)};
    nb_error err;
    double worst = 0;
    return nb_results_match(&(nb_results){&actual, 1}, &(nb_results){&expected, 1}, NB_BF16, &worst,
                            &err);
}

START_TEST(bf16_result_is_allowed_its_roundings_and_no_more)
{
    ck_assert(accepts(NB_EXACT, 1, 1.0039F));
    ck_assert(!accepts(NB_EXACT, 1, 1.00392F));
    ck_assert(accepts(NB_ROUNDED_ONCE, 1, 1.00392F));
    ck_assert(!accepts(NB_ROUNDED_ONCE, 1, 1.0042F));
    ck_assert(accepts(NB_ROUNDED_INSIDE, 1, 1.007F));
    ck_assert(!accepts(NB_ROUNDED_INSIDE, 1, 1.009F));
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, gpu_with_a_broken_kernel_does_not_train, 0, NB_COUNT(defects));
    tcase_add_test(tests, sound_bf16_device_passes_with_a_large_softmax_scale);
    tcase_add_test(tests, whole_check_goes_on_and_blames_only_the_broken_device);
    tcase_add_test(tests, rounding_to_bf16_takes_the_nearest_and_ties_to_even);
    tcase_add_test(tests, bf16_result_is_allowed_its_roundings_and_no_more);
}
