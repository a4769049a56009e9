#include <stdlib.h>

#include "base/host_memory.h"
#include "base/memory.h"
#include "base/wording.h"
#include "cli/commands/commands.h"
#include "cli/commands/local_model.h"
#include "cli/forecast/config_folder.h"
#include "cli/view/json_output.h"
#include "engine/timing/benchmark.h"
#include "job/starting_point.h"
#include "model/adapter/from_base.h"

enum { DEFAULT_SECONDS = 10 };

/* The first micro-batch of a step whose examples all have the greatest length. */
static nb_benchmark_options plan_run(const nb_job_settings *job)
{
    int32_t fitting = NB_MAX(job->batches.micro_batch_tokens / job->rows.max_length, 1);
    int32_t example_count = NB_MIN(fitting, job->batches.batch_size);
    return (nb_benchmark_options){
        .example_count = example_count,
        .example_length = job->rows.max_length,
        .micro_batch_count =
            (int64_t)job->max_steps * NB_CEIL_DIV(job->batches.batch_size, example_count),
        .seconds = DEFAULT_SECONDS,
    };
}

static double flops_of(const nb_benchmark_result *result)
{
    return result->tokens_per_second * result->flops_per_token;
}

static void print_json(const nb_benchmark_result *result, const nb_backend *backend)
{
    json_t *kernels = json_array();
    for (int i = 0; i < result->times.count; i++) {
        const nb_kernel_time *time = &result->times.kernels[i];
        json_array_append_new(kernels,
                              json_pack("{ss sI sf}", "name", time->name, "calls",
                                        (json_int_t)time->call_count, "seconds", time->seconds));
    }
    double flops = flops_of(result);
    nb_print_json(json_pack("{sf sf sf sf sI ss sI ss ss si so}", "tokens_per_second",
                            result->tokens_per_second, "flops", flops, "peak_flops",
                            result->peak_flops, "share_of_peak", flops / result->peak_flops,
                            "peak_memory_bytes", (json_int_t)nb_peak_resident_bytes(),
                            "device_kind", backend->device_kind, "device_memory_bytes",
                            (json_int_t)result->memory.size_bytes, "placement",
                            nb_placement_name(result->memory.layout.placement), "activations",
                            nb_memory_level_text(result->memory.level), "decoded_layers",
                            result->memory.decoded_layer_count, "kernels", kernels));
}

static void print_kernel_times(const nb_kernel_times *times)
{
    double total_seconds = 0;
    for (int i = 0; i < times->count; i++)
        total_seconds += times->kernels[i].seconds;
    printf("\n%-24s %6s %10s %6s\n", "one micro-batch", "calls", "ms", "share");
    for (int i = 0; i < times->count; i++) {
        const nb_kernel_time *time = &times->kernels[i];
        printf("%-24s %6lld %10.2f %5.1f%%\n", time->name, (long long)time->call_count,
               1000 * time->seconds, 100 * time->seconds / total_seconds);
    }
}

static void print_text(const nb_benchmark_result *result, const nb_benchmark_options *run,
                       const nb_backend *backend)
{
    double flops = flops_of(result);
    char *devices = nb_backend_describe(backend);
    printf("devices      %s\n", devices);
    printf("micro-batch  %d x %d tokens\n", run->example_count, run->example_length);
    printf("speed        %.1f tokens/s\n", result->tokens_per_second);
    printf("arithmetic   %.1f GFLOP/s, %.0f%% of the measured peak of %.1f\n", flops / 1e9,
           100 * flops / result->peak_flops, result->peak_flops / 1e9);
    printf("peak memory  %s on the host\n", nb_bytes_text((double)nb_peak_resident_bytes()).text);
    printf("per device   %s, %s, %s, %d layers kept decoded\n",
           nb_bytes_text((double)result->memory.size_bytes).text,
           nb_placement_name(result->memory.layout.placement),
           nb_memory_level_text(result->memory.level), result->memory.decoded_layer_count);
    print_kernel_times(&result->times);
    free(devices);
}

static bool measure(nb_local_model *model, const nb_options *options, nb_error *err)
{
    model->adapter = nb_initial_adapter(&model->settings, model->source, &model->config, err);
    if (!model->adapter)
        return false;
    /* Speed does not depend on the weights' values, so none are read or downloaded. */
    model->base =
        nb_packed_model_random(&model->config, options->job.quant, options->thread_count, err);
    if (!model->base ||
        !nb_adapter_start_from_base(model->adapter, &model->config, model->base->shards, INT32_MAX,
                                    options->thread_count, err))
        return false;
    nb_benchmark_options run = plan_run(&options->job);
    nb_benchmark_result result;
    if (!nb_benchmark(&result, &model->backend, &model->config, model->base->shards, model->adapter,
                      &run, err))
        return false;
    if (options->json)
        print_json(&result, &model->backend);
    else
        print_text(&result, &run, &model->backend);
    return true;
}

bool nb_run_bench(const nb_options *options, nb_error *err)
{
    nb_options adjusted = *options;
    char *path = nb_config_folder(options->job.model);
    adjusted.job.model = path;

    nb_local_model model;
    bool ok = nb_local_model_open(&model, &adjusted, err) && measure(&model, &adjusted, err);
    nb_local_model_close(&model);
    free(path);
    return ok;
}
