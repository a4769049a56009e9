/* The planner's figures, against what the emulated devices say that they have given out; and the
 * order of a node's streams. */
#include <math.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/memory.h"
#include "emulated.h"
#include "engine/node/node.h"
#include "engine/node/replica.h"
#include "kernels/cuda_footprint.h"
#include "kernels/host/host.h"
#include "kernels/plain/plain.h"
#include "model/config_reader.h"
#include "model/shards/packed_model.h"

START_TEST(footprint_is_the_modules)
{
    if (_i)
        multiply_in_fp8();
    const nb_kernels *module = emulated_kernels();
    const nb_kernels *footprint = nb_cuda_footprint(_i ? NB_PRECISION_FP8 : NB_PRECISION_AUTO);
    const nb_linear_sizes sizes = {4096, 6144, 16, 3};
    ck_assert_uint_eq(footprint->preparation->decoded_bytes(sizes),
                      module->preparation->decoded_bytes(sizes));
    ck_assert_int_eq(footprint->activation_dtype, module->activation_dtype);
    ck_assert_int_eq(footprint->loss_chunk_rows, module->loss_chunk_rows);
    ck_assert_int_eq(footprint->spare_cols, module->spare_cols);
    ck_assert_int_eq(footprint->delta_state_period, module->delta_state_period);
    ck_assert_int_eq(footprint->skew_bytes, module->skew_bytes);
}
END_TEST

/* -- Helpers -- */

enum {
    ODD_RANK = 3,     /* so that layers end off any alignment */
    LARGE_RANK = 512, /* more than a stream's pinned buffers hold */
};

/* Its table of parameters lasts until the next call. */
static nb_workload workload_of(const char *sizes, int32_t rank, int32_t token_count)
{
    nb_error err;
    nb_workload w = {.purpose = NB_TRAIN,
                     .lora = {.rank = rank, .alpha = rank},
                     .limits = {token_count, token_count}};
    char *json = nb_format("{\"model_type\": \"llama\", %s}", sizes);
    ASSERT_OK(nb_model_config_parse(&w.config, json, strlen(json), "config", &err), err);
    ASSERT_OK(nb_lora_set_targets(&w.lora, &w.config, NB_LIST("all-linear"), &err), err);
    static nb_parameters parameters;
    nb_parameters_free(&parameters);
    w.parameters = parameters = nb_parameters_new(&w.lora, &w.config);
    for (int32_t i = 0; i < nb_shard_count(&w.config); i++)
        w.base_bytes.of_shard[i] = nb_expected_shard_bytes(&w.config, NB_QUANT_NF4, i);
    free(json);
    return w;
}

static size_t free_bytes_of(int index)
{
    nb_error err;
    size_t size_bytes = 0;
    const nb_cuda_module *module = emulated_module();
    nb_device *device = module->kernels->device_open(index, 1, &err);
    ASSERT_OK(device && module->free_bytes(device, &size_bytes, &err), err);
    module->kernels->device_close(device);
    return size_bytes;
}

/* As `nibble plan` does it, without the module. */
static nb_memory_use planned(const nb_workload *w, nb_placement placement, int device_count)
{
    nb_machine machine = {nb_cuda_footprint(NB_PRECISION_AUTO),
                          .device_count = device_count,
                          .is_gpu = true,
                          .free_bytes = free_bytes_of(0),
                          .reserve_bytes = nb_gpu_reserve_bytes(device_count),
                          .host_free_bytes = SIZE_MAX};
    nb_memory_use use;
    ck_assert(nb_plan_placement(&use, &machine, w, placement));
    nb_plan_spare_memory(&use, &machine, w);
    return use;
}

static nb_backend sharded_backend(const nb_kernels *kernels, int device_count)
{
    return (nb_backend){.kernels = kernels,
                        .cuda = emulated_module(),
                        .device_count = device_count,
                        .thread_count = device_count,
                        .placement = NB_PLACEMENT_SHARDED,
                        .nccl_timeout_ms = 60000};
}

