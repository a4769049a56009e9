#include "model/shards/packed_model.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/host_memory.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "model/shards/pack/packer.h"

nb_packed_model *nb_assembly_begin(int32_t shard_count)
{
    nb_packed_model *model = nb_alloc(1, sizeof *model);
    *model = (nb_packed_model){.shard_count = shard_count,
                               .shards = nb_alloc((size_t)shard_count, sizeof *model->shards)};
    return model;
}

void nb_assembly_add(nb_packed_model *model, int32_t index, const nb_shard_listener *listener)
{
    model->size_bytes += model->shards[index].size_bytes;
    if (listener)
        listener->on_shard(listener->context, index, &model->shards[index]);
}

nb_packed_model *nb_assembly_end(nb_packed_model *model, bool ok, const nb_shard_listener *listener)
{
    nb_progress_clear();
    if (ok)
        return model;
    if (listener && model->size_bytes > 0)
        listener->on_failure(listener->context);
    nb_packed_model_free(model);
    return NULL;
}

bool nb_assembly_check_memory(size_t size_bytes, nb_error *err)
{
    size_t available_bytes = nb_available_memory_bytes();
    return size_bytes <= available_bytes ||
           nb_fail(err,
                   "the packed model takes %s, but only %s of memory is available; free some, or "
                   "use a smaller model or a larger machine",
                   nb_bytes_text((double)size_bytes).text,
                   nb_bytes_text((double)available_bytes).text);
}

/* Consumes the plan. */
static nb_packed_model *pack_on_heap(nb_model_plan *plan, int thread_count,
                                     const nb_shard_listener *listener, nb_error *err)
{
    nb_packed_model *model = nb_assembly_begin(plan->shard_count);
    bool ok = nb_assembly_check_memory(nb_model_plan_bytes(plan, 0), err);
    if (ok && listener)
        listener->on_packing(listener->context);
    for (int32_t i = 0; ok && i < plan->shard_count; i++) {
        ok = nb_pack_shard(&model->shards[i], plan, i, thread_count, err);
        if (ok)
            nb_assembly_add(model, i, listener);
    }
    nb_model_plan_free(plan);
    return nb_assembly_end(model, ok, listener);
}

nb_packed_model *nb_packed_model_load(const char *folder, const nb_model_config *config,
                                      nb_quant quant, int thread_count,
                                      const nb_shard_listener *listener, nb_error *err)
{
    nb_model_plan *plan = nb_model_plan_open(folder, config, quant, err);
    return plan ? pack_on_heap(plan, thread_count, listener, err) : NULL;
}

nb_packed_model *nb_packed_model_random(const nb_model_config *config, nb_quant quant,
                                        int thread_count, nb_error *err)
{
    return pack_on_heap(nb_model_plan_random(config, quant), thread_count, NULL, err);
}

void nb_packed_model_free(nb_packed_model *model)
{
    if (!model)
        return;
    for (int32_t i = 0; i < model->shard_count; i++)
        nb_shard_release(&model->shards[i]);
    free(model->shards);
    free(model);
}

bool nb_packed_model_check(const nb_packed_model *model, nb_error *err)
{
    return nb_shards_check(model->shards, model->shard_count, err) ||
           nb_fail(err, "%s; run the command again", err->message);
}

nb_base_text nb_packed_model_describe(const nb_packed_model *model, const nb_model_config *config)
{
    nb_model_weights *weights = nb_alloc(1, sizeof *weights);
    nb_weight_format packed = NB_WEIGHT_ABSENT, plain = NB_WEIGHT_ABSENT;
    int plain_count = 0;
    const char *experts = "";
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        const nb_shard *shard = &model->shards[nb_layer_stage(layer)];
        /* Its file may have changed, which whoever computes with it will find. */
        bool is_sound = nb_shard_view(weights, config, nb_layer_stage(layer), shard, shard->data,
                                      &(nb_error){0});
        nb_shard_let_go(shard, 0, shard->size_bytes);
        const nb_layer_kind *kind = nb_kind_of(config, layer);
        for (int i = 0; is_sound && i < kind->module_count; i++) {
            const nb_weight *weight = &weights->layers[layer].modules[kind->modules[i].id];
            nb_weight_format format = weight->format;
            /* Experts that came in NF4 have plain scales. */
            if (config->stored.linear_format == NB_WEIGHT_NF4 && nb_is_stack(kind->modules[i].id) &&
                weight->group_scales)
                experts = " but for the experts";
            if (format == NB_WEIGHT_MXFP4) {
                experts = ", with experts in MXFP4";
            } else if (nb_is_quantized(format)) {
                packed = format;
            } else {
                plain = format;
                plain_count++;
            }
        }
    }
    free(weights);

    nb_base_text out;
    bool is_prequantized = packed && nb_is_quantized(config->stored.linear_format);
    int used = snprintf(out.text, sizeof out.text, "%s%s%s",
                        nb_weight_format_name(packed ? packed : plain),
                        is_prequantized ? ", prequantized" : "", experts);
    if (packed && plain)
        snprintf(out.text + used, sizeof out.text - (size_t)used, ", %d module%s left in %s",
                 plain_count, nb_plural(plain_count), nb_weight_format_name(plain));
    return out;
}
