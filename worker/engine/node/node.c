#include "engine/node/node.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "engine/memory/card_claim.h"
#include "engine/node/replica.h"
#include "engine/selftest/selftest.h"

enum { CHECKED_SHAPE_COUNT = 64 };

typedef struct {
    nb_node *node;
    int index;
    nb_replica *replica;
    pthread_t thread;
} member;

struct nb_node {
    const nb_backend *backend;
    const nb_kernels *kernels;
    nb_workload workload;
    nb_hash shape; /* of the workload that the replicas have memory for; else zeros */
    nb_hash checked_shapes[CHECKED_SHAPE_COUNT]; /* a ring of those that passed the self-check */
    size_t check_count;
    int device_count;
    nb_device *devices[NB_MAX_DEVICES];
    nb_budget budget;
    member members[NB_MAX_DEVICES];
    nb_link *link;
    nb_layer_store *store; /* NULL if the base is replicated */

    nb_dispatcher *dispatcher;
    nb_step step;       /* of the latest run */
    nb_pulse own_pulse; /* for a step that brings none */

    /* Set as a run starts, and from then on the reader's. */
    bool has_sum;
    int32_t reduced_from; /* the first device holds the node's sums of this stage and those above */
    bool is_broken;       /* by a failed read, which may leave the sums half added */
    nb_error breakage;
};

static nb_device_base *base_of(const nb_node *node, int device)
{
    return nb_replica_base(node->members[device].replica);
}

static nb_device_sum *sum_of(const nb_node *node, int device)
{
    return nb_replica_sum(node->members[device].replica);
}

/* -- Opening and closing -- */

static bool open_devices(nb_node *node, const nb_backend *backend, nb_error *err)
{
    for (int i = 0; i < node->device_count; i++) {
        node->devices[i] = nb_backend_open(backend, i, err);
        if (!node->devices[i])
            return false;
    }
    return true;
}

static bool open_replicas(nb_node *node, nb_error *err)
{
    for (int i = 0; i < node->device_count; i++) {
        nb_replica *replica = nb_replica_open(node->kernels, node->devices[i], &node->workload,
                                              &node->budget.uses[i], err);
        node->members[i] = (member){.node = node, .index = i, .replica = replica};
        if (!replica)
            return false;
    }
    return true;
}

static bool open_link(nb_node *node, const nb_backend *backend, nb_error *err)
{
    nb_link_end ends[NB_MAX_DEVICES];
    for (int i = 0; i < node->device_count; i++)
        ends[i] = nb_device_sum_link_end(sum_of(node, i));
    node->link = nb_link_open(backend, ends, err);
    if (node->link && backend->cuda && node->device_count > 1)
        nb_log("%d devices passed the self-check, and a known sum %s", node->device_count,
               nb_link_route(node->link));
    return node->link != NULL;
}

/* It runs in the memory that the replicas then take. */
static bool check_kernels(nb_node *node, nb_error *err)
{
    if (!node->backend->cuda && node->kernels->activation_dtype == NB_F32)
        return true;
    nb_hash shape = nb_workload_shape(&node->workload);
    for (size_t i = 0; i < CHECKED_SHAPE_COUNT; i++)
        if (nb_hash_equal(node->checked_shapes[i], shape))
            return true;
    if (!nb_selftest_workload(node->backend, &node->workload, err))
        return false;
    node->checked_shapes[node->check_count++ % CHECKED_SHAPE_COUNT] = shape;
    return true;
}

nb_node *nb_node_try_open(const nb_backend *backend, const nb_workload *workload, bool *lacks_room,
                          nb_error *err)
{
    NB_ASSERT(backend->device_count <= NB_MAX_DEVICES);
    nb_node *node = nb_alloc(1, sizeof *node);
    node->backend = backend;
    node->kernels = backend->kernels;
    node->workload = *workload;
    node->shape = nb_workload_shape(workload);
    node->device_count = backend->device_count;
    node->dispatcher = nb_dispatcher_new(node->device_count, nb_shard_count(&workload->config));
    nb_claim_cards(backend);
    /* Memory is measured again after the self-check, since others may have come to the card. */
    bool is_open = open_devices(node, backend, err);
    bool has_room = is_open && nb_memory_suffices(backend, node->devices, workload, err);
    bool is_sound = has_room && check_kernels(node, err);
    bool is_allocated = is_sound &&
                        nb_memory_budget(&node->budget, backend, node->devices, workload, err) &&
                        open_replicas(node, err);
    *lacks_room = (is_open && !has_room) || (is_sound && !is_allocated);
    if (is_allocated && open_link(node, backend, err))
        return node;
    nb_node_free(node);
    return NULL;
}

nb_node *nb_node_open(const nb_backend *backend, const nb_workload *workload, nb_error *err)
{
    bool lacks_room;
    return nb_node_try_open(backend, workload, &lacks_room, err);
}

