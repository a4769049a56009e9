#include "server/coordinator.h"

#include <stdlib.h>

#include "base/buffer.h"
#include "base/memory.h"

/* A sum cannot be taken apart, so a worker's death loses all of it. Workers that live shorter than
 * a step would then never finish one: a sum stops growing at this age. */
enum { SUM_AGE_LIMIT_MS = 2000 };

/* A micro-batch's owner is one of these, or a lease. Lease numbers are never used twice, so a
 * lease also stands for its step. */
enum { QUEUED, COUNTED, FIRST_LEASE };

typedef struct {
    uint64_t id;
    uint64_t lease; /* 0 without one */
    int64_t lease_opened_ms;
    bool waiting;
} worker;

struct nb_coordinator {
    uint64_t *owners; /* [micro_batch_count] */
    size_t micro_batch_count, counted_count;
    size_t first_queued; /* no micro-batch before this one is queued */

    worker *workers;
    size_t worker_count;
    uint64_t next_lease;
    int64_t upload_ms; /* a running mean, for one contribution */

    nb_buffer actions;
};

nb_coordinator *nb_coordinator_new(void)
{
    nb_coordinator *c = nb_alloc(1, sizeof *c);
    c->next_lease = FIRST_LEASE;
    return c;
}

void nb_coordinator_free(nb_coordinator *coordinator)
{
    if (!coordinator)
        return;
    free(coordinator->owners);
    free(coordinator->workers);
    nb_buffer_free(&coordinator->actions);
    free(coordinator);
}

static void emit(nb_coordinator *c, nb_action action)
{
    nb_buffer_append(&c->actions, &action, sizeof action);
}

static worker *find_worker(const nb_coordinator *c, uint64_t id)
{
    for (size_t i = 0; i < c->worker_count; i++)
        if (c->workers[i].id == id)
            return &c->workers[i];
    return NULL;
}

/* The event's worker, if it holds the lease that the event names. */
static worker *find_holder(const nb_coordinator *c, const nb_event *event)
{
    worker *w = find_worker(c, event->worker);
    return w && w->lease && w->lease == event->lease ? w : NULL;
}

static bool holds(const nb_coordinator *c, const worker *w, uint32_t micro_batch)
{
    return micro_batch < c->micro_batch_count && c->owners[micro_batch] == w->lease;
}

static bool has_queued(nb_coordinator *c)
{
    while (c->first_queued < c->micro_batch_count && c->owners[c->first_queued] != QUEUED)
        c->first_queued++;
    return c->first_queued < c->micro_batch_count;
}

/* In index order, which is largest first, so that a step ends on small pieces. */
static void grant_first_queued(nb_coordinator *c, const worker *w)
{
    c->owners[c->first_queued] = w->lease;
    emit(c, (nb_action){NB_ACTION_GRANT, w->id, w->lease, (uint32_t)c->first_queued});
}

static void serve_waiting_workers(nb_coordinator *c, int64_t now_ms)
{
    for (size_t i = 0; i < c->worker_count && has_queued(c); i++) {
        worker *w = &c->workers[i];
        if (w->waiting) {
            *w = (worker){.id = w->id, .lease = c->next_lease++, .lease_opened_ms = now_ms};
            grant_first_queued(c, w);
        }
    }
}

/* Whatever the lease still holds goes back to the queue. */
static void close_lease(nb_coordinator *c, worker *w)
{
    for (uint32_t i = 0; w->lease && i < c->micro_batch_count; i++) {
        if (holds(c, w, i)) {
            c->owners[i] = QUEUED;
            c->first_queued = NB_MIN(c->first_queued, i);
        }
    }
    w->lease = 0;
}

static void on_step_started(nb_coordinator *c, const nb_event *event)
{
    NB_ASSERT(c->counted_count == c->micro_batch_count && event->micro_batch_count > 0);
    free(c->owners);
    c->owners = nb_alloc(event->micro_batch_count, sizeof *c->owners);
    c->micro_batch_count = event->micro_batch_count;
    c->counted_count = c->first_queued = 0;
}

