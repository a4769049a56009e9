/* A run that takes its adapter and gives its sum while it computes. */
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/memory.h"
#include "fake_gpus.h"
#include "fixture.h"

enum { BATCH_COUNT = 4, LAYER_COUNT = 3 };

static tiny_model model;
static nb_micro_batch batches[BATCH_COUNT];
static nb_backend cpu;

static void set_up(void)
{
    model = tiny_model_new("{}");
    model.workload.lora.dropout = 0.1;
    for (int i = 0; i < BATCH_COUNT; i++)
        batches[i] = BATCH(2 * (int64_t)i, 50 - 9 * i, 2 + i);
    cpu = cpu_backend(1);
}

static void tear_down(void)
{
    free_batches(batches, BATCH_COUNT);
    tiny_model_free(&model);
}

static sums read_sums(nb_node *node, const nb_run_result *result)
{
    nb_error err;
    int64_t count = model.adapter->value_count;
    sums s = {result->loss_sum, nb_alloc((size_t)count, sizeof(int64_t)), count};
    ASSERT_OK(nb_node_read_sum(node, s.gradient, (nb_span){0, count}, &err), err);
    return s;
}

/* -- Counting the fake GPUs' work -- */

static _Atomic int attention_count, accumulate_count;
static sem_t *gate; /* if set, the second layer's gradient waits for it */

static void counted_attention(nb_stream *s, nb_tensor o, nb_tensor log_sums, nb_tensor q,
                              nb_tensor k, nb_tensor v, const nb_attention *attention)
{
    attention_count++;
    cpu.kernels->attention(s, o, log_sums, q, k, v, attention);
}

static void counted_accumulate(nb_stream *s, nb_tensor sum, nb_tensor fault, nb_tensor gradient,
                               float limit)
{
    if (++accumulate_count == 2 && gate)
        sem_wait(gate);
    cpu.kernels->accumulate(s, sum, fault, gradient, limit);
}

static nb_node *open_counting_node(int device_count)
{
    nb_backend backend = fake_gpu_backend(device_count);
    nb_node *node = open_node(&backend, &model);
    gpus.kernels.attention = counted_attention;
    gpus.kernels.accumulate = counted_accumulate;
    attention_count = accumulate_count = 0;
    gate = NULL;
    return node;
}

/* -- The feed -- */

/* Values are zero until they are awaited. */
typedef struct {
    pthread_mutex_t lock;
    float *values;
    int64_t arrived_count, breaks_after;
    int attention_counts[LAYER_COUNT], call_count;
} trickle;

static bool await_values(void *context, int64_t value_count)
{
    trickle *t = context;
    pthread_mutex_lock(&t->lock);
    if (t->call_count < LAYER_COUNT)
        t->attention_counts[t->call_count] = attention_count;
    t->call_count++;
    for (; t->arrived_count < value_count; t->arrived_count++)
        t->values[t->arrived_count] = model.adapter->values[t->arrived_count];
    pthread_mutex_unlock(&t->lock);
    return value_count <= t->breaks_after;
}

/* On a node whose devices hold an adapter of zeros. */
static nb_run_result run_fed(nb_node *node, trickle *t, size_t batch_count, int64_t breaks_after)
{
    nb_error err;
    *t = (trickle){PTHREAD_MUTEX_INITIALIZER,
                   nb_alloc((size_t)model.adapter->value_count, sizeof(float)),
                   .breaks_after = breaks_after};
    ASSERT_OK(nb_node_set_adapter(node, t->values, &err), err);
    nb_step step = step_of(batches, batch_count);
    step.feed = (nb_adapter_feed){t->values, await_values, t};
    nb_run_result result;
    ASSERT_OK(run_batches(node, &result, &step, batches, batch_count, &err), err);
    free(t->values);
    return result;
}

