#include "sharing_simulator.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "server/coordinator/scheduler.h"

enum { BEAT_MS = 20, TICK_MS = 100, REPORT_MS = 240, TOKENS = 1000, STARVED_MS = 120000 };
#define NEVER INT64_MAX

typedef struct {
    const sharing_job *plan;
    enum { AWAITED, IN_STEP, UPDATING, ENDED } phase;
    int step;
    int64_t version; /* differs for each round of each job */
    int64_t updated_ms, counted_ms;
    bool counted[SHARING_MAX_MICRO_BATCHES];
} job;

/* A lease, as its worker knows it. */
typedef struct {
    uint64_t lease; /* 0 for none */
    job *job;
    int64_t version;
    uint32_t set[SHARING_MAX_MICRO_BATCHES];
    size_t size;
    int done_ms; /* of arithmetic, and then of the upload */
    bool is_cancelled;
} sum;

typedef struct {
    uint64_t id; /* 0 while it is absent */
    int64_t silent_until_ms;
    bool is_waiting;
    unsigned declined; /* a bit for each job */
    sum current, outbox[NB_MAX_UPLOADING_LEASES];
    struct {
        int64_t version, arrival_ms;
    } adapters[SHARING_MAX_JOBS];
} worker;

typedef struct {
    const sharing_scenario *scenario;
    nb_random random;
    sharing_result result;
    int64_t now_ms, last_version;
    uint64_t last_id;
    nb_scheduler *scheduler;
    job jobs[SHARING_MAX_JOBS];
    worker workers[SHARING_MAX_WORKERS];
} sim;

static int below(nb_random *random, int bound)
{
    return (int)nb_random_below(random, (uint64_t)bound);
}

static void require(sim *s, bool holds, const char *rule)
{
    if (!holds && !s->result.violation)
        s->result.violation = rule;
}

static uint64_t id_of(const sim *s, const job *j)
{
    return (uint64_t)(j - s->jobs) + 1;
}

static bool is_of(const sum *made, const job *j)
{
    return made->lease && !made->is_cancelled && made->job == j;
}

static bool holds_lease(const worker *w, const job *j)
{
    bool holds = is_of(&w->current, j);
    for (size_t i = 0; i < NB_COUNT(w->outbox); i++)
        holds |= is_of(&w->outbox[i], j);
    return holds;
}

/* -- The server's side -- */

static void want_adapter(const sim *s, worker *w, const job *j)
{
    if (w->adapters[j - s->jobs].version == j->version)
        return;
    w->adapters[j - s->jobs].version = j->version;
    w->adapters[j - s->jobs].arrival_ms = s->now_ms + j->plan->transfer_ms;
}

static void take_grant(sim *s, worker *w, job *j, const nb_action *action)
{
    require(s, j->phase == IN_STEP && !j->counted[action->micro_batch],
            "a counted micro-batch was granted");
    require(s, !(w->declined >> (j - s->jobs) & 1),
            "a worker was given a job that it had declined");
    if (action->lease != w->current.lease) {
        require(s, w->is_waiting, "a grant went to a worker that had not asked");
        require(s, !holds_lease(w, j), "a worker was given two leases in one job");
        w->is_waiting = false;
        w->current = (sum){.lease = action->lease, .job = j, .version = j->version};
        want_adapter(s, w, j);
    }
    w->current.set[w->current.size++] = action->micro_batch;
}

static void add_to_ledger(sim *s, job *j, const sum *sent)
{
    require(s, sent->job == j && sent->version == j->version, "a foreign sum was counted");
    for (size_t i = 0; i < sent->size; i++) {
        require(s, !j->counted[sent->set[i]], "a micro-batch was counted twice");
        j->counted[sent->set[i]] = true;
    }
    j->counted_ms = s->now_ms;
}

