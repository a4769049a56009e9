#include "engine/timing/benchmark.h"

#include <math.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"
#include "engine/model/layer.h"
#include "engine/node/node.h"

/* Hands out one micro-batch again and again, until either limit is reached. */
typedef struct {
    const nb_micro_batch *batch;
    int64_t count_limit;
    double seconds_limit;
    int64_t count;
    double start_seconds;
} repetition;

static repetition repeated(const nb_micro_batch *batch, int64_t count)
{
    return (repetition){.batch = batch, .count_limit = count, .seconds_limit = INFINITY};
}

static const nb_micro_batch *repeat(void *context, int32_t *index)
{
    repetition *r = context;
    double elapsed = nb_now_seconds() - r->start_seconds;
    double done = fmax((double)r->count / (double)r->count_limit, elapsed / r->seconds_limit);
    nb_progress("measuring", done, "%lld micro-batches", (long long)r->count);
    if (done >= 1)
        return NULL;
    *index = 0;
    r->count++;
    return r->batch;
}

static bool run(nb_node *node, repetition *r, nb_error *err)
{
    /* The step claims to be huge, which scales the gradients down, so that no number of
     * repetitions overflows the sums. */
    nb_step step = {.number = 1, .target_count = INT32_MAX, .micro_batch_count = 1 << 20};
    nb_run_result result;
    r->start_seconds = nb_now_seconds();
    return nb_node_run(node, &result, &step, repeat, r, err) &&
           (!result.fault || nb_fail(err, "on random weights, %s", result.fault));
}

static nb_micro_batch made_up_batch(const nb_benchmark_options *options, int32_t vocab_size)
{
    int32_t length = options->example_length;
    nb_micro_batch batch =
        nb_micro_batch_new(options->example_count * length, options->example_count);
    nb_random random = nb_random_start(0, NB_RANDOM_SYNTHETIC, 0);
    for (int32_t i = 0; i < batch.token_count; i++) {
        batch.tokens[i] = (int32_t)nb_random_below(&random, (uint64_t)vocab_size);
        batch.is_target[i] = i % length != 0;
    }
    for (int32_t i = 0; i < batch.example_count; i++) {
        batch.example_lengths[i] = length;
        batch.example_ids[i] = i;
    }
    return batch;
}

/* The head is frozen, and takes part in two products. An adapter's value takes part in three. */
double nb_flops_per_token(const nb_model_config *config, int64_t adapter_values, double length)
{
    double head_values = (double)config->vocab_size * config->hidden_size;
    double flops = 2 * (2 * head_values + 3 * (double)adapter_values);
    for (int32_t layer = 0; layer < config->layer_count; layer++)
        flops += nb_layer_flops_per_token(config, layer, length);
    return flops;
}

static bool measure_peak(double *flops, const nb_backend *backend, nb_error *err)
{
    *flops = 0;
    for (int i = 0; i < backend->device_count; i++) {
        nb_device *device = nb_backend_open(backend, i, err);
        if (!device)
            return false;
        *flops += backend->kernels->measure_peak_flops(device);
        backend->kernels->device_close(device);
    }
    return true;
}

static bool measure_speed(double *tokens_per_second, nb_node *node, const nb_micro_batch *batch,
                          const nb_benchmark_options *options, nb_error *err)
{
    repetition timed = {
        .batch = batch, .count_limit = INT64_MAX, .seconds_limit = options->seconds};
    if (options->micro_batch_count > 0)
        timed = repeated(batch, options->micro_batch_count);
    bool ok = run(node, &timed, err);
    *tokens_per_second =
        (double)timed.count * batch->token_count / (nb_now_seconds() - timed.start_seconds);
    return ok;
}

/* `table` is the one that the node computes with. */
static bool time_kernels(nb_kernel_times *times, nb_node *node, nb_kernels *table,
                         const nb_micro_batch *batch, nb_error *err)
{
    repetition once = repeated(batch, 1);
    nb_kernel_timer_start(table);
    bool ok = run(node, &once, err);
    *times = nb_kernel_timer_stop(table);
    return ok;
}

bool nb_benchmark(nb_benchmark_result *result, const nb_backend *backend,
                  const nb_model_config *config, const nb_shard *shards, const nb_adapter *adapter,
                  const nb_benchmark_options *options, nb_error *err)
{
    nb_micro_batch batch = made_up_batch(options, config->vocab_size);
    nb_workload workload = {
        .purpose = NB_TRAIN,
        .config = *config,
        .lora = adapter->lora,
        .parameters = adapter->parameters,
        .limits = {.token_count = batch.token_count, .example_length = options->example_length},
        .base_bytes = nb_base_bytes(config, shards),
        .base_is_loaded = true,
    };
    nb_kernels table = *backend->kernels;
    nb_backend with_own_table = *backend;
    with_own_table.kernels = &table;
    repetition warm_up = repeated(&batch, backend->device_count);

    nb_node *node = nb_node_open(&with_own_table, &workload, err);
    bool ok = node && nb_node_place_base(node, shards, err) &&
              nb_node_set_adapter(node, adapter->values, err) && run(node, &warm_up, err) &&
              measure_speed(&result->tokens_per_second, node, &batch, options, err) &&
              time_kernels(&result->times, node, &table, &batch, err);
    if (ok)
        result->memory = nb_node_memory_use(node);
    result->flops_per_token = nb_flops_per_token(
        config, nb_active_value_count(&adapter->parameters, config), options->example_length);
    nb_node_free(node);
    nb_micro_batch_free(&batch);
    return ok && measure_peak(&result->peak_flops, backend, err);
}
