#include "server/coordinator/scheduler.h"

#include <stdlib.h>

#include "base/buffer.h"
#include "base/memory.h"

enum {
    LEASE_BITS = 40, /* above them, a lease's number tells its job */
    /* A worker has fetched the adapter of the job that was foretold, so that one goes first unless
     * another is this far behind. */
    HEAD_START_MS = 5000,
    /* A job keeps this much of its claim between steps. With less than the head start, jobs of
     * short steps would always lose to one whose work is never out. */
    KEPT_CLAIM_MS = 2 * HEAD_START_MS,
};

typedef struct {
    uint64_t id, serial;
    nb_coordinator *coordinator;
    int64_t served_ms; /* device time */
} job;

typedef struct {
    nb_fleet_event request; /* its latest, or else its joining */
    bool is_asking;
    uint64_t current, next; /* jobs, or 0: that it computes for, and that it was foretold */
    int64_t charged_ms;
} worker;

struct nb_scheduler {
    int64_t now_ms;
    nb_buffer actions;
    job jobs[NB_MAX_RUNNING_JOBS];
    int job_count;
    uint64_t next_serial;
    worker *workers;
    size_t worker_count;
    /* It trails the job that has been served most. A new step starts from no less, so a job that
     * was long idle cannot shut the others out. */
    int64_t floor_ms;
};

nb_scheduler *nb_scheduler_new(void)
{
    return nb_alloc(1, sizeof(nb_scheduler));
}

void nb_scheduler_free(nb_scheduler *scheduler)
{
    if (!scheduler)
        return;
    for (int i = 0; i < scheduler->job_count; i++)
        nb_coordinator_free(scheduler->jobs[i].coordinator);
    free(scheduler->workers);
    nb_buffer_free(&scheduler->actions);
    free(scheduler);
}

static job *find_job(const nb_scheduler *s, uint64_t id)
{
    for (int i = 0; i < s->job_count; i++)
        if (s->jobs[i].id == id)
            return (job *)&s->jobs[i];
    return NULL;
}

static job *job_of_lease(nb_scheduler *s, uint64_t lease)
{
    for (int i = 0; i < s->job_count; i++)
        if (s->jobs[i].serial == lease >> LEASE_BITS)
            return &s->jobs[i];
    return NULL;
}

static worker *find_worker(const nb_scheduler *s, uint64_t id)
{
    for (size_t i = 0; i < s->worker_count; i++)
        if (s->workers[i].request.worker == id)
            return &s->workers[i];
    return NULL;
}

static uint64_t lease_in(const job *j, const worker *w)
{
    return nb_coordinator_lease_of(j->coordinator, w->request.worker);
}

static bool serves(const job *j, const worker *w)
{
    return nb_coordinator_has_worker(j->coordinator, w->request.worker);
}

static bool may_lease(const job *j, const worker *w)
{
    return serves(j, w) && !lease_in(j, w);
}

static int64_t device_count_of(const worker *w)
{
    return NB_MIN(NB_MAX(w->request.request.device_count, 1), 1024);
}

/* -- Turns -- */

/* At a sign of life. A job pays nothing for a stall, or else a hung worker would keep it from ever
 * getting another. */
static void charge(nb_scheduler *s, worker *w)
{
    job *j = find_job(s, w->current);
    if (j)
        j->served_ms += NB_MIN(s->now_ms - w->charged_ms, NB_STALL_MS) * device_count_of(w);
    w->charged_ms = s->now_ms;
}

/* A coordinator decides nothing at this event. */
static void tell_of_absence(const nb_scheduler *s, const job *j, const worker *w)
{
    nb_fleet_event event = w->request;
    event.kind = NB_EVENT_BUSY_ELSEWHERE;
    if (j->id != w->current && serves(j, w))
        nb_coordinator_handle(j->coordinator, &event, s->now_ms);
}

static int count_awaiting(const nb_scheduler *s, const job *j)
{
    int count = 0;
    for (size_t i = 0; i < s->worker_count; i++)
        count += s->workers[i].next == j->id;
    return count;
}

/* It holds no work back for the worker, so a wrong guess costs only a download. */
static void foretell(nb_scheduler *s, worker *w)
{
    const job *current = find_job(s, w->current), *best = find_job(s, w->next);
    if (!current || !lease_in(current, w) ||
        (best && nb_coordinator_queued_count(best->coordinator) > 0))
        return;
    best = NULL;
    w->next = 0;
    for (const job *j = s->jobs; j < s->jobs + s->job_count; j++)
        if ((!best || j->served_ms < best->served_ms) && may_lease(j, w) &&
            (int64_t)nb_coordinator_queued_count(j->coordinator) > count_awaiting(s, j))
            best = j;
    if (!best)
        return;
    w->next = best->id;
    nb_action action = {.kind = NB_ACTION_FORETELL, .job = best->id, .worker = w->request.worker};
    nb_buffer_append(&s->actions, &action, sizeof action);
}