void nb_node_free(nb_node *node)
{
    if (!node)
        return;
    nb_release_cards();
    nb_link_free(node->link);
    for (int i = 0; i < node->device_count; i++)
        nb_replica_free(node->members[i].replica);
    nb_layer_store_free(node->store);
    for (int i = 0; i < node->device_count && node->devices[i]; i++)
        node->kernels->device_close(node->devices[i]);
    nb_dispatcher_free(node->dispatcher);
    free(node);
}

nb_memory_use nb_node_memory_use(const nb_node *node)
{
    nb_memory_use most = node->budget.uses[0];
    for (int i = 1; i < node->device_count; i++)
        if (node->budget.uses[i].size_bytes > most.size_bytes)
            most = node->budget.uses[i];
    return most;
}

const char *nb_node_placement(const nb_node *node)
{
    return nb_placement_name(node->budget.uses[0].layout.placement);
}

/* -- The base and the adapter -- */

static bool replicate(nb_node *node, const nb_shard *shards, int32_t first, int32_t count,
                      nb_error *err)
{
    for (int32_t s = first; s < first + count; s++) {
        const void *copies[NB_MAX_DEVICES];
        size_t size_bytes = shards[s].size_bytes;
        if (s == NB_EMBEDDING_STAGE)
            size_bytes -= nb_layer_input_table_bytes(&node->workload.config, size_bytes);
        if (!nb_link_share(node->link, copies, shards[s].data, size_bytes, err))
            return nb_fail_at(err, "placing the base on the devices");
        for (int i = 0; i < node->device_count; i++)
            if (!nb_device_base_add_shard(base_of(node, i), s, &shards[s], copies[i], err))
                return false;
    }
    return true;
}

static bool place_embeddings(nb_node *node, const nb_shard *shards, nb_error *err)
{
    if (!node->budget.uses[0].layout.embeds_on_host)
        return replicate(node, shards, NB_EMBEDDING_STAGE, 1, err);
    for (int i = 0; i < node->device_count; i++)
        if (!nb_device_base_embed_on_host(base_of(node, i), &shards[NB_EMBEDDING_STAGE], err))
            return false;
    return true;
}

static bool place_layers(nb_node *node, const nb_shard *shards, nb_error *err)
{
    nb_placement placement = node->budget.uses[0].layout.placement;
    int32_t layer_count = node->workload.config.layer_count;
    if (placement == NB_PLACEMENT_REPLICATED)
        return replicate(node, shards, NB_FIRST_LAYER_STAGE, layer_count, err);

    const nb_shard *layers = &shards[NB_FIRST_LAYER_STAGE];
    node->store = nb_layer_store_open(node->kernels, placement, node->devices, node->device_count,
                                      layers, layer_count, err);
    if (!node->store)
        return nb_fail_at(err, "placing the base");
    /* On some machines, copies between GPUs report success and deliver nothing. Every device holds
     * a share of each layer, so reading one layer back on each tries every pair. */
    for (int i = 0; i < node->device_count; i++) {
        if (!nb_device_base_stream_layers(base_of(node, i), node->store, layers, err) ||
            !nb_device_base_check_layer(base_of(node, i), 0, &layers[0], err))
            return nb_fail_at(err, "placing the base on device %d", i);
    }
    return true;
}

static bool prepare_bases(nb_node *node, nb_error *err)
{
    for (int i = 0; i < node->device_count; i++)
        if (!nb_device_base_prepare(base_of(node, i), err))
            return false;
    return true;
}

bool nb_node_place_base(nb_node *node, const nb_shard *shards, nb_error *err)
{
    bool ok = place_embeddings(node, shards, err) && place_layers(node, shards, err) &&
              replicate(node, shards, nb_head_stage(&node->workload.config), 1, err);
    nb_release_cards();
    return ok && prepare_bases(node, err);
}

static bool allocate_replicas(nb_node *node, nb_error *err)
{
    for (int i = 0; i < node->device_count; i++)
        if (!nb_replica_allocate(node->members[i].replica, &node->budget.uses[i], err))
            return false;
    return true;
}

bool nb_node_bind(nb_node *node, const nb_workload *workload, bool *lacks_room, nb_error *err)
{
    nb_hash shape = nb_workload_shape(workload);
    node->workload = *workload;
    node->has_sum = *lacks_room = false;
    if (nb_hash_equal(shape, node->shape))
        return true;
    node->shape = (nb_hash){0};
    for (int i = 0; i < node->device_count; i++)
        nb_replica_release(node->members[i].replica);
    bool has_room = nb_memory_rebudget(&node->budget, node->backend, workload, err);
    bool is_sound = has_room && check_kernels(node, err);
    bool is_allocated = is_sound && allocate_replicas(node, err);
    *lacks_room = !has_room || (is_sound && !is_allocated);
    if (!is_allocated || !prepare_bases(node, err))
        return false;
    node->shape = shape;
    return true;
}