START_TEST(each_layer_of_a_feed_is_awaited_once_just_before_its_use)
{
    sums expected = sum_with(&cpu, &model, batches, BATCH_COUNT);
    nb_node *node = open_counting_node(1);
    trickle t;
    nb_run_result result = run_fed(node, &t, BATCH_COUNT, INT64_MAX);

    ck_assert_int_eq(t.call_count, LAYER_COUNT);
    for (int layer = 0; layer < LAYER_COUNT; layer++)
        ck_assert_int_eq(t.attention_counts[layer], layer);
    assert_same_sums(read_sums(node, &result), &expected);
    free(expected.gradient);
    nb_node_free(node);
}
END_TEST

START_TEST(idle_devices_take_the_feed_too)
{
    sums expected = sum_with(&cpu, &model, batches, BATCH_COUNT);
    nb_node *node = open_counting_node(3);
    trickle t;
    run_fed(node, &t, 1, INT64_MAX);

    ck_assert_int_eq(t.call_count, 3 * (intmax_t)LAYER_COUNT);
    assert_same_sums(sum_on(node, &model, batches, BATCH_COUNT), &expected);
    free(expected.gradient);
    nb_node_free(node);
}
END_TEST

START_TEST(feed_that_breaks_off_cancels_the_run)
{
    sums expected = sum_with(&cpu, &model, batches, BATCH_COUNT);
    nb_node *node = open_counting_node(_i);
    trickle t;
    nb_run_result result =
        run_fed(node, &t, BATCH_COUNT, nb_span_of(&model.workload, nb_layer_stage(1)).first);

    nb_error err;
    int64_t value;
    ck_assert(result.cancelled && !result.fault);
    ck_assert_int_le(attention_count, _i);
    ASSERT_REFUSED(nb_node_read_sum(node, &value, (nb_span){0, 1}, &err), err, "cancelled");
    result = run_fed(node, &t, BATCH_COUNT, INT64_MAX);
    assert_same_sums(read_sums(node, &result), &expected);
    free(expected.gradient);
    nb_node_free(node);
}
END_TEST

/* -- Reading during the run -- */

/* A source that starts a reader as it runs dry, as a worker does. */
typedef struct {
    nb_node *node;
    nb_step step;
    int32_t count, next;
    bool cancels;                          /* once the last layer has been read */
    int attention_count, accumulate_count; /* when it ran dry */

    bool has_reader;
    pthread_t reader;
    sums read;
    int read_layer_count;
    nb_error read_error;
} stream;

static void *read_layers(void *argument)
{
    stream *s = argument;
    for (int32_t layer = LAYER_COUNT - 1; layer >= 0; layer--, s->read_layer_count++) {
        nb_span span = nb_span_of(&model.workload, nb_layer_stage(layer));
        if (!nb_node_read_sum(s->node, s->read.gradient + span.first, span, &s->read_error))
            break;
        if (s->cancels)
            s->step.pulse->cancelled = true;
        if (gate)
            sem_post(gate);
    }
    return NULL;
}

static const nb_micro_batch *next_or_read(void *context, int32_t *index)
{
    stream *s = context;
    if (s->next < s->count)
        return &batches[*index = s->next++];
    s->attention_count = attention_count;
    s->accumulate_count = accumulate_count;
    s->has_reader = pthread_create(&s->reader, NULL, read_layers, s) == 0;
    return NULL;
}

static nb_run_result run_streamed(stream *s)
{
    nb_error err;
    nb_run_result result;
    nb_pulse pulse = {0};
    s->step = step_of(batches, (size_t)s->count);
    s->step.pulse = &pulse;
    s->read.gradient = nb_alloc((size_t)model.adapter->value_count, sizeof(int64_t));
    ASSERT_OK(nb_node_run(s->node, &result, &s->step, next_or_read, s, &err), err);
    ck_assert(s->has_reader);
    pthread_join(s->reader, NULL);
    s->step.pulse = NULL;
    s->read.loss = result.loss_sum;
    return result;
}

START_TEST(source_runs_dry_as_the_last_backward_pass_starts)
{
    stream s = {open_counting_node(1), .count = 2};
    run_streamed(&s);
    ck_assert_int_eq(s.attention_count, 2 * (intmax_t)LAYER_COUNT);
    ck_assert_int_eq(s.accumulate_count, LAYER_COUNT);
    free(s.read.gradient);
    nb_node_free(s.node);
}
END_TEST

