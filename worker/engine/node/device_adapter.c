#include "engine/node/device_adapter.h"

#include <stdlib.h>

#include "base/memory.h"
#include "engine/model/transformer.h"

struct nb_device_adapter {
    const nb_pass *pass;
    nb_device *device;
    nb_stream *stream; /* for copies alone, so that an upload never waits for a kernel */
    nb_event *uploaded;
    uint16_t *rounded;            /* one stage's values, where the device keeps them in bf16 */
    bool is_stale[NB_MAX_STAGES]; /* DoRA's scales are those of earlier values */
};

nb_device_adapter *nb_device_adapter_open(const nb_pass *pass, nb_device *device, nb_error *err)
{
    nb_device_adapter *adapter = nb_alloc(1, sizeof *adapter);
    adapter->pass = pass;
    adapter->device = device;
    adapter->stream = pass->kernels->copy_stream_open(device, err);
    adapter->uploaded = adapter->stream ? pass->kernels->event_open(device, err) : NULL;
    if (adapter->uploaded)
        return adapter;
    nb_device_adapter_free(adapter);
    return NULL;
}

void nb_device_adapter_free(nb_device_adapter *adapter)
{
    if (!adapter)
        return;
    if (adapter->stream)
        adapter->pass->kernels->stream_close(adapter->stream);
    if (adapter->uploaded)
        adapter->pass->kernels->event_close(adapter->device, adapter->uploaded);
    free(adapter->rounded);
    free(adapter);
}

NB_ALSO_FOR("avx2") static void round_to_bf16(uint16_t *to, const float *from, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        to[i] = nb_bf16_from_float(from[i]);
}

/* They stay in fp32 on every device. */
static void upload_magnitudes(const nb_device_adapter *adapter, const float *values, int32_t stage)
{
    const nb_parameters own = nb_stage_parameters(&adapter->pass->workload->parameters, stage);
    for (const nb_parameter *p = own.items; p < own.items + own.count; p++)
        if (p->role == NB_DORA_MAGNITUDES)
            adapter->pass->kernels->upload(adapter->stream,
                                           nb_bind_dora(adapter->pass, p).magnitudes.data,
                                           values + p->offset, (size_t)p->cols * sizeof *values);
}

void nb_device_adapter_upload(nb_device_adapter *adapter, const float *values, int32_t stage)
{
    const nb_pass *pass = adapter->pass;
    const nb_kernels *kernels = pass->kernels;
    nb_span span = nb_span_of(pass->workload, stage);
    if (span.count == 0)
        return;
    nb_tensor to = pass->memory->stages[stage].adapter;
    const void *from = values + span.first;
    if (to.dtype == NB_BF16) {
        adapter->rounded = nb_realloc(adapter->rounded, (size_t)span.count, sizeof(uint16_t));
        round_to_bf16(adapter->rounded, from, span.count);
        from = adapter->rounded;
    }
    kernels->upload(adapter->stream, to.data, from, (size_t)span.count * nb_dtype_size(to.dtype));
    upload_magnitudes(adapter, values, stage);
    adapter->is_stale[stage] = pass->workload->lora.use_dora;
    kernels->record(adapter->stream, adapter->uploaded);
    kernels->wait(pass->stream, adapter->uploaded);
    if (kernels->preparation && stage != NB_EMBEDDING_STAGE &&
        stage != nb_head_stage(&pass->workload->config))
        nb_transformer_prepare_adapter(pass, nb_stage_layer(stage));
}

void nb_device_adapter_refresh(nb_device_adapter *adapter, int32_t stage)
{
    if (adapter->is_stale[stage])
        nb_transformer_refresh_dora(adapter->pass, stage);
    adapter->is_stale[stage] = false;
}

bool nb_device_adapter_synchronize(nb_device_adapter *adapter, nb_error *err)
{
    return adapter->pass->kernels->synchronize(adapter->stream, err);
}
