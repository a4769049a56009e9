#include "engine/node/replica.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "engine/model/loss.h"
#include "engine/model/transformer.h"
#include "engine/node/device_adapter.h"
#include "engine/node/pacer.h"
#include "engine/node/pass_inputs.h"
#include "tensor/fixed_point.h"

struct nb_replica {
    const nb_kernels *kernels;
    nb_device *device;
    void *block, *decoded_block;
    nb_memory_plan memory;
    nb_pass_hooks hooks;
    nb_pass pass; /* without a micro-batch; every pass starts as a copy of it */

    nb_device_base *base;
    nb_device_adapter *adapter;
    nb_device_sum *sum;
    nb_pacer *pacer;
    nb_event *forward_done;
    nb_decoder *decoder; /* only for generating */
    float *losses;       /* room for the most predictions */

    const nb_step *step; /* of the run; NULL outside one */
    nb_replica_listener listener;
    int32_t fed_stage_count;
};

static bool synchronize(nb_replica *r, nb_error *err)
{
    return r->kernels->synchronize(r->pass.stream, err) &&
           nb_device_adapter_synchronize(r->adapter, err) &&
           nb_device_base_synchronize(r->base, err);
}

/* -- A pass's hooks -- */

/* Takes from the run's feed, if it has one, what this device lacks of the first stages. */
static void take_feed(nb_replica *r, int32_t stage_count)
{
    const nb_step *step = r->step;
    if (!step || !step->feed.values)
        return;
    while (r->fed_stage_count < stage_count && !step->pulse->cancelled) {
        int32_t stage = r->fed_stage_count++;
        nb_span span = nb_span_of(r->pass.workload, stage);
        if (span.count > 0 && !step->feed.await(step->feed.context, span.first + span.count))
            step->pulse->cancelled = true;
        else
            nb_device_adapter_upload(r->adapter, step->feed.values, stage);
    }
}

static bool is_cancelled(const nb_replica *r)
{
    return r->step && r->step->pulse->cancelled;
}

/* Marks progress, and says whether to go on. */
static bool beat(void *context)
{
    nb_replica *r = context;
    if (r->step)
        nb_pacer_mark(r->pacer, r->step->pulse);
    return !is_cancelled(r);
}

static void bring_adapter(void *context, int32_t stage)
{
    nb_replica *r = context;
    take_feed(r, stage + 1);
    if (!is_cancelled(r))
        nb_device_adapter_refresh(r->adapter, stage);
}

static bool before_layer(void *context, int32_t layer, int32_t next)
{
    nb_replica *r = context;
    if (!is_cancelled(r)) {
        /* The weights first, so that they travel while the adapter is awaited. */
        nb_device_base_show_layer(r->base, layer, next);
        bring_adapter(r, nb_layer_stage(layer));
    }
    return beat(r);
}

static void after_gradient(void *context, int32_t stage)
{
    nb_replica *r = context;
    nb_device_sum_mark(r->sum, stage);
    r->listener.on_gradient(r->listener.context, stage);
}

/* -- Opening and closing -- */

static bool allocate_blocks(nb_replica *r, const nb_memory_use *use, nb_error *err)
{
    const nb_workload *workload = r->pass.workload;
    nb_memory_plan_make(&r->memory, NULL, workload, r->kernels, use->level);
    r->block = r->kernels->allocate(r->device, r->memory.size_bytes, err);
    if (!r->block)
        return false;
    nb_memory_plan_make(&r->memory, r->block, workload, r->kernels, use->level);

    int32_t count = use->decoded_layer_count;
    if (count == 0)
        return true;
    size_t size_bytes = nb_memory_plan_keep_decoded(NULL, NULL, workload, r->kernels, count);
    r->decoded_block = r->kernels->allocate(r->device, size_bytes, err);
    if (r->decoded_block)
        nb_memory_plan_keep_decoded(&r->memory, r->decoded_block, workload, r->kernels, count);
    return r->decoded_block != NULL;
}

bool nb_replica_allocate(nb_replica *replica, const nb_memory_use *use, nb_error *err)
{
    nb_replica *r = replica;
    if (!allocate_blocks(r, use, err) || !nb_device_base_allocate(r->base, err))
        return false;
    r->losses = nb_alloc((size_t)r->pass.workload->limits.token_count, sizeof *r->losses);
    if (r->pass.workload->purpose == NB_GENERATE)
        r->decoder = nb_decoder_new(r->pass.workload);
    r->pass.stream = r->kernels->stream_open(r->device, &r->memory.kernel_limits, err);
    r->adapter = r->pass.stream ? nb_device_adapter_open(&r->pass, r->device, err) : NULL;
    r->pacer = r->adapter ? nb_pacer_open(r->kernels, r->device, r->pass.stream, err) : NULL;
    return r->pacer && nb_upload_constants(&r->pass, err) && synchronize(r, err);
}

