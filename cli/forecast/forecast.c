#include "cli/forecast/forecast.h"

#include <stdlib.h>

#include "cli/forecast/config_folder.h"
#include "engine/memory/layer_window.h"
#include "job/new_tokens.h"
#include "job/starting_point.h"
#include "kernels/cuda_footprint.h"
#include "rpc/messages/gradient_codec.h"

/* -- The job -- */

/* As if every example had the greatest length. */
static void assume_batches(nb_forecast *f, const nb_job_settings *job)
{
    f->group_size = job->rows.objective == NB_OBJECTIVE_DPO ? 2 : 1;
    int32_t length = NB_MIN(job->rows.max_length, NB_MAX_MICRO_BATCH_TOKENS / f->group_size);
    int32_t group_tokens = f->group_size * length;
    int32_t token_count = NB_MAX(job->batches.micro_batch_tokens, group_tokens);
    int64_t step_tokens = (int64_t)job->batches.batch_size * group_tokens;
    f->micro_batch_count = NB_CEIL_DIV(job->batches.batch_size, token_count / group_tokens);
    f->step_example_count = f->group_size * job->batches.batch_size;
    f->mean_example_tokens = length;
    int32_t row_count = (int32_t)NB_MIN(token_count, step_tokens);
    f->workload.limits =
        (nb_micro_batch_limits){row_count, length, nb_most_forks(row_count, f->step_example_count)};
}

static bool read_batches(nb_forecast *f, nb_model_source *source, const nb_job_settings *job,
                         int thread_count, nb_error *err)
{
    nb_dataset *dataset =
        nb_load_examples(source, &f->workload.config, job->data, &job->rows, thread_count, err);
    if (!dataset)
        return false;
    nb_batcher_options packing = job->batches;
    packing.shuffle = true;
    nb_batcher *batcher = nb_batcher_new(
        dataset, &packing, nb_sharing_of(&f->workload.config, f->workload.lora.dropout));
    nb_batch first = nb_batcher_step(batcher, 1);
    f->workload.limits = nb_batcher_limits(batcher);
    f->micro_batch_count = first.micro_batch_count;
    nb_dataset_counts counts = nb_dataset_count(dataset);
    f->group_size = nb_dataset_group_size(dataset);
    f->step_example_count =
        (int32_t)NB_MIN((int64_t)f->group_size * packing.batch_size, counts.example_count);
    f->mean_example_tokens = (double)counts.token_count / (double)counts.example_count;
    f->saved_share = nb_batcher_saved_share(batcher);
    f->better_micro_batch_tokens = nb_batcher_better_tokens(batcher);
    nb_batch_free(&first);
    nb_batcher_free(batcher);
    nb_dataset_free(dataset);
    return true;
}

static bool read_job(nb_forecast *f, nb_model_source *source, const nb_options *options,
                     nb_error *err)
{
    nb_job_settings settings = options->job;
    const nb_job_settings *job = &settings;
    nb_workload *w = &f->workload;
    w->purpose = NB_TRAIN;
    json_t *added = nb_model_source_config(source, &w->config, NULL, err)
                        ? nb_add_tokens(&settings, source, err)
                        : NULL;
    bool ok = added && nb_lora_of_settings(&w->lora, job, source, &w->config, err);
    json_decref(added);
    if (!ok)
        return false;
    w->parameters = nb_parameters_new(&w->lora, &w->config);
    for (int32_t i = 0; i < nb_shard_count(&w->config); i++)
        w->base_bytes.of_shard[i] = nb_expected_shard_bytes(&w->config, job->quant, i);
    assume_batches(f, job);
    return job->data.count == 0 || read_batches(f, source, job, options->thread_count, err);
}

/* -- One placement -- */

static int32_t longest_context(const nb_forecast *f, nb_placement placement)
{
    nb_workload w = f->workload;
    int32_t fitting = 0,
            too_long =
                NB_MIN(w.config.max_positions, NB_MAX_MICRO_BATCH_TOKENS / f->group_size) + 1;
    while (too_long - fitting > 1) {
        int32_t length = fitting + (too_long - fitting) / 2;
        int32_t rows = f->group_size * length;
        w.limits =
            (nb_micro_batch_limits){rows, length, nb_most_forks(rows, f->step_example_count)};
        nb_memory_use use;
        if (nb_plan_placement(&use, &f->machine, &w, placement))
            fitting = length;
        else
            too_long = length;
    }
    return fitting;
}

/* Offers the planner a byte less than its last choice took, until it has no choice left. */
static size_t least_free_bytes(const nb_forecast *f, nb_placement placement)
{
    nb_machine m = f->machine;
    nb_memory_use use;
    m.free_bytes = SIZE_MAX - 1;
    while (nb_plan_placement(&use, &m, &f->workload, placement))
        m.free_bytes = nb_needed_bytes(&m, &f->workload, &use) - 1;
    return m.free_bytes + 1;
}