static void assert_within_a_thousandth(size_t measured_bytes, size_t planned_bytes)
{
    ck_assert_double_eq_tol((double)measured_bytes / (double)planned_bytes, 1, 1e-3);
}

/* -- A whole node, of a narrow and deep model -- */

START_TEST(four_devices_each_hold_a_quarter_of_the_base_and_two_layers)
{
    nb_error err;
    nb_workload w = workload_of("\"vocab_size\": 200, \"hidden_size\": 64, \"intermediate_size\": "
                                "192, \"num_hidden_layers\": 80, \"num_attention_heads\": 1",
                                16, 32);
    nb_packed_model *base = nb_packed_model_random(&w.config, NB_QUANT_NF4, 1, &err);
    ASSERT_OK(base, err);
    nb_backend backend = sharded_backend(emulated_module()->kernels, 4);
    nb_memory_use use = planned(&w, NB_PLACEMENT_SHARDED, 4);
    size_t capacity_bytes = free_bytes_of(0);

    nb_node *node = nb_node_open(&backend, &w, &err);
    ASSERT_OK(node, err);
    size_t before_base_bytes = free_bytes_of(0);
    ASSERT_OK(nb_node_place_base(node, base->shards, &err), err);

    size_t expected_bytes = base->size_bytes / 4 + 2 * base->shards[1].size_bytes;
    for (int i = 0; i < 4; i++) {
        size_t held_bytes = before_base_bytes - free_bytes_of(i);
        ck_assert_double_eq_tol((double)held_bytes / (double)expected_bytes, 1, 0.05);
    }
    assert_within_a_thousandth(capacity_bytes - free_bytes_of(0), use.size_bytes);
    nb_node_free(node);
    for (int i = 0; i < 4; i++)
        ck_assert_uint_eq(free_bytes_of(i), capacity_bytes);
    nb_packed_model_free(base);
}
END_TEST

/* -- Reading beside the arithmetic --
 *
 * The emulator runs nothing until it is waited for, and stops at any access that no event orders.
 */

typedef struct {
    nb_workload workload;
    nb_node *node;
    nb_micro_batch batch;
    bool is_given;
    pthread_t reader;
    int64_t *sum;
} streamed_run;

static sem_t layer_read;
static int accumulate_count;

/* Lets the reader have each layer before the device's own thread has waited for its work. */
static void held_accumulate(nb_stream *s, nb_tensor sum, nb_tensor fault, nb_tensor gradient,
                            float limit)
{
    if (accumulate_count++ > 0)
        sem_wait(&layer_read);
    emulated_module()->kernels->accumulate(s, sum, fault, gradient, limit);
}

static void *read_layers(void *argument)
{
    streamed_run *r = argument;
    for (int32_t layer = r->workload.config.layer_count - 1; layer >= 0; layer--) {
        nb_error err;
        nb_span span = nb_span_of(&r->workload, nb_layer_stage(layer));
        ASSERT_OK(nb_node_read_sum(r->node, r->sum + span.first, span, &err), err);
        sem_post(&layer_read);
    }
    return NULL;
}

static const nb_micro_batch *give_once(void *context, int32_t *index)
{
    streamed_run *r = context;
    *index = 0;
    if (r->is_given && r->sum)
        ck_assert_int_eq(pthread_create(&r->reader, NULL, read_layers, r), 0);
    r->is_given = !r->is_given;
    return r->is_given ? &r->batch : NULL;
}