void nb_replica_release(nb_replica *replica)
{
    nb_replica *r = replica;
    if (r->pass.stream)
        r->kernels->stream_close(r->pass.stream);
    nb_device_adapter_free(r->adapter);
    nb_pacer_free(r->pacer);
    nb_device_base_release(r->base);
    if (r->decoded_block)
        r->kernels->release(r->device, r->decoded_block);
    if (r->block) {
        nb_arena_lift_guards(r->block, r->memory.size_bytes);
        r->kernels->release(r->device, r->block);
    }
    free(r->losses);
    nb_decoder_free(r->decoder);
    r->decoder = NULL;
    r->pass.stream = NULL;
    r->adapter = NULL;
    r->pacer = NULL;
    r->block = r->decoded_block = NULL;
    r->losses = NULL;
}

nb_replica *nb_replica_open(const nb_kernels *kernels, nb_device *device,
                            const nb_workload *workload, const nb_memory_use *use, nb_error *err)
{
    nb_replica *r = nb_alloc(1, sizeof *r);
    r->kernels = kernels;
    r->device = device;
    r->hooks = (nb_pass_hooks){.before_layer = before_layer,
                               .before_table = bring_adapter,
                               .before_loss_chunk = beat,
                               .after_gradient = after_gradient,
                               .context = r};
    r->base = nb_device_base_new(&r->pass, device);
    r->pass = (nb_pass){.kernels = kernels,
                        .workload = workload,
                        .weights = nb_device_base_weights(r->base),
                        .memory = &r->memory,
                        .hooks = &r->hooks};
    r->sum = nb_device_sum_open(&r->pass, device, err);
    r->forward_done = r->sum ? kernels->event_open(device, err) : NULL;
    if (r->forward_done && nb_replica_allocate(r, use, err))
        return r;
    nb_replica_free(r);
    return NULL;
}

void nb_replica_free(nb_replica *replica)
{
    if (!replica)
        return;
    nb_replica_release(replica);
    nb_device_sum_free(replica->sum);
    nb_device_base_free(replica->base);
    if (replica->forward_done)
        replica->kernels->event_close(replica->device, replica->forward_done);
    free(replica);
}

nb_device_base *nb_replica_base(nb_replica *replica)
{
    return replica->base;
}

nb_device_sum *nb_replica_sum(nb_replica *replica)
{
    return replica->sum;
}

bool nb_replica_set_adapter(nb_replica *replica, const float *values, nb_error *err)
{
    for (int32_t stage = 0; stage < nb_shard_count(&replica->pass.workload->config); stage++)
        nb_device_adapter_upload(replica->adapter, values, stage);
    return synchronize(replica, err);
}

/* -- Passes -- */

static void download(nb_replica *r, void *host, nb_tensor tensor, int64_t count)
{
    r->kernels->download(r->pass.stream, host, tensor.data,
                         (size_t)count * nb_dtype_size(tensor.dtype));
}

bool nb_replica_begin_run(nb_replica *replica, const nb_step *step, nb_replica_listener listener,
                          nb_error *err)
{
    replica->step = step;
    replica->listener = listener;
    replica->fed_stage_count = 0;
    if (nb_has_gradient(replica->pass.workload, step))
        nb_device_sum_clear(replica->sum);
    return synchronize(replica, err);
}

bool nb_replica_end_run(nb_replica *replica, nb_error *err)
{
    take_feed(replica, nb_shard_count(&replica->pass.workload->config));
    replica->step = NULL;
    return synchronize(replica, err);
}

/* A micro-batch on its way through a pass. */
typedef struct {
    const nb_micro_batch *batch;
    nb_batch_rows rows;
    float *losses; /* one for each target */
    int32_t gradient_fault;
} work;

/* Waits for the device. */
static bool fetch_losses(nb_replica *r, work *w, nb_error *err)
{
    download(r, r->losses, r->memory.losses, w->rows.prediction_count);
    nb_pacer_follow(r->pacer, r->step->pulse);
    if (!r->kernels->synchronize(r->pass.stream, err))
        return false;
    nb_spread_losses(w->losses, &w->rows, r->losses);
    return true;
}

/* These weights follow from the losses, so here the device waits for the host. A trained head's
 * own gradient sums over the targets and cannot be weighted afterwards, so only now is it made. */
static bool weigh_by_losses(nb_replica *r, nb_pass *pass, work *w, float gradient_scale,
                            nb_error *err)
{
    if (!fetch_losses(r, w, err))
        return false;
    float *weights = nb_alloc((size_t)w->rows.target_count, sizeof *weights);
    if (w->batch->reference_losses)
        nb_dpo_weigh(weights, w->batch, w->losses, &r->step->dpo);
    else
        nb_policy_weigh(weights, w->batch, w->losses, &r->step->policy);
    nb_upload_weights(pass, &w->rows, weights);
    free(weights);
    if (nb_trains_head(pass->workload))
        nb_head_loss(pass, gradient_scale);
    else
        nb_head_weigh_rows(pass);
    return true;
}

