#include "engine/node/device_sum.h"

#include <stdlib.h>

#include "base/memory.h"

struct nb_device_sum {
    const nb_pass *pass;
    nb_device *device;
    nb_stream *stream; /* that reads */
    nb_event *marks[NB_MAX_STAGES];
};

nb_device_sum *nb_device_sum_open(const nb_pass *pass, nb_device *device, nb_error *err)
{
    nb_device_sum *sum = nb_alloc(1, sizeof *sum);
    sum->pass = pass;
    sum->device = device;
    sum->stream = pass->kernels->copy_stream_open(device, err);
    bool ok = sum->stream != NULL;
    for (int32_t stage = 0; ok && stage < nb_shard_count(&pass->workload->config); stage++) {
        sum->marks[stage] = pass->kernels->event_open(device, err);
        ok = sum->marks[stage] != NULL;
    }
    if (ok)
        return sum;
    nb_device_sum_free(sum);
    return NULL;
}

void nb_device_sum_free(nb_device_sum *sum)
{
    if (!sum)
        return;
    if (sum->stream)
        sum->pass->kernels->stream_close(sum->stream);
    for (int32_t stage = 0; stage < NB_MAX_STAGES && sum->marks[stage]; stage++)
        sum->pass->kernels->event_close(sum->device, sum->marks[stage]);
    free(sum);
}

void nb_device_sum_clear(nb_device_sum *sum)
{
    const nb_pass *pass = sum->pass;
    pass->kernels->zero(pass->stream, pass->memory->sum);
    pass->kernels->zero(pass->stream, pass->memory->fault);
}

void nb_device_sum_mark(nb_device_sum *sum, int32_t stage)
{
    sum->pass->kernels->record(sum->pass->stream, sum->marks[stage]);
}

nb_link_end nb_device_sum_link_end(const nb_device_sum *sum)
{
    return (nb_link_end){sum->device, sum->stream};
}

bool nb_device_sum_await(nb_device_sum *sum, int32_t stage, nb_error *err)
{
    sum->pass->kernels->wait(sum->stream, sum->marks[stage]);
    return sum->pass->kernels->synchronize(sum->stream, err);
}

nb_tensor nb_device_sum_stages(const nb_device_sum *sum, int32_t first_stage, int32_t end_stage)
{
    const nb_stage_memory *stages = sum->pass->memory->stages;
    nb_tensor all = stages[first_stage].sum, last = stages[end_stage - 1].sum;
    all.cols = (int64_t *)last.data - (int64_t *)all.data + last.cols;
    return all;
}

bool nb_device_sum_read(nb_device_sum *sum, int64_t *values, nb_span span, nb_error *err)
{
    const nb_pass *pass = sum->pass;
    int64_t stage_first = 0;
    for (int32_t stage = 0; stage < nb_shard_count(&pass->workload->config); stage++) {
        nb_tensor part = pass->memory->stages[stage].sum;
        int64_t first = NB_MAX(span.first, stage_first);
        int64_t end = NB_MIN(span.first + span.count, stage_first + part.cols);
        if (first < end)
            pass->kernels->download(sum->stream, values + (first - span.first),
                                    nb_tensor_at(part, 0, first - stage_first),
                                    (size_t)(end - first) * sizeof *values);
        stage_first += part.cols;
    }
    return pass->kernels->synchronize(sum->stream, err);
}