START_TEST(sum_read_during_the_backward_pass_is_the_sum_read_after_it)
{
    nb_error err;
    streamed_run r = {
        workload_of("\"vocab_size\": 40, \"hidden_size\": 64, \"intermediate_size\": 72, "
                    "\"num_hidden_layers\": 4, \"num_attention_heads\": 1",
                    ODD_RANK, 8),
        .batch = nb_micro_batch_new(8, 1)};
    nb_workload *w = &r.workload;
    r.batch.example_lengths[0] = 8;
    for (int32_t i = 1; i < 8; i++)
        r.batch.tokens[i] = r.batch.is_target[i] = (uint8_t)i;
    nb_packed_model *base = nb_packed_model_random(&w->config, NB_QUANT_NF4, 1, &err);
    nb_adapter *adapter = nb_adapter_new(&w->lora, &w->config, 0, &err);
    nb_kernels kernels = *emulated_module()->kernels;
    nb_backend backend = sharded_backend(&kernels, 2);
    ASSERT_OK(r.node = nb_node_open(&backend, w, &err), err);
    ASSERT_OK(nb_node_place_base(r.node, base->shards, &err) &&
                  nb_node_set_adapter(r.node, adapter->values, &err),
              err);
    const nb_step step = {.number = 1, .target_count = 7, .micro_batch_count = 1};
    nb_span all = {0, adapter->value_count};
    int64_t *after = nb_alloc((size_t)all.count, sizeof *after);
    nb_run_result result;
    ASSERT_OK(nb_node_run(r.node, &result, &step, give_once, &r, &err) &&
                  nb_node_read_sum(r.node, after, all, &err),
              err);

    r.sum = nb_alloc((size_t)all.count, sizeof *after);
    sem_init(&layer_read, 0, 0);
    kernels.accumulate = held_accumulate;
    ASSERT_OK(nb_node_run(r.node, &result, &step, give_once, &r, &err), err);
    pthread_join(r.reader, NULL);

    ck_assert_int_ne(after[all.count - 1], 0);
    ck_assert(memcmp(r.sum, after, (size_t)all.count * sizeof *after) == 0);
    nb_node_free(r.node);
    nb_packed_model_free(base);
    nb_adapter_free(adapter);
    nb_micro_batch_free(&r.batch);
    free(r.sum);
    free(after);
}
END_TEST

/* -- Weights for each target in, losses out -- */

/* The caller frees the gradient. */
static int64_t *gradient_on(const nb_backend *backend, streamed_run *r)
{
    nb_error err;
    nb_workload *w = &r->workload;
    nb_packed_model *base = nb_packed_model_random(&w->config, NB_QUANT_NF4, 1, &err);
    nb_adapter *adapter = nb_adapter_new(&w->lora, &w->config, 0, &err);
    nb_node *node = nb_node_open(backend, w, &err);
    const nb_step step = {
        .number = 1, .target_count = nb_count_targets(&r->batch), .micro_batch_count = 1};
    int64_t *gradient = nb_alloc((size_t)adapter->value_count, sizeof *gradient);
    nb_run_result result;
    ASSERT_OK(node && nb_node_place_base(node, base->shards, &err) &&
                  nb_node_set_adapter(node, adapter->values, &err) &&
                  nb_node_run(node, &result, &step, give_once, r, &err) &&
                  nb_node_read_sum(node, gradient, (nb_span){0, adapter->value_count}, &err),
              err);
    nb_node_free(node);
    nb_adapter_free(adapter);
    nb_packed_model_free(base);
    return gradient;
}

/* The CPU's are held to finite differences by the engine's own tests. */
START_TEST(weighted_gradient_and_each_targets_loss_are_those_of_the_cpu)
{
    enum { TOKENS = 12, FIRST_TARGET = 3, TARGETS = TOKENS - FIRST_TARGET };
    streamed_run r = {
        workload_of("\"vocab_size\": 40, \"hidden_size\": 64, \"intermediate_size\": 72, "
                    "\"num_hidden_layers\": 1, \"num_attention_heads\": 1",
                    ODD_RANK, TOKENS),
        .batch = nb_micro_batch_new(TOKENS, 1)};
    r.batch.example_lengths[0] = TOKENS;
    r.batch.weights = nb_alloc(TARGETS, sizeof(float));
    r.batch.losses = nb_alloc(TARGETS, sizeof(float));
    for (int32_t i = 0; i < TOKENS; i++) {
        r.batch.tokens[i] = 3 * i;
        r.batch.is_target[i] = i >= FIRST_TARGET;
    }
    for (int32_t i = 0; i < TARGETS; i++)
        r.batch.weights[i] = 0.5F * (float)(i % 7 - 2);
    nb_backend cpu = {nb_plain_kernels(), .device_count = 1, .thread_count = 1};
    int64_t *expected = gradient_on(&cpu, &r);
    float expected_losses[TARGETS];
    memcpy(expected_losses, r.batch.losses, sizeof expected_losses);
    memset(r.batch.losses, 0, sizeof expected_losses);

    nb_kernels kernels = *emulated_module()->kernels;
    kernels.loss_chunk_rows = 4;
    nb_backend emulated = sharded_backend(&kernels, 1);
    int64_t *actual = gradient_on(&emulated, &r);

    for (int i = 0; i < TARGETS; i++)
        ck_assert_float_eq_tol(r.batch.losses[i], expected_losses[i], 0.01F);
    double error = 0, size = 0;
    for (int64_t i = 0; i < r.workload.parameters.value_count; i++) {
        error = hypot(error, (double)(actual[i] - expected[i]));
        size = hypot(size, (double)expected[i]);
    }
    ck_assert_double_lt(error, 0.02 * size);
    free(actual);
    free(expected);
    nb_micro_batch_free(&r.batch);
}
END_TEST