bool nb_node_set_adapter(nb_node *node, const float *values, nb_error *err)
{
    for (int i = 0; i < node->device_count; i++)
        if (!nb_replica_set_adapter(node->members[i].replica, values, err))
            return false;
    return true;
}

/* -- Runs -- */

static void on_backward(void *context)
{
    const member *m = context;
    nb_dispatcher_ask_ahead(m->node->dispatcher);
}

static void on_gradient(void *context, int32_t stage)
{
    const member *m = context;
    nb_dispatcher_note_stage(m->node->dispatcher, m->index, stage);
}

static bool compute_all(const member *m, nb_error *err)
{
    nb_dispatcher *dispatcher = m->node->dispatcher;
    int32_t index;
    for (const nb_micro_batch *batch; (batch = nb_dispatcher_take(dispatcher, m->index, &index));) {
        nb_pass_result pass;
        if (!nb_replica_run(m->replica, &pass, batch, err))
            return false;
        nb_dispatcher_note_loss(dispatcher, index, pass.loss_sum, pass.fault);
    }
    return true;
}

static void *drive_device(void *argument)
{
    member *m = argument;
    nb_replica_listener listener = {on_backward, on_gradient, m};
    nb_error err;
    if (!nb_replica_begin_run(m->replica, &m->node->step, listener, &err) ||
        !compute_all(m, &err) || !nb_replica_end_run(m->replica, &err))
        nb_dispatcher_note_failure(m->node->dispatcher, &err);
    return NULL;
}

static bool is_whole(const nb_node *node, nb_error *err)
{
    if (node->is_broken)
        *err = node->breakage;
    return !node->is_broken;
}

bool nb_node_run(nb_node *node, nb_run_result *result, const nb_step *step,
                 nb_micro_batch_source *source, void *context, nb_error *err)
{
    if (!is_whole(node, err))
        return false;
    NB_ASSERT((step->work == NB_WORK_SAMPLE) == (node->workload.purpose == NB_GENERATE));
    node->step = *step;
    if (!step->pulse) {
        node->own_pulse.cancelled = false;
        node->step.pulse = &node->own_pulse;
    }
    node->has_sum = nb_has_gradient(&node->workload, step);
    node->reduced_from = nb_shard_count(&node->workload.config);
    nb_dispatcher_begin(node->dispatcher, node->step.pulse, source, context);
    for (int i = 1; i < node->device_count; i++) {
        member *m = &node->members[i];
        int failure = pthread_create(&m->thread, NULL, drive_device, m);
        NB_ASSERT(!failure);
    }
    drive_device(&node->members[0]);
    for (int i = 1; i < node->device_count; i++)
        pthread_join(node->members[i].thread, NULL);
    return nb_dispatcher_end(node->dispatcher, result, err);
}

/* -- The sum -- */

static int32_t stage_of(const nb_workload *workload, int64_t value)
{
    int32_t stage = nb_head_stage(&workload->config);
    while (nb_span_of(workload, stage).first > value)
        stage--;
    return stage;
}

/* Every device takes part in a collective, so an idle one adds zeros. No sum can wrap, as each
 * micro-batch's values were held below nb_gradient_limit. */
static bool reduce_from(nb_node *node, int32_t stage, nb_error *err)
{
    if (stage >= node->reduced_from)
        return true;
    int64_t *sums[NB_MAX_DEVICES];
    int64_t count = 0;
    for (int i = 0; i < node->device_count; i++) {
        /* Waited for before the collective, so that a slow pass cannot run out its deadline. */
        if (!nb_device_sum_await(sum_of(node, i), stage, err))
            return false;
        nb_tensor part = nb_device_sum_stages(sum_of(node, i), stage, node->reduced_from);
        sums[i] = part.data;
        count = part.cols;
    }
    node->reduced_from = stage;
    return count == 0 || nb_link_reduce(node->link, sums, count, err) ||
           nb_fail_at(err, "summing the devices' gradients");
}

bool nb_node_read_sum(nb_node *node, int64_t *values, nb_span span, nb_error *err)
{
    if (!node->has_sum)
        return nb_fail(err, "the run has no gradient");
    /* An empty span is that of a stage without an adapter, for which there is nothing to await. */
    if (span.count == 0)
        return is_whole(node, err);
    int32_t stage = stage_of(&node->workload, span.first);
    bool is_over;
    if (!is_whole(node, err) || !nb_dispatcher_await_stage(node->dispatcher, stage, &is_over, err))
        return false;
    /* After the run, one collective does for all that is left. */
    node->is_broken = !reduce_from(node, is_over ? 0 : stage, &node->breakage) ||
                      !nb_device_sum_read(sum_of(node, 0), values, span, &node->breakage);
    return is_whole(node, err);
}