static void carry_out(sim *s, worker *w, const nb_action *action, const sum *sent)
{
    job *j = &s->jobs[action->job - 1];
    if (action->kind == NB_ACTION_GRANT) {
        take_grant(s, w, j, action);
    } else if (action->kind == NB_ACTION_FORETELL) {
        want_adapter(s, w, j);
    } else if (action->kind == NB_ACTION_CANCEL) {
        s->result.cancel_count++;
        w->current.is_cancelled |= w->current.lease == action->lease;
        for (size_t i = 0; i < NB_COUNT(w->outbox); i++)
            w->outbox[i].is_cancelled |= w->outbox[i].lease == action->lease;
    } else if (action->kind == NB_ACTION_ADD_TO_SUM) {
        NB_ASSERT(sent);
        add_to_ledger(s, j, sent);
    } else if (action->kind == NB_ACTION_APPLY_STEP) {
        for (int i = 0; i < j->plan->micro_batch_count; i++)
            require(s, j->counted[i], "a step was applied without one of its micro-batches");
        j->phase = UPDATING;
        j->step++;
        j->updated_ms = s->now_ms + j->plan->update_ms;
    } else {
        require(s, action->kind == NB_ACTION_REFUSE || action->kind == NB_ACTION_NOTE_TRIAL,
                "a sound micro-batch was blamed");
    }
}

/* `sent` goes with a contribution. */
static void send(sim *s, nb_fleet_event event, const sum *sent)
{
    nb_actions actions = nb_scheduler_handle(s->scheduler, &event, s->now_ms);
    for (size_t i = 0; i < actions.count; i++) {
        const nb_action *action = &actions.items[i];
        worker *w = s->workers;
        while (w < s->workers + s->scenario->worker_count && w->id != action->worker)
            w++;
        NB_ASSERT(w < s->workers + s->scenario->worker_count);
        carry_out(s, w, action, sent);
    }
}

static void tell_job(sim *s, const job *j, nb_fleet_event_kind kind)
{
    send(s, (nb_fleet_event){.kind = kind, .job = id_of(s, j)}, NULL);
}

static void start_step(sim *s, job *j)
{
    nb_task tasks[SHARING_MAX_MICRO_BATCHES];
    for (int i = 0; i < j->plan->micro_batch_count; i++) {
        tasks[i] = (nb_task){.token_count = TOKENS};
        j->counted[i] = false;
    }
    j->phase = IN_STEP;
    j->version = ++s->last_version;
    j->counted_ms = s->now_ms;
    nb_fleet_event event = {.kind = NB_EVENT_STEP_STARTED, .job = id_of(s, j)};
    event.step.tasks = tasks;
    event.step.task_count = (size_t)j->plan->micro_batch_count;
    send(s, event, NULL);
}

static void advance_job(sim *s, job *j)
{
    const sharing_job *plan = j->plan;
    if (j->phase == AWAITED && s->now_ms >= plan->submitted_ms) {
        nb_scheduler_add_job(s->scheduler, id_of(s, j), s->now_ms);
        start_step(s, j);
    }
    if (j->phase == AWAITED || j->phase == ENDED)
        return;
    bool is_stopped = plan->stopped_ms && s->now_ms >= plan->stopped_ms;
    if (is_stopped || (plan->step_count && j->step == plan->step_count)) {
        s->result.stop_count += is_stopped;
        tell_job(s, j, NB_EVENT_STEP_ABANDONED);
        nb_scheduler_remove_job(s->scheduler, id_of(s, j));
        j->phase = ENDED;
    } else if (j->phase == UPDATING && s->now_ms >= j->updated_ms) {
        start_step(s, j);
    } else if (j->phase == IN_STEP && s->now_ms % TICK_MS == 0) {
        tell_job(s, j, NB_EVENT_TICK);
    }
    require(s, s->now_ms - j->counted_ms < STARVED_MS, "a job starved");
}

/* -- The workers' side -- */

static void ask(sim *s, worker *w)
{
    nb_fleet_event event = {.kind = NB_EVENT_LEASE_WANTED, .worker = w->id};
    event.request.process = w->id;
    event.request.device_count = 1;
    for (size_t i = 0; i < NB_COUNT(w->outbox); i++)
        event.request.uploading[i] = w->outbox[i].lease;
    w->current.lease = 0;
    w->is_waiting = true;
    send(s, event, NULL);
}

