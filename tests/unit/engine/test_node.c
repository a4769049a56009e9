/* Several devices give one device's sum, whatever becomes of the link between them. */
#include <stdlib.h>

#include "engine/backend/link.h"
#include "fake_gpus.h"
#include "fixture.h"
#include "tensor/fixed_point.h"

enum { BATCH_COUNT = 7 };

static tiny_model model;
static nb_micro_batch batches[BATCH_COUNT];
static sums on_one_device;

static void set_up(void)
{
    model = tiny_model_new("{}");
    model.workload.lora.dropout = 0.1;
    for (int i = 0; i < BATCH_COUNT; i++)
        batches[i] = BATCH(2 * (int64_t)i, 70 - 9 * i, 2 + i);
    nb_backend backend = cpu_backend(1);
    on_one_device = sum_with(&backend, &model, batches, BATCH_COUNT);
}

static void tear_down(void)
{
    free(on_one_device.gradient);
    free_batches(batches, BATCH_COUNT);
    tiny_model_free(&model);
}

START_TEST(any_number_of_devices_gives_the_same_bytes)
{
    nb_backend backend = cpu_backend(_i);
    assert_same_sums(sum_with(&backend, &model, batches, BATCH_COUNT), &on_one_device);
}
END_TEST

START_TEST(gpus_get_the_packed_base_from_one_upload)
{
    capture_log();
    nb_backend backend = fake_gpu_backend(3);
    assert_same_sums(sum_with(&backend, &model, batches, BATCH_COUNT), &on_one_device);
    ck_assert_int_eq(gpus.placed_count, model.base->shard_count);
    ck_assert(log_says("over NCCL"));
}
END_TEST

START_TEST(idle_devices_add_nothing_of_an_earlier_run)
{
    nb_backend one = cpu_backend(1), three = fake_gpu_backend(3);
    sums expected = sum_with(&one, &model, batches, 1);
    nb_node *node = open_node(&three, &model);
    assert_same_sums(sum_on(node, &model, batches, BATCH_COUNT), &on_one_device);
    assert_same_sums(sum_on(node, &model, batches, 1), &expected);
    free(expected.gradient);
    nb_node_free(node);
}
END_TEST

START_TEST(sum_may_be_read_again_and_in_parts)
{
    nb_backend backend = fake_gpu_backend(2);
    nb_node *node = open_node(&backend, &model);
    gpus.reduce_count = 0;
    sums s = sum_on(node, &model, batches, BATCH_COUNT);
    memset(s.gradient, 0, (size_t)s.value_count * sizeof *s.gradient);
    for (int32_t layer = model.workload.config.layer_count - 1; layer >= 0; layer--) {
        nb_error err;
        nb_span span = nb_span_of(&model.workload, nb_layer_stage(layer));
        ASSERT_OK(nb_node_read_sum(node, s.gradient + span.first, span, &err), err);
    }
    assert_same_sums(s, &on_one_device);
    ck_assert_int_eq(gpus.reduce_count, 1);
    nb_node_free(node);
}
END_TEST

static const struct {
    nccl_behaviour nccl;
    const char *cause;
} breakages[] = {
    {NCCL_CANNOT_START, "no room in /dev/shm"},
    {NCCL_MOVES_NOTHING, "a known sum between the devices came out wrong"},
    {NCCL_SPOILS_BROADCASTS, "a known broadcast reached device 1 wrong"},
    {NCCL_TIMES_OUT, "the deadline passed"},
};

START_TEST(broken_nccl_gives_way_to_host_memory)
{
    capture_log();
    nb_backend backend = fake_gpu_backend(3);
    gpus.nccl = breakages[_i].nccl;
    assert_same_sums(sum_with(&backend, &model, batches, BATCH_COUNT), &on_one_device);
    ck_assert(log_says(breakages[_i].cause));
    ck_assert(log_says("summing through host memory"));
}
END_TEST

START_TEST(collective_that_fails_mid_job_never_gives_a_sum)
{
    nb_backend backend = fake_gpu_backend(2);
    nb_node *node = open_node(&backend, &model);
    nb_error err;
    nb_run_result result;
    nb_step step = step_of(batches, BATCH_COUNT);
    ASSERT_OK(run_batches(node, &result, &step, batches, BATCH_COUNT, &err), err);

    int64_t value;
    gpus.nccl = NCCL_TIMES_OUT;
    ASSERT_REFUSED(nb_node_read_sum(node, &value, (nb_span){0, 1}, &err), err, "the deadline");
    gpus.nccl = NCCL_WORKS;
    ASSERT_REFUSED(nb_node_read_sum(node, &value, (nb_span){0, 1}, &err), err, "the deadline");
    ASSERT_REFUSED(run_batches(node, &result, &step, batches, 1, &err), err, "the deadline");
    nb_node_free(node);
}
END_TEST

