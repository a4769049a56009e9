#include "engine/node.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/fixed_point.h"
#include "base/memory.h"
#include "engine/replica.h"

/* What the devices share during one run. */
typedef struct {
    pthread_mutex_t lock;
    const nb_step *step;
    nb_micro_batch_source *source;
    void *context;
    bool stopped;
    bool failed;
    nb_error *err;
    nb_run_result result;
} run;

typedef struct {
    nb_replica *replica;
    bool training;
    bool has_sum; /* it computed something in the last run */
    run *run;
    pthread_t thread;
} member;

struct nb_node {
    nb_workload workload;
    int device_count;
    member members[NB_MAX_DEVICES];
};

nb_node *nb_node_open(const nb_backend *backend, const nb_workload *workload, nb_error *err)
{
    NB_ASSERT(backend->device_count <= NB_MAX_DEVICES);
    nb_node *node = nb_alloc(1, sizeof *node);
    node->workload = *workload;
    node->device_count = backend->device_count;
    for (int i = 0; i < node->device_count; i++) {
        node->members[i].training = workload->purpose == NB_TRAIN;
        node->members[i].replica = nb_replica_open(backend, i, &node->workload, err);
        if (!node->members[i].replica) {
            nb_node_free(node);
            return NULL;
        }
    }
    return node;
}

void nb_node_free(nb_node *node)
{
    if (!node)
        return;
    for (int i = 0; i < node->device_count; i++)
        nb_replica_free(node->members[i].replica);
    free(node);
}

bool nb_node_place_base(nb_node *node, const nb_shard *shards, nb_error *err)
{
    for (int i = 0; i < node->device_count; i++)
        if (!nb_replica_place_base(node->members[i].replica, shards, err))
            return false;
    return true;
}

bool nb_node_set_adapter(nb_node *node, const float *values, nb_error *err)
{
    for (int i = 0; i < node->device_count; i++)
        if (!nb_replica_set_adapter(node->members[i].replica, values, err))
            return false;
    return true;
}

static const nb_micro_batch *take_micro_batch(run *r, int32_t *index)
{
    pthread_mutex_lock(&r->lock);
    const nb_micro_batch *batch = r->stopped ? NULL : r->source(r->context, index);
    r->stopped = !batch;
    pthread_mutex_unlock(&r->lock);
    return batch;
}

static void compute(member *m, const nb_micro_batch *batch, int32_t index)
{
    run *r = m->run;
    nb_error err;
    nb_pass_result pass = {0};
    bool needs_clearing = m->training && !m->has_sum;
    bool ok = (!needs_clearing || nb_replica_clear_sum(m->replica, &err)) &&
              nb_replica_run(m->replica, &pass, batch, r->step, &err);
    m->has_sum = true;

    pthread_mutex_lock(&r->lock);
    if (!ok) {
        r->failed = true;
        *r->err = err;
    } else if (pass.fault) {
        r->result.fault = pass.fault;
        r->result.faulty_index = index;
    } else if (!nb_add_exactly(&r->result.loss_sum, &pass.loss_sum, 1)) {
        r->failed = !nb_fail(r->err, "the sum of the losses overflowed");
    }
    r->stopped |= r->failed || pass.fault;
    pthread_mutex_unlock(&r->lock);
}

static void *drive_device(void *argument)
{
    member *m = argument;
    m->has_sum = false;
    int32_t index = 0;
    for (const nb_micro_batch *batch; (batch = take_micro_batch(m->run, &index));)
        compute(m, batch, index);
    return NULL;
}

bool nb_node_run(nb_node *node, nb_run_result *result, const nb_step *step,
                 nb_micro_batch_source *source, void *context, nb_error *err)
{
    run r = {
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .step = step,
        .source = source,
        .context = context,
        .err = err,
    };
    for (int i = 0; i < node->device_count; i++)
        node->members[i].run = &r;
    for (int i = 1; i < node->device_count; i++) {
        member *m = &node->members[i];
        int failure = pthread_create(&m->thread, NULL, drive_device, m);
        NB_ASSERT(!failure);
    }
    drive_device(&node->members[0]);
    for (int i = 1; i < node->device_count; i++)
        pthread_join(node->members[i].thread, NULL);
    for (int i = 0; i < node->device_count; i++)
        node->members[i].run = NULL;
    *result = r.result;
    return !r.failed;
}

bool nb_node_read_sum(nb_node *node, int64_t *values, nb_span span, nb_error *err)
{
    int64_t *addend = NULL;
    bool ok = true, first = true;
    for (int i = 0; ok && i < node->device_count; i++) {
        member *m = &node->members[i];
        if (!m->has_sum)
            continue;
        if (first) {
            ok = nb_replica_read_sum(m->replica, values, span, err);
            first = false;
            continue;
        }
        addend = nb_realloc(addend, (size_t)span.count, sizeof *addend);
        ok = nb_replica_read_sum(m->replica, addend, span, err) &&
             (nb_add_exactly(values, addend, span.count) ||
              nb_fail(err, "the sum of the devices' gradients overflowed"));
    }
    NB_ASSERT(!first);
    free(addend);
    return ok;
}