/* Each layer comes twice, but for the two at either end, which are still there as a pass turns. */
static size_t fetched_bytes(const nb_forecast *f, nb_placement placement)
{
    const nb_workload *w = &f->workload;
    int32_t layer_count = w->config.layer_count;
    size_t size_bytes = 0;
    for (int32_t layer = 0; placement != NB_PLACEMENT_REPLICATED && layer < layer_count; layer++) {
        size_t layer_bytes = w->base_bytes.of_shard[nb_layer_stage(layer)];
        if (placement == NB_PLACEMENT_SHARDED)
            layer_bytes -= nb_share_of(layer_bytes, 0, f->machine.device_count).size_bytes;
        size_bytes += layer >= NB_WINDOW_LAYERS ? layer_bytes : 0;
        size_bytes += layer < layer_count - NB_WINDOW_LAYERS ? layer_bytes : 0;
    }
    return size_bytes;
}

static nb_placement_forecast forecast_placement(const nb_forecast *f, nb_placement placement)
{
    nb_placement_forecast p = {.fetched_bytes = fetched_bytes(f, placement),
                               .least_free_bytes = least_free_bytes(f, placement),
                               .longest_context = longest_context(f, placement)};
    bool has_room = nb_plan_placement(&p.use, &f->machine, &f->workload, placement);
    p.fits = p.least_free_bytes - f->machine.reserve_bytes <= f->machine.free_bytes;
    p.is_tight = p.fits && !has_room;
    nb_memory_use with_spare = p.use;
    if (has_room)
        nb_plan_spare_memory(&with_spare, &f->machine, &f->workload);
    p.decoded_layer_count = with_spare.decoded_layer_count;
    p.decoded_bytes = with_spare.size_bytes - p.use.size_bytes;
    p.host_bytes = nb_base_bytes_on_host(&f->workload, p.use.layout) +
                   (size_t)f->adapter_value_count * sizeof(float);
    return p;
}

/* What a worker would choose, so never one that is tight. */
static nb_placement recommend(const nb_forecast *f)
{
    nb_memory_use use;
    return nb_plan_placement(&use, &f->machine, &f->workload, NB_PLACEMENT_AUTO)
               ? use.layout.placement
               : NB_PLACEMENT_AUTO;
}

/* -- The whole -- */

static void work_out(nb_forecast *f, const nb_options *options)
{
    int device_count = NB_MAX(options->device.device_count, 1);
    f->machine = (nb_machine){.kernels = nb_cuda_footprint(options->job.precision),
                              .device_count = device_count,
                              .is_gpu = true,
                              .free_bytes = options->device.memory_limit_bytes,
                              .reserve_bytes = nb_gpu_reserve_bytes(device_count),
                              .host_free_bytes = SIZE_MAX};
    f->adapter_value_count = f->workload.parameters.value_count;
    for (nb_placement p = NB_PLACEMENT_REPLICATED; p <= NB_PLACEMENT_OFFLOAD; p++)
        f->placements[p] = forecast_placement(f, p);
    f->recommended = recommend(f);

    size_t value_count = (size_t)f->adapter_value_count;
    f->download_bytes = nb_expected_download_bytes(&f->workload.config);
    f->base_bytes = nb_whole_base_bytes(&f->workload);
    f->checkpoint_bytes = 3 * value_count * sizeof(float); /* the adapter and AdamW's moments */
    size_t own_bytes = value_count * nb_dtype_size(f->machine.kernels->activation_dtype);
    bool is_sent_in_fp32 = f->workload.lora.use_dora;
    f->step_down_bytes = is_sent_in_fp32 ? value_count * sizeof(float) : own_bytes;
    f->step_up_bytes = value_count * NB_TYPICAL_GRADIENT_BITS / 8;
    f->device_adapter_bytes = own_bytes + value_count * sizeof(int64_t);

    /* What a checkpoint holds, and a copy while one is written; the sum of the gradients; the
     * adapter in bf16, if it is sent so; and two contributions that are being received. */
    f->server_adapter_bytes = 2 * f->checkpoint_bytes + value_count * sizeof(int64_t) +
                              (is_sent_in_fp32 ? 0 : value_count * sizeof(uint16_t)) +
                              2 * f->step_up_bytes;
}

bool nb_forecast_make(nb_forecast *forecast, const nb_options *options, nb_error *err)
{
    *forecast = (nb_forecast){0};
    char *model = nb_config_folder(options->job.model);
    nb_model_source *source = nb_model_source_open(model, err);
    bool ok = source && read_job(forecast, source, options, err);
    if (ok)
        work_out(forecast, options);
    else
        nb_forecast_free(forecast);
    nb_model_source_free(source);
    free(model);
    return ok;
}

void nb_forecast_free(nb_forecast *forecast)
{
    nb_parameters_free(&forecast->workload.parameters);
}