static void begin_turn(nb_scheduler *s, worker *w, const job *j)
{
    w->is_asking = false;
    w->current = j->id;
    w->next = 0;
    w->charged_ms = s->now_ms;
    s->floor_ms = NB_MAX(s->floor_ms, j->served_ms - KEPT_CLAIM_MS * device_count_of(w));
    for (int i = 0; i < s->job_count; i++)
        tell_of_absence(s, &s->jobs[i], w);
    foretell(s, w);
}

/* Gives a job's coordinator an event, and follows what it decides. */
static void forward(nb_scheduler *s, job *j, const nb_fleet_event *event)
{
    nb_actions decided = nb_coordinator_handle(j->coordinator, event, s->now_ms);
    for (size_t i = 0; i < decided.count; i++) {
        nb_action action = decided.items[i];
        action.job = j->id;
        nb_buffer_append(&s->actions, &action, sizeof action);
        bool extends =
            event->kind == NB_EVENT_EXTENSION_WANTED && event->extension.lease == action.lease;
        if (action.kind == NB_ACTION_GRANT && !extends)
            begin_turn(s, find_worker(s, action.worker), j);
    }
}

static void offer_to(nb_scheduler *s, job *j, worker *w)
{
    if (w && w->is_asking && may_lease(j, w))
        forward(s, j, &w->request);
}

static int64_t claim_ms(const job *j, const worker *w)
{
    return j->served_ms - (j->id == w->next ? HEAD_START_MS * device_count_of(w) : 0);
}

/* Unless one has work for it now, it then waits in all of them. */
static void offer_to_all(nb_scheduler *s, worker *w)
{
    bool is_offered[NB_MAX_RUNNING_JOBS] = {0};
    for (int left = s->job_count; left > 0 && w->is_asking; left--) {
        int first = -1;
        for (int i = 0; i < s->job_count; i++)
            if (!is_offered[i] &&
                (first < 0 || claim_ms(&s->jobs[i], w) < claim_ms(&s->jobs[first], w)))
                first = i;
        is_offered[first] = true;
        offer_to(s, &s->jobs[first], w);
    }
}

/* -- Events of the whole fleet -- */

static bool is_uploading(const job *j, const worker *w)
{
    uint64_t lease = lease_in(j, w);
    for (int i = 0; lease && i < NB_MAX_UPLOADING_LEASES; i++)
        if (w->request.request.uploading[i] == lease)
            return true;
    return false;
}

static void withdraw_from(nb_scheduler *s, job *j, const worker *w)
{
    forward(s, j,
            &(nb_fleet_event){.kind = NB_EVENT_REQUEST_WITHDRAWN, .worker = w->request.worker});
}

static void on_joined(nb_scheduler *s, const nb_fleet_event *event)
{
    s->workers = nb_realloc(s->workers, s->worker_count + 1, sizeof *s->workers);
    s->workers[s->worker_count++] = (worker){.request = *event};
    for (int i = 0; i < s->job_count; i++)
        forward(s, &s->jobs[i], event);
}

static void on_asking(nb_scheduler *s, worker *w, const nb_fleet_event *event)
{
    charge(s, w);
    w->current = 0;
    w->request = *event;
    w->is_asking = event->kind == NB_EVENT_LEASE_WANTED;
    for (job *j = s->jobs; j < s->jobs + s->job_count; j++)
        if (!is_uploading(j, w) && (lease_in(j, w) || !w->is_asking))
            withdraw_from(s, j, w);
    offer_to_all(s, w);
}

/* A sum that was only being uploaded has not killed it. */
static void leave(nb_scheduler *s, job *j, const worker *w, const nb_fleet_event *event)
{
    if (is_uploading(j, w))
        withdraw_from(s, j, w);
    forward(s, j, event);
}

static void on_left(nb_scheduler *s, worker *w, const nb_fleet_event *event)
{
    charge(s, w);
    for (job *j = s->jobs; j < s->jobs + s->job_count; j++)
        if (!event->job || event->job == j->id)
            leave(s, j, w, event);
    if (!event->job)
        *w = s->workers[--s->worker_count];
}

/* -- Events of one job -- */

/* The other jobs must not take it for stalled. */
static void note_progress(nb_scheduler *s, worker *w)
{
    charge(s, w);
    for (int i = 0; i < s->job_count; i++)
        tell_of_absence(s, &s->jobs[i], w);
}