/* The device does not go on until the last layer has been read, so a read that waited would hang.
 */
START_TEST(last_layer_is_read_while_the_others_are_computed)
{
    sums expected = sum_with(&cpu, &model, batches, 1);
    stream s = {open_counting_node(2), .count = 1, .cancels = _i};
    sem_t opened;
    sem_init(gate = &opened, 0, 0);
    nb_run_result result = run_streamed(&s);
    gate = NULL;

    ck_assert_int_eq(result.cancelled, s.cancels);
    ck_assert_int_eq(s.read_layer_count, s.cancels ? 1 : LAYER_COUNT);
    if (s.cancels)
        free(s.read.gradient);
    else
        assert_same_sums(s.read, &expected);
    free(expected.gradient);
    nb_node_free(s.node);
}
END_TEST

START_TEST(streamed_sum_is_the_whole_sum_on_any_number_of_devices)
{
    if (_i % 2) { /* the middle layer has no adapter */
        memset(model.workload.lora.targets.has[1], 0, sizeof(bool[NB_MODULE_COUNT]));
        renew_adapter(&model);
    }
    nb_node *node = open_counting_node(_i);
    for (int32_t count = BATCH_COUNT; count > 0; count--) {
        sums expected = sum_with(&cpu, &model, batches, (size_t)count);
        stream s = {node, .count = count};
        run_streamed(&s);
        assert_same_sums(s.read, &expected);
        free(expected.gradient);
    }
    nb_node_free(node);
}
END_TEST

START_TEST(faulty_run_cannot_be_read)
{
    model.adapter->values[0] = 1e38F;
    stream s = {open_counting_node(2), .count = 1};
    nb_run_result result = run_streamed(&s);

    nb_error err;
    ck_assert_ptr_nonnull(result.fault);
    ASSERT_REFUSED(nb_node_read_sum(s.node, s.read.gradient, (nb_span){0, 1}, &err), err,
                   result.fault);
    free(s.read.gradient);
    nb_node_free(s.node);
}
END_TEST

/* -- Evaluating between steps -- */

START_TEST(work_for_the_loss_has_the_loss_of_an_evaluation_and_no_gradient)
{
    nb_error err;
    nb_run_result in_training, evaluated;
    nb_step step = step_of(batches, BATCH_COUNT);
    nb_node *training = open_counting_node(2);
    model.workload.purpose = NB_EVALUATE;
    nb_node *evaluating = open_node(&cpu, &model);
    ASSERT_OK(run_batches(evaluating, &evaluated, &step, batches, BATCH_COUNT, &err), err);
    step.work = NB_WORK_LOSS;
    ASSERT_OK(run_batches(training, &in_training, &step, batches, BATCH_COUNT, &err), err);

    int64_t value;
    ck_assert_int_gt(evaluated.loss_sum, 0);
    ck_assert_int_eq(in_training.loss_sum, evaluated.loss_sum);
    ck_assert_int_eq(accumulate_count, 0);
    ASSERT_REFUSED(nb_node_read_sum(training, &value, (nb_span){0, 1}, &err), err, "no gradient");
    nb_node_free(training);
    nb_node_free(evaluating);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, each_layer_of_a_feed_is_awaited_once_just_before_its_use);
    tcase_add_test(tests, idle_devices_take_the_feed_too);
    tcase_add_loop_test(tests, feed_that_breaks_off_cancels_the_run, 1, 3);
    tcase_add_test(tests, source_runs_dry_as_the_last_backward_pass_starts);
    tcase_add_loop_test(tests, last_layer_is_read_while_the_others_are_computed, 0, 2);
    tcase_add_loop_test(tests, streamed_sum_is_the_whole_sum_on_any_number_of_devices, 1, 6);
    tcase_add_test(tests, faulty_run_cannot_be_read);
    tcase_add_test(tests, work_for_the_loss_has_the_loss_of_an_evaluation_and_no_gradient);
}