static void on_lease_wanted(nb_coordinator *c, const nb_event *event)
{
    worker *w = find_worker(c, event->worker);
    if (!w) {
        c->workers = nb_realloc(c->workers, c->worker_count + 1, sizeof *c->workers);
        w = &c->workers[c->worker_count++];
        *w = (worker){.id = event->worker};
    }
    close_lease(c, w);
    w->waiting = true;
}

/* On a slow link sums may grow older, so that uploads take at most half of its time. */
static int64_t sum_age_limit_ms(const nb_coordinator *c)
{
    return NB_MAX(SUM_AGE_LIMIT_MS, 2 * c->upload_ms * (int64_t)c->worker_count);
}

static void on_extension_wanted(nb_coordinator *c, const nb_event *event, int64_t now_ms)
{
    const worker *w = find_holder(c, event);
    if (w && has_queued(c) && now_ms - w->lease_opened_ms < sum_age_limit_ms(c))
        grant_first_queued(c, w);
    else
        emit(c, (nb_action){.kind = NB_ACTION_REFUSE, .worker = event->worker});
}

/* All or nothing: one micro-batch that is foreign or repeated spoils the whole sum. */
static bool count_micro_batches(nb_coordinator *c, const worker *w, const nb_event *event)
{
    size_t marked = 0;
    while (marked < event->micro_batch_count && holds(c, w, event->micro_batches[marked]))
        c->owners[event->micro_batches[marked++]] = COUNTED;
    if (marked == event->micro_batch_count) {
        c->counted_count += marked;
        return marked > 0;
    }
    while (marked > 0)
        c->owners[event->micro_batches[--marked]] = w->lease;
    return false;
}

static void on_contribution_arrived(nb_coordinator *c, const nb_event *event)
{
    worker *w = find_holder(c, event);
    if (!w)
        return;
    if (count_micro_batches(c, w, event)) {
        c->upload_ms = c->upload_ms ? (3 * c->upload_ms + event->upload_ms) / 4 : event->upload_ms;
        emit(c, (nb_action){.kind = NB_ACTION_ADD_TO_SUM, .worker = w->id});
        if (c->counted_count == c->micro_batch_count)
            emit(c, (nb_action){.kind = NB_ACTION_APPLY_STEP});
    }
    close_lease(c, w);
}

/* The lease stays open, so that the micro-batch goes to nobody else. */
static void on_micro_batch_failed(nb_coordinator *c, const nb_event *event)
{
    const worker *w = find_holder(c, event);
    if (w && holds(c, w, event->micro_batches[0]))
        emit(c, (nb_action){NB_ACTION_STOP_JOB, w->id, w->lease, event->micro_batches[0]});
}

static void on_worker_left(nb_coordinator *c, const nb_event *event)
{
    worker *w = find_worker(c, event->worker);
    if (!w)
        return;
    close_lease(c, w);
    *w = c->workers[--c->worker_count];
}

nb_actions nb_coordinator_handle(nb_coordinator *coordinator, const nb_event *event, int64_t now_ms)
{
    nb_buffer_truncate(&coordinator->actions, 0);
    switch (event->kind) {
    case NB_EVENT_STEP_STARTED:
        on_step_started(coordinator, event);
        break;
    case NB_EVENT_LEASE_WANTED:
        on_lease_wanted(coordinator, event);
        break;
    case NB_EVENT_EXTENSION_WANTED:
        on_extension_wanted(coordinator, event, now_ms);
        break;
    case NB_EVENT_CONTRIBUTION_ARRIVED:
        on_contribution_arrived(coordinator, event);
        break;
    case NB_EVENT_MICRO_BATCH_FAILED:
        on_micro_batch_failed(coordinator, event);
        break;
    case NB_EVENT_WORKER_LEFT:
        on_worker_left(coordinator, event);
        break;
    }
    serve_waiting_workers(coordinator, now_ms);
    return (nb_actions){.items = (const nb_action *)coordinator->actions.data,
                        .count = coordinator->actions.size / sizeof(nb_action)};
}

bool nb_coordinator_has_lease(const nb_coordinator *coordinator, uint64_t worker_id)
{
    const worker *w = find_worker(coordinator, worker_id);
    return w && w->lease;
}