/* -- The host running ahead --
 *
 * Here the device has done nothing unless the host has waited for it. */

static nb_pulse pulse;
static int64_t beats_at_last_upload;

static bool note_beats(void *context, int64_t value_count)
{
    (void)context, (void)value_count;
    beats_at_last_upload = pulse.beat_count;
    return true;
}

START_TEST(uploads_wait_for_no_kernel_and_progress_counts_none_before_it_has_run)
{
    nb_error err;
    streamed_run r = {
        workload_of("\"vocab_size\": 40, \"hidden_size\": 64, \"intermediate_size\": 256, "
                    "\"num_hidden_layers\": 7, \"num_attention_heads\": 1",
                    LARGE_RANK, 2),
        .batch = nb_micro_batch_new(2, 1)};
    nb_workload *w = &r.workload;
    r.batch.example_lengths[0] = 2;
    r.batch.is_target[1] = 1;
    nb_packed_model *base = nb_packed_model_random(&w->config, NB_QUANT_NF4, 1, &err);
    nb_adapter *adapter = nb_adapter_new(&w->lora, &w->config, 0, &err);
    nb_backend backend = sharded_backend(emulated_module()->kernels, 1);
    ASSERT_OK(r.node = nb_node_open(&backend, w, &err), err);
    ASSERT_OK(nb_node_place_base(r.node, base->shards, &err), err);
    const nb_step step = {.number = 1,
                          .target_count = 1,
                          .micro_batch_count = 1,
                          .work = NB_WORK_LOSS,
                          .pulse = &pulse,
                          .feed = {adapter->values, note_beats}};
    beats_at_last_upload = -1;
    nb_run_result result;
    ASSERT_OK(nb_node_run(r.node, &result, &step, give_once, &r, &err), err);

    ck_assert_int_eq(beats_at_last_upload, 0);
    ck_assert_int_eq(pulse.beat_count, 7 + 1);
    nb_node_free(r.node);
    nb_packed_model_free(base);
    nb_adapter_free(adapter);
    nb_micro_batch_free(&r.batch);
}
END_TEST

/* -- One device of a node, at real sizes --
 *
 * A dry run allocates but moves nothing large, so the node's checks of itself cannot pass, and the
 * test makes the node's calls without them. */

#define LLAMA_3 "\"vocab_size\": 128256, \"num_key_value_heads\": 8, "
#define LLAMA_8B                                                                               \
    LLAMA_3 "\"hidden_size\": 4096, \"intermediate_size\": 14336, \"num_hidden_layers\": 32, " \
            "\"num_attention_heads\": 32"
#define LLAMA_70B                                                                              \
    LLAMA_3 "\"hidden_size\": 8192, \"intermediate_size\": 28672, \"num_hidden_layers\": 80, " \
            "\"num_attention_heads\": 64"