START_TEST(failed_broadcast_fails_placing_the_base)
{
    nb_error err;
    nb_backend backend = fake_gpu_backend(2);
    nb_node *node = nb_node_open(&backend, &model.workload, &err);
    ASSERT_OK(node, err);
    gpus.nccl = NCCL_TIMES_OUT;
    ASSERT_REFUSED(nb_node_place_base(node, model.base->shards, &err), err, "the deadline");
    nb_node_free(node);
}
END_TEST

START_TEST(sum_through_host_memory_reports_an_overflow)
{
    nb_error err;
    nb_backend backend = cpu_backend(2);
    nb_device *device = nb_backend_open(&backend, 0, &err);
    nb_stream *stream = backend.kernels->stream_open(device, &(nb_kernel_limits){0}, &err);
    nb_link *link =
        nb_link_open(&backend, (nb_link_end[]){{device, stream}, {device, stream}}, &err);
    ASSERT_OK(link, err);

    int64_t a = (int64_t)(1e8 * NB_GRADIENT_SCALE), b = a;
    ASSERT_REFUSED(nb_link_reduce(link, (int64_t *[]){&a, &b}, 1, &err), err, "overflowed");

    nb_link_free(link);
    backend.kernels->stream_close(stream);
    backend.kernels->device_close(device);
}
END_TEST

START_TEST(cancelled_run_leaves_no_trace_in_the_next)
{
    nb_backend backend = cpu_backend(2);
    nb_node *node = open_node(&backend, &model);
    nb_error err;
    nb_run_result result;
    nb_pulse pulse = {.cancelled = true};
    nb_step step = step_of(batches, BATCH_COUNT);
    step.pulse = &pulse;
    ASSERT_OK(run_batches(node, &result, &step, batches, BATCH_COUNT, &err), err);
    ck_assert(result.cancelled);

    assert_same_sums(sum_on(node, &model, batches, BATCH_COUNT), &on_one_device);
    nb_node_free(node);
}
END_TEST

static void turn_to(nb_node *node, const tiny_model *to)
{
    nb_error err;
    bool lacks_room;
    ASSERT_OK(nb_node_bind(node, &to->workload, &lacks_room, &err), err);
    ASSERT_OK(nb_node_set_adapter(node, to->adapter->values, &err), err);
}

START_TEST(workloads_take_turns_on_one_placed_base)
{
    tiny_model other = tiny_model_new("{}");
    other.workload.lora.rank = 7;
    other.workload.lora.use_dora = true;
    other.workload.limits.token_count = 200;
    renew_adapter(&other);
    nb_micro_batch wide = BATCH(3, 100, 100);
    nb_backend one = cpu_backend(1), two = fake_gpu_backend(2);
    sums expected = sum_with(&one, &other, &wide, 1);

    two.placement = (nb_placement)_i;
    two.memory_limit_bytes = nb_gpu_reserve_bytes(2) + ((size_t)64 << 20);
    nb_node *node = open_node(&two, &model);
    int placed_count = gpus.placed_count;
    turn_to(node, &other);
    assert_same_sums(sum_on(node, &other, &wide, 1), &expected);

    nb_error err;
    bool lacks_room;
    other.workload.limits.token_count = NB_MAX_MICRO_BATCH_TOKENS;
    ASSERT_REFUSED(nb_node_bind(node, &other.workload, &lacks_room, &err), err, "would need");
    ck_assert(lacks_room);
    turn_to(node, &model);
    assert_same_sums(sum_on(node, &model, batches, BATCH_COUNT), &on_one_device);
    ck_assert_int_eq(gpus.placed_count, placed_count);

    nb_node_free(node);
    free(expected.gradient);
    nb_micro_batch_free(&wide);
    tiny_model_free(&other);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_loop_test(tests, any_number_of_devices_gives_the_same_bytes, 2, 5);
    tcase_add_test(tests, gpus_get_the_packed_base_from_one_upload);
    tcase_add_test(tests, idle_devices_add_nothing_of_an_earlier_run);
    tcase_add_test(tests, sum_may_be_read_again_and_in_parts);
    tcase_add_loop_test(tests, broken_nccl_gives_way_to_host_memory, 0, NB_COUNT(breakages));
    tcase_add_test(tests, collective_that_fails_mid_job_never_gives_a_sum);
    tcase_add_test(tests, failed_broadcast_fails_placing_the_base);
    tcase_add_test(tests, sum_through_host_memory_reports_an_overflow);
    tcase_add_loop_test(tests, workloads_take_turns_on_one_placed_base, NB_PLACEMENT_REPLICATED,
                        NB_PLACEMENT_OFFLOAD + 1);
    tcase_add_test(tests, cancelled_run_leaves_no_trace_in_the_next);
}