static void begin_step(nb_scheduler *s, job *j)
{
    j->served_ms = NB_MAX(j->served_ms, s->floor_ms);
    for (size_t i = 0; i < s->worker_count; i++)
        if (s->workers[i].next == j->id)
            s->workers[i].next = 0;
}

static void on_job_event(nb_scheduler *s, job *j, const nb_fleet_event *event)
{
    if (event->kind == NB_EVENT_STEP_STARTED)
        begin_step(s, j);
    forward(s, j, event);

    /* Whoever was kept out of the job by a lease that has now ended. */
    for (size_t i = 0, count = s->actions.size / sizeof(nb_action); i < count; i++) {
        nb_action action = ((const nb_action *)s->actions.data)[i];
        if (action.kind == NB_ACTION_CANCEL)
            offer_to(s, j, find_worker(s, action.worker));
    }
    worker *sender = find_worker(s, event->worker);
    offer_to(s, j, sender);
    if (sender && event->kind == NB_EVENT_PROGRESS && sender->current == j->id)
        note_progress(s, sender);
    for (size_t i = 0; !sender && i < s->worker_count; i++)
        foretell(s, &s->workers[i]);
}

static job *job_of(nb_scheduler *s, const nb_fleet_event *event)
{
    switch (event->kind) {
    case NB_EVENT_EXTENSION_WANTED:
        return job_of_lease(s, event->extension.lease);
    case NB_EVENT_PROGRESS:
        return job_of_lease(s, event->progress.lease);
    case NB_EVENT_CONTRIBUTION_ARRIVED:
        return job_of_lease(s, event->contribution.lease);
    case NB_EVENT_MICRO_BATCH_FAILED:
        return job_of_lease(s, event->failure.lease);
    default:
        return find_job(s, event->job);
    }
}

nb_actions nb_scheduler_handle(nb_scheduler *scheduler, const nb_fleet_event *event, int64_t now_ms)
{
    nb_scheduler *s = scheduler;
    s->now_ms = now_ms;
    nb_buffer_truncate(&s->actions, 0);
    worker *w = find_worker(s, event->worker);
    job *j = job_of(s, event);
    bool asks = event->kind == NB_EVENT_LEASE_WANTED || event->kind == NB_EVENT_REQUEST_WITHDRAWN;
    if (event->kind == NB_EVENT_WORKER_JOINED)
        on_joined(s, event);
    else if (w && asks)
        on_asking(s, w, event);
    else if (w && event->kind == NB_EVENT_WORKER_LEFT)
        on_left(s, w, event);
    else if (j && (w || !event->worker))
        on_job_event(s, j, event);
    return (nb_actions){.items = (const nb_action *)s->actions.data,
                        .count = s->actions.size / sizeof(nb_action)};
}

/* -- Jobs -- */

void nb_scheduler_add_job(nb_scheduler *scheduler, uint64_t job_id, int64_t now_ms)
{
    nb_scheduler *s = scheduler;
    NB_ASSERT(s->job_count < NB_MAX_RUNNING_JOBS);
    s->now_ms = now_ms;
    job *j = &s->jobs[s->job_count++];
    *j = (job){.id = job_id,
               .serial = s->next_serial++ % (UINT64_C(1) << (64 - LEASE_BITS)),
               .served_ms = s->floor_ms};
    j->coordinator = nb_coordinator_new(j->serial << LEASE_BITS);
    for (size_t i = 0; i < s->worker_count; i++) {
        worker *w = &s->workers[i];
        nb_fleet_event joined = {.kind = NB_EVENT_WORKER_JOINED, .worker = w->request.worker};
        nb_coordinator_handle(j->coordinator, &joined, now_ms);
        if (w->request.kind == NB_EVENT_LEASE_WANTED)
            tell_of_absence(s, j, w);
        offer_to(s, j, w);
    }
}

void nb_scheduler_remove_job(nb_scheduler *scheduler, uint64_t job_id)
{
    job *j = find_job(scheduler, job_id);
    nb_coordinator_free(j->coordinator);
    *j = scheduler->jobs[--scheduler->job_count];
}

uint64_t nb_scheduler_lease_of(const nb_scheduler *scheduler, uint64_t job_id, uint64_t worker_id)
{
    uint64_t lease = 0;
    for (const job *j = scheduler->jobs; !lease && j < scheduler->jobs + scheduler->job_count; j++)
        if (!job_id || j->id == job_id)
            lease = nb_coordinator_lease_of(j->coordinator, worker_id);
    return lease;
}

bool nb_scheduler_serves(const nb_scheduler *scheduler, uint64_t job_id, uint64_t worker_id)
{
    const job *j = find_job(scheduler, job_id);
    return !j || nb_coordinator_has_worker(j->coordinator, worker_id);
}
