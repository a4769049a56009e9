#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "cli/commands/commands.h"
#include "cli/local_model.h"
#include "engine/benchmark.h"

enum { DEFAULT_SECONDS = 10 };

/* The first micro-batch of a step whose examples all have the greatest length. */
static nb_benchmark_options plan_run(const nb_job_settings *job)
{
    int32_t fitting = NB_MAX(job->batches.micro_batch_tokens / job->max_length, 1);
    int32_t example_count = NB_MIN(fitting, job->batches.batch_size);
    return (nb_benchmark_options){
        .example_count = example_count,
        .example_length = job->max_length,
        .micro_batch_count =
            (int64_t)job->max_steps * NB_CEIL_DIV(job->batches.batch_size, example_count),
        .seconds = DEFAULT_SECONDS,
    };
}

static void print_result(const nb_benchmark_result *result, const nb_benchmark_options *run,
                         const nb_backend *backend, bool as_json)
{
    double flops = result->tokens_per_second * result->flops_per_token;
    size_t memory_bytes = nb_peak_resident_bytes();
    if (as_json) {
        nb_print_json(json_pack(
            "{sf sf sf sf sI ss}", "tokens_per_second", result->tokens_per_second, "flops", flops,
            "peak_flops", result->peak_flops, "share_of_peak", flops / result->peak_flops,
            "peak_memory_bytes", (json_int_t)memory_bytes, "device_kind", backend->device_kind));
        return;
    }
    char *devices = nb_backend_describe(backend);
    printf("devices      %s\n", devices);
    printf("micro-batch  %d x %d tokens\n", run->example_count, run->example_length);
    printf("speed        %.1f tokens/s\n", result->tokens_per_second);
    printf("arithmetic   %.1f GFLOP/s, %.0f%% of the measured peak of %.1f\n", flops / 1e9,
           100 * flops / result->peak_flops, result->peak_flops / 1e9);
    printf("peak memory  %s\n", nb_bytes_text((double)memory_bytes).text);
    free(devices);
}

static bool measure(nb_local_model *model, const nb_options *options, nb_error *err)
{
    model->adapter = nb_initial_adapter(&options->job, &model->config, err);
    if (!model->adapter)
        return false;
    /* Speed does not depend on the weights' values, so none are read or downloaded. */
    model->base =
        nb_packed_model_random(&model->config, options->job.quant, options->thread_count, err);
    if (!model->base)
        return false;
    nb_benchmark_options run = plan_run(&options->job);
    nb_benchmark_result result;
    if (!nb_benchmark(&result, &model->backend, &model->config, model->base->shards, model->adapter,
                      &run, err))
        return false;
    print_result(&result, &run, &model->backend, options->json);
    return true;
}

bool nb_run_bench(const nb_options *options, nb_error *err)
{
    /* The path of a config.json stands for its folder. */
    nb_options adjusted = *options;
    char *path = nb_strdup(options->job.model);
    const char *slash = strrchr(path, '/');
    if (strcmp(slash ? slash + 1 : path, "config.json") == 0)
        adjusted.job.model = dirname(path);

    nb_local_model model;
    bool ok = nb_local_model_open(&model, &adjusted, err) && measure(&model, &adjusted, err);
    nb_local_model_close(&model);
    free(path);
    return ok;
}
