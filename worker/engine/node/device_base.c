#include "engine/node/device_base.h"

#include <stdlib.h>

#include "base/memory.h"
#include "engine/model/transformer.h"
#include "engine/node/host_table.h"

struct nb_device_base {
    const nb_pass *pass;
    nb_device *device;
    nb_model_weights weights;
    nb_layer_window *window;                 /* NULL if the device holds every layer */
    nb_host_table *embedding, *layer_inputs; /* each NULL if there is none on the host */
};

nb_device_base *nb_device_base_new(const nb_pass *pass, nb_device *device)
{
    nb_device_base *base = nb_alloc(1, sizeof *base);
    base->pass = pass;
    base->device = device;
    return base;
}

void nb_device_base_free(nb_device_base *base)
{
    if (!base)
        return;
    nb_layer_window_free(base->window);
    nb_host_table_free(base->embedding);
    nb_host_table_free(base->layer_inputs);
    free(base);
}

const nb_model_weights *nb_device_base_weights(const nb_device_base *base)
{
    return &base->weights;
}

/* -- Placing it -- */

bool nb_device_base_add_shard(nb_device_base *base, int32_t index, const nb_shard *shard,
                              const void *placed, nb_error *err)
{
    nb_weight *layer_inputs = &base->weights.layer_input_table;
    if (!nb_shard_view(&base->weights, &base->pass->workload->config, index, shard, placed, err))
        return false;
    if (index != NB_EMBEDDING_STAGE || !layer_inputs->format)
        return true;
    base->layer_inputs = nb_host_table_open(layer_inputs, base->pass, base->device, err);
    return base->layer_inputs != NULL;
}

bool nb_device_base_embed_on_host(nb_device_base *base, const nb_shard *shard, nb_error *err)
{
    if (!nb_device_base_add_shard(base, NB_EMBEDDING_STAGE, shard, shard->data, err))
        return false;
    base->embedding = nb_host_table_open(&base->weights.embedding, base->pass, base->device, err);
    return base->embedding != NULL;
}

bool nb_device_base_stream_layers(nb_device_base *base, const nb_layer_store *store,
                                  const nb_shard *layers, nb_error *err)
{
    base->window = nb_layer_window_open(store, base->device, err);
    bool ok = base->window != NULL;
    for (int32_t layer = 0; ok && layer < base->pass->workload->config.layer_count; layer++)
        ok = nb_device_base_add_shard(base, nb_layer_stage(layer), &layers[layer],
                                      nb_layer_window_address(base->window, layer), err);
    return ok;
}

bool nb_device_base_check_layer(nb_device_base *base, int32_t layer, const nb_shard *shard,
                                nb_error *err)
{
    return nb_layer_window_check(base->window, base->pass->stream, layer, shard, err);
}

bool nb_device_base_prepare(nb_device_base *base, nb_error *err)
{
    const nb_pass *pass = base->pass;
    if (!pass->kernels->preparation)
        return true;
    for (int32_t layer = pass->workload->config.layer_count - 1; layer >= 0; layer--) {
        nb_device_base_show_layer(base, layer, layer - 1);
        nb_transformer_prepare_base(pass, layer);
    }
    return pass->kernels->synchronize(pass->stream, err) && nb_device_base_synchronize(base, err);
}

void nb_device_base_release(nb_device_base *base)
{
    nb_host_table_release(base->embedding);
    nb_host_table_release(base->layer_inputs);
}

bool nb_device_base_allocate(nb_device_base *base, nb_error *err)
{
    return nb_host_table_allocate(base->embedding, err) &&
           nb_host_table_allocate(base->layer_inputs, err);
}

/* -- During a pass -- */

nb_tensor nb_device_base_show_tokens(nb_device_base *base, const int32_t *tokens, int32_t count)
{
    const nb_pass *pass = base->pass;
    if (base->layer_inputs)
        nb_host_table_show(base->layer_inputs, tokens, count);
    if (base->embedding) {
        nb_host_table_show(base->embedding, tokens, count);
        return pass->memory->inputs.row_numbers;
    }
    pass->kernels->upload(pass->stream, pass->memory->inputs.tokens.data, tokens,
                          (size_t)count * sizeof *tokens);
    return pass->memory->inputs.tokens;
}

void nb_device_base_show_layer(nb_device_base *base, int32_t layer, int32_t next)
{
    if (base->window)
        nb_layer_window_show(base->window, base->pass->stream, layer, next);
}

bool nb_device_base_synchronize(nb_device_base *base, nb_error *err)
{
    return !base->window || nb_layer_window_synchronize(base->window, err);
}