static const struct {
    const char *shape, *memory_mib;
    int device_count;
    nb_placement placement;
} real_nodes[] = {
    {LLAMA_8B, "7168", 1, NB_PLACEMENT_REPLICATED},
    {LLAMA_8B, "24576", 1, NB_PLACEMENT_REPLICATED},
    {LLAMA_70B, "24576", 1, NB_PLACEMENT_OFFLOAD},
    {LLAMA_70B, "24576", 4, NB_PLACEMENT_SHARDED},
};

/* Only its first page is ever written. */
static nb_shard shard_of_zeros(const nb_workload *w, int32_t index)
{
    size_t size_bytes = w->base_bytes.of_shard[index];
    nb_shard_header *header = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    ck_assert(header != MAP_FAILED);
    nb_slot slots[NB_MAX_SHARD_WEIGHTS];
    int count = nb_shard_slots(slots, &w->config, index);
    *header = (nb_shard_header){NB_SHARD_MAGIC, NB_SHARD_VERSION, (uint16_t)index, (uint16_t)count};
    nb_weight_record *records = (nb_weight_record *)(header + 1);
    for (int i = 0; i < count; i++)
        records[i] = nb_expected_record(&slots[i], &w->config, NB_QUANT_NF4);
    return (nb_shard){.data = (const uint8_t *)header, .size_bytes = size_bytes};
}

START_TEST(planner_gives_what_the_device_allocates_at_real_sizes)
{
    emulate("DRY_RUN", "checks");
    emulate("MEMORY_MIB", real_nodes[_i].memory_mib);
    nb_error err;
    int device_count = real_nodes[_i].device_count;
    nb_workload w = workload_of(real_nodes[_i].shape, 16, 2048);
    nb_memory_use use = planned(&w, NB_PLACEMENT_AUTO, device_count);
    ck_assert_int_eq(use.layout.placement, real_nodes[_i].placement);
    nb_kernels kernels = *emulated_module()->kernels;
    kernels.pin = nb_host_place;
    kernels.unpin = nb_host_unplace;
    nb_device *devices[4] = {0};
    for (int i = 0; i < device_count; i++)
        devices[i] = kernels.device_open(i, 1, &err);
    size_t capacity_bytes = free_bytes_of(0);

    nb_replica *replica = nb_replica_open(&kernels, devices[0], &w, &use, &err);
    ASSERT_OK(replica, err);
    nb_shard shards[NB_MAX_STAGES];
    bool is_replicated = use.layout.placement == NB_PLACEMENT_REPLICATED;
    for (int32_t i = 0; i < nb_shard_count(&w.config); i++) {
        shards[i] = shard_of_zeros(&w, i);
        if (i == 0 && use.layout.embeds_on_host)
            ASSERT_OK(nb_device_base_embed_on_host(nb_replica_base(replica), &shards[0], &err),
                      err);
        else if (is_replicated || i == 0 || i > w.config.layer_count)
            ASSERT_OK(kernels.place(devices[0], shards[i].data, shards[i].size_bytes, &err), err);
    }
    nb_layer_store *store = NULL;
    if (!is_replicated) {
        store = nb_layer_store_open(&kernels, use.layout.placement, devices, device_count,
                                    &shards[1], w.config.layer_count, &err);
        ASSERT_OK(store && nb_device_base_stream_layers(nb_replica_base(replica), store, &shards[1],
                                                        &err),
                  err);
    }

    assert_within_a_thousandth(capacity_bytes - free_bytes_of(0), use.size_bytes);
    nb_replica_free(replica);
    nb_layer_store_free(store);
    for (int i = 0; i < device_count; i++)
        kernels.device_close(devices[i]);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, footprint_is_the_modules, 0, 2);
    tcase_add_test(tests, four_devices_each_hold_a_quarter_of_the_base_and_two_layers);
    tcase_add_test(tests, sum_read_during_the_backward_pass_is_the_sum_read_after_it);
    tcase_add_test(tests, weighted_gradient_and_each_targets_loss_are_those_of_the_cpu);
    tcase_add_test(tests, uploads_wait_for_no_kernel_and_progress_counts_none_before_it_has_run);
    tcase_add_loop_test(tests, planner_gives_what_the_device_allocates_at_real_sizes, 0,
                        NB_COUNT(real_nodes));
}