static void report(sim *s, const worker *w, const sum *made, int64_t done_tokens)
{
    nb_fleet_event event = {.kind = NB_EVENT_PROGRESS, .worker = w->id};
    event.progress.lease = made->lease;
    event.progress.done_tokens = (uint64_t)done_tokens;
    if (s->now_ms % REPORT_MS == 0)
        send(s, event, NULL);
}

/* A cancelled sum is sent all the same, as if the news had come too late. */
static void upload(sim *s, const worker *w, sum *made)
{
    made->done_ms += BEAT_MS;
    report(s, w, made, 0);
    if (made->done_ms < made->job->plan->transfer_ms)
        return;
    const sum sent = *made;
    made->lease = 0;
    nb_fleet_event event = {.kind = NB_EVENT_CONTRIBUTION_ARRIVED, .worker = w->id};
    event.contribution.lease = sent.lease;
    event.contribution.micro_batches = sent.set;
    event.contribution.count = sent.size;
    event.contribution.upload_ms = sent.done_ms;
    send(s, event, &sent);
}

/* Unless the outbox is full. */
static void hand_in(sim *s, worker *w)
{
    for (size_t i = 0; i < NB_COUNT(w->outbox); i++) {
        if (!w->outbox[i].lease) {
            w->outbox[i] = w->current;
            w->outbox[i].done_ms = 0;
            ask(s, w);
            return;
        }
    }
}

static void compute(sim *s, worker *w)
{
    sum *made = &w->current;
    const sharing_job *plan = made->job->plan;
    ptrdiff_t index = made->job - s->jobs;
    if (plan->too_large_for >> (w - s->workers) & 1) {
        nb_fleet_event event = {
            .kind = NB_EVENT_WORKER_LEFT, .job = id_of(s, made->job), .worker = w->id};
        event.departure.draining = true;
        s->result.decline_count++;
        w->declined |= 1U << index;
        send(s, event, NULL);
        ask(s, w);
        return;
    }
    report(s, w, made, (int64_t)made->done_ms * TOKENS / plan->micro_batch_ms);
    if (s->now_ms < w->adapters[index].arrival_ms)
        return;
    if (made->done_ms < (int)made->size * plan->micro_batch_ms) {
        made->done_ms += BEAT_MS;
        s->result.device_ms[index] += BEAT_MS;
        nb_fleet_event event = {.kind = NB_EVENT_EXTENSION_WANTED, .worker = w->id};
        event.extension.lease = made->lease;
        if (made->done_ms >= (int)made->size * plan->micro_batch_ms)
            send(s, event, NULL);
    }
    if (made->done_ms >= (int)made->size * plan->micro_batch_ms)
        hand_in(s, w);
}

static void advance_worker(sim *s, worker *w)
{
    if (s->now_ms < w->silent_until_ms)
        return;
    if (!w->id) {
        w->id = ++s->last_id;
        send(s, (nb_fleet_event){.kind = NB_EVENT_WORKER_JOINED, .worker = w->id}, NULL);
        ask(s, w);
    }
    if (w->current.lease && w - s->workers >= s->scenario->worker_count - s->scenario->hung_count)
        return;
    for (size_t i = 0; i < NB_COUNT(w->outbox); i++)
        if (w->outbox[i].lease)
            upload(s, w, &w->outbox[i]);
    if (w->current.lease && w->current.is_cancelled)
        ask(s, w);
    if (w->current.lease)
        compute(s, w);
}

/* -- Faults -- */

static void restart_server(sim *s)
{
    nb_scheduler_free(s->scheduler);
    s->scheduler = nb_scheduler_new();
    for (worker *w = s->workers; w < s->workers + s->scenario->worker_count; w++)
        *w = (worker){.silent_until_ms = s->now_ms + below(&s->random, 1000)};
    for (job *j = s->jobs; j < s->jobs + s->scenario->job_count; j++)
        j->phase = j->phase == ENDED ? ENDED : AWAITED;
}

