#include "engine/node/dispatcher.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/memory.h"
#include "tensor/fixed_point.h"

typedef struct {
    const nb_micro_batch *batch;
    int32_t index;
} task;

typedef struct {
    const nb_pulse *pulse; /* NULL once the run is over */
    nb_micro_batch_source *source;
    void *context;
    bool is_exhausted;
    /* Oldest first. A device adds at most one before it comes to take one. */
    task waiting[NB_MAX_DEVICES];
    int waiting_count;
    /* For each device, the lowest stage from which on its sum has all the work that it took. */
    int32_t final_from[NB_MAX_DEVICES];
    bool failed;
    nb_error failure;
    nb_run_result result;
} run;

struct nb_dispatcher {
    int device_count;
    int32_t stage_count;
    /* Held across a call of the source, which may be slow, and taken before `lock`. */
    pthread_mutex_t source_lock;
    pthread_mutex_t lock; /* guards the run */
    pthread_cond_t changed;
    run run;
};

nb_dispatcher *nb_dispatcher_new(int device_count, int32_t stage_count)
{
    nb_dispatcher *d = nb_alloc(1, sizeof *d);
    d->device_count = device_count;
    d->stage_count = stage_count;
    pthread_mutex_init(&d->source_lock, NULL);
    pthread_mutex_init(&d->lock, NULL);
    pthread_cond_init(&d->changed, NULL);
    return d;
}

void nb_dispatcher_free(nb_dispatcher *d)
{
    if (!d)
        return;
    pthread_mutex_destroy(&d->source_lock);
    pthread_mutex_destroy(&d->lock);
    pthread_cond_destroy(&d->changed);
    free(d);
}

static run *lock(nb_dispatcher *d)
{
    pthread_mutex_lock(&d->lock);
    return &d->run;
}

static void unlock_changed(nb_dispatcher *d)
{
    pthread_cond_broadcast(&d->changed);
    pthread_mutex_unlock(&d->lock);
}

static bool is_cancelled(const run *r)
{
    return r->pulse ? r->pulse->cancelled : r->result.cancelled;
}

static bool is_spoiled(const run *r)
{
    return r->failed || r->result.fault || is_cancelled(r);
}

void nb_dispatcher_begin(nb_dispatcher *d, const nb_pulse *pulse, nb_micro_batch_source *source,
                         void *context)
{
    run *r = lock(d);
    *r = (run){.pulse = pulse, .source = source, .context = context};
    for (int i = 0; i < d->device_count; i++)
        r->final_from[i] = d->stage_count; /* until it has cleared the last run's sum */
    unlock_changed(d);
}

bool nb_dispatcher_end(nb_dispatcher *d, nb_run_result *result, nb_error *err)
{
    run *r = lock(d);
    if (is_cancelled(r))
        r->result = (nb_run_result){.cancelled = true};
    r->pulse = NULL;
    *result = r->result;
    bool ok = !r->failed;
    if (!ok)
        *err = r->failure;
    unlock_changed(d);
    return ok;
}

/* -- For the devices -- */

static void ask(nb_dispatcher *d, bool only_if_none_waits)
{
    pthread_mutex_lock(&d->source_lock);
    run *r = lock(d);
    if (!r->is_exhausted && !is_spoiled(r) && !(only_if_none_waits && r->waiting_count > 0)) {
        pthread_mutex_unlock(&d->lock);
        task next = {0};
        next.batch = r->source(r->context, &next.index);
        lock(d);
        r->is_exhausted = !next.batch;
        NB_ASSERT(r->is_exhausted || r->waiting_count < d->device_count);
        if (next.batch)
            r->waiting[r->waiting_count++] = next;
    }
    unlock_changed(d);
    pthread_mutex_unlock(&d->source_lock);
}

void nb_dispatcher_ask_ahead(nb_dispatcher *d)
{
    ask(d, false);
}

const nb_micro_batch *nb_dispatcher_take(nb_dispatcher *d, int device, int32_t *index)
{
    run *r = lock(d);
    while (r->waiting_count == 0 && !r->is_exhausted && !is_spoiled(r)) {
        pthread_mutex_unlock(&d->lock);
        ask(d, true);
        lock(d);
    }
    task next = {0};
    if (r->waiting_count > 0 && !is_spoiled(r)) {
        next = r->waiting[0];
        memmove(r->waiting, r->waiting + 1, (size_t)--r->waiting_count * sizeof next);
    }
    r->final_from[device] = next.batch ? d->stage_count : 0;
    unlock_changed(d);
    *index = next.index;
    return next.batch;
}

void nb_dispatcher_note_stage(nb_dispatcher *d, int device, int32_t stage)
{
    lock(d)->final_from[device] = stage;
    unlock_changed(d);
}

void nb_dispatcher_note_loss(nb_dispatcher *d, int32_t index, int64_t loss_sum, const char *fault)
{
    run *r = lock(d);
    if (fault) {
        r->result.fault = fault;
        r->result.faulty_index = index;
    } else if (!is_cancelled(r) && !nb_add_exactly(&r->result.loss_sum, &loss_sum, 1)) {
        r->failed = !nb_fail(&r->failure, "the sum of the losses overflowed");
    }
    unlock_changed(d);
}

void nb_dispatcher_note_failure(nb_dispatcher *d, const nb_error *err)
{
    run *r = lock(d);
    if (!r->failed)
        r->failure = *err;
    r->failed = true;
    unlock_changed(d);
}

/* -- For whoever reads the sum -- */

static bool is_final(const nb_dispatcher *d, int32_t stage)
{
    const run *r = &d->run;
    bool is_final = r->is_exhausted && r->waiting_count == 0;
    for (int i = 0; i < d->device_count; i++)
        is_final &= r->final_from[i] <= stage;
    return is_final;
}

static bool is_sound(const run *r, nb_error *err)
{
    if (r->failed) {
        *err = r->failure;
        return false;
    }
    if (is_cancelled(r))
        return nb_fail(err, "the run was cancelled");
    return !r->result.fault || nb_fail(err, "%s", r->result.fault);
}

bool nb_dispatcher_await_stage(nb_dispatcher *d, int32_t stage, bool *is_over, nb_error *err)
{
    const run *r = lock(d);
    while (!is_spoiled(r) && !is_final(d, stage))
        pthread_cond_wait(&d->changed, &d->lock);
    *is_over = !r->pulse;
    bool ok = is_sound(r, err);
    pthread_mutex_unlock(&d->lock);
    return ok;
}