/* The base has no row for a token by which the vocabulary grew, so another stands in for it. */
static void show_tokens(nb_replica *r, nb_pass *pass, const int32_t *tokens, int32_t count)
{
    int32_t *known = nb_alloc((size_t)count, sizeof *known);
    for (int32_t i = 0; i < count; i++)
        known[i] = tokens[i] < pass->workload->config.vocab_size ? tokens[i] : 0;
    pass->embedding_rows = nb_device_base_show_tokens(r->base, known, count);
    nb_upload_trained_tokens(pass, tokens, count);
    free(known);
}

static bool compute(nb_replica *r, work *w, nb_error *err)
{
    const nb_step *step = r->step;
    const bool weighs_late = nb_weights_follow_losses(w->batch);
    nb_pass pass = r->pass;
    pass.training = nb_has_gradient(pass.workload, step);
    show_tokens(r, &pass, w->rows.tokens, w->rows.row_count);
    nb_upload_rows(&pass, w->batch, &w->rows);
    if (pass.training && !weighs_late)
        nb_upload_weights(&pass, &w->rows, w->batch->weights);
    if (pass.training && pass.workload->lora.dropout > 0)
        nb_upload_dropout_keys(&pass, w->batch, &w->rows, step->number);

    nb_transformer_forward(&pass);
    r->kernels->record(pass.stream, r->forward_done);
    int64_t divisor = step->dpo.pair_count > 0 ? step->dpo.pair_count : step->target_count;
    float gradient_scale = step->is_summed ? 1 : (float)(1.0 / (double)divisor);
    nb_pass at_head = pass;
    at_head.training &= !(weighs_late && nb_trains_head(pass.workload));
    nb_head_loss(&at_head, gradient_scale);
    if (pass.training) {
        /* The listener must hear of the forward pass only once the device has done it. The loss is
         * enqueued first, so that the device has work while the listener runs. */
        r->kernels->wait_on_host(pass.stream, r->forward_done);
        r->listener.on_backward(r->listener.context);
        if (weighs_late && !weigh_by_losses(r, &pass, w, gradient_scale, err))
            return false;
        nb_transformer_backward(&pass, nb_gradient_limit(step->micro_batch_count));
        download(r, &w->gradient_fault, r->memory.fault, 1);
    }
    return fetch_losses(r, w, err) && synchronize(r, err);
}

/* Waits for the device if the pass draws. */
static bool decode(nb_replica *r, const nb_decoding_pass *next, const char **fault, nb_error *err)
{
    nb_pass pass = r->pass;
    nb_texts texts;
    for (int32_t i = 0; i < next->copy_count; i++)
        nb_transformer_copy_text(&pass, next->copies[i]);
    show_tokens(r, &pass, next->tokens, next->token_count);
    nb_upload_texts(&pass, &texts, next);
    nb_transformer_forward(&pass);
    nb_transformer_trim_texts(&pass);
    if (!next->uniforms || is_cancelled(r))
        return true;

    int32_t tokens[NB_MAX_TEXTS_AT_ONCE];
    nb_head_draw(&pass, &r->step->sampling);
    download(r, tokens, r->memory.inputs.labels, next->piece_count);
    download(r, r->losses, r->memory.losses, next->piece_count);
    nb_pacer_follow(r->pacer, r->step->pulse);
    if (!r->kernels->synchronize(pass.stream, err))
        return false;
    if (!nb_decoder_take(r->decoder, tokens, r->losses))
        *fault = "the logits are not finite";
    return true;
}

static bool sample(nb_replica *r, nb_pass_result *result, const nb_micro_batch *batch,
                   nb_error *err)
{
    *result = (nb_pass_result){0};
    nb_decoder_begin(r->decoder, batch, &r->step->sampling, r->step->decoding);
    nb_decoding_pass next;
    while (!result->fault && !is_cancelled(r) && nb_decoder_next(r->decoder, &next))
        if (!decode(r, &next, &result->fault, err))
            return false;
    return synchronize(r, err);
}

bool nb_replica_run(nb_replica *replica, nb_pass_result *result, const nb_micro_batch *batch,
                    nb_error *err)
{
    if (replica->step->work == NB_WORK_SAMPLE)
        return sample(replica, result, batch, err);
    work w = {.batch = batch};
    if (!nb_batch_rows_make(&w.rows, batch, replica->pass.workload->limits, err))
        return false;
    w.losses = nb_alloc((size_t)w.rows.target_count, sizeof *w.losses);
    bool ok = w.rows.row_count == 0 || compute(replica, &w, err);

    *result = (nb_pass_result){0};
    if (!nb_sum_losses(&result->loss_sum, w.losses, batch->weights, w.rows.target_count,
                       replica->step->target_count))
        result->fault = "the loss is not finite, or too large to sum";
    else if (w.gradient_fault)
        result->fault = "the gradient is not finite, or too large to sum";
    if (batch->losses)
        memcpy(batch->losses, w.losses, (size_t)w.rows.target_count * sizeof *w.losses);
    free(w.losses);
    nb_batch_rows_free(&w.rows);
    return ok;
}