static void inject_fault(sim *s)
{
    worker *w = &s->workers[below(&s->random, s->scenario->worker_count)];
    job *j = &s->jobs[below(&s->random, s->scenario->job_count)];
    int kind = below(&s->random, 20);
    int64_t until_ms = s->now_ms + below(&s->random, 6000);
    if (kind == 0) {
        restart_server(s);
    } else if (kind < 3 && j->phase == IN_STEP) { /* a learner's call fails, and another comes */
        tell_job(s, j, NB_EVENT_STEP_ABANDONED);
        start_step(s, j);
    } else if (kind < 6 && w > s->workers) { /* its device hangs, while it stays connected */
        s->result.hang_count++;
        w->silent_until_ms = NEVER;
    } else if (kind < 13 && w->id) {
        send(s, (nb_fleet_event){.kind = NB_EVENT_WORKER_LEFT, .worker = w->id}, NULL);
        *w = (worker){.silent_until_ms = until_ms};
    } else {
        w->silent_until_ms = NB_MAX(w->silent_until_ms, until_ms);
    }
}

/* Where a job has a worker, its coordinator may rightly keep the rest for that one. */
static void check_for_idleness(sim *s, const job *j)
{
    bool has_worker = false, could_have = false;
    for (const worker *w = s->workers; w < s->workers + s->scenario->worker_count; w++) {
        has_worker |= holds_lease(w, j);
        could_have |= w->is_waiting && !(w->declined >> (j - s->jobs) & 1);
    }
    require(s, j->phase != IN_STEP || has_worker || !could_have, "a worker was idle beside work");
}

sharing_result sharing_run(const sharing_scenario *scenario)
{
    sim *s = nb_alloc(1, sizeof *s);
    s->scenario = scenario;
    s->random = nb_random_start(scenario->seed, NB_RANDOM_SYNTHETIC, 0);
    s->scheduler = nb_scheduler_new();
    for (int i = 0; i < scenario->job_count; i++)
        s->jobs[i].plan = &scenario->jobs[i];
    int faults_left = scenario->fault_count;
    for (bool goes_on = true; goes_on && !s->result.violation; s->now_ms += BEAT_MS) {
        if (faults_left > 0 && below(&s->random, scenario->fault_gap_ms) < BEAT_MS) {
            inject_fault(s);
            faults_left--;
        }
        goes_on = s->now_ms < scenario->duration_ms;
        for (job *j = s->jobs; j < s->jobs + scenario->job_count; j++) {
            advance_job(s, j);
            goes_on |= j->plan->step_count && j->phase != ENDED;
        }
        for (int i = 0; i < scenario->worker_count; i++)
            advance_worker(s, &s->workers[i]);
        /* After deaths, a micro-batch may rightly be kept for the longest-lived worker. */
        for (int i = 0; scenario->fault_count == 0 && i < scenario->job_count; i++)
            check_for_idleness(s, &s->jobs[i]);
    }
    sharing_result result = s->result;
    result.elapsed_ms = s->now_ms;
    nb_scheduler_free(s->scheduler);
    free(s);
    return result;
}

sharing_scenario sharing_random_scenario(uint64_t seed)
{
    nb_random random = nb_random_start(seed, NB_RANDOM_SHUFFLE, 2);
    sharing_scenario scenario = {.seed = seed};
    scenario.job_count = 2 + below(&random, SHARING_MAX_JOBS - 1);
    scenario.worker_count = 1 + below(&random, SHARING_MAX_WORKERS);
    scenario.fault_gap_ms = 100 + below(&random, 3000);
    scenario.fault_count = below(&random, 4) ? below(&random, 20) : 0;
    for (int i = 0; i < scenario.job_count; i++) {
        sharing_job *j = &scenario.jobs[i];
        j->step_count = i == 0 || below(&random, 2) ? 1 + below(&random, 4) : 0;
        j->micro_batch_count = 1 + below(&random, j->step_count ? 12 : SHARING_MAX_MICRO_BATCHES);
        j->micro_batch_ms = BEAT_MS * (1 + below(&random, 30));
        j->update_ms = below(&random, 200);
        j->transfer_ms = below(&random, 300);
        j->submitted_ms = below(&random, 2) ? 0 : below(&random, 10000);
        j->stopped_ms = below(&random, 5) ? 0 : j->submitted_ms + 1 + below(&random, 10000);
        /* The first worker takes every job, and never hangs. */
        j->too_large_for = below(&random, 3) ? 0 : 2 * (unsigned)below(&random, 128);
    }
    return scenario;
}
