#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "server/coordinator/state.h"

nb_coordinator *nb_coordinator_new(uint64_t last_lease)
{
    nb_coordinator *coordinator = nb_alloc(1, sizeof *coordinator);
    coordinator->last_lease = last_lease;
    return coordinator;
}

void nb_coordinator_free(nb_coordinator *coordinator)
{
    if (!coordinator)
        return;
    free(coordinator->tasks);
    free(coordinator->workers);
    nb_buffer_free(&coordinator->actions);
    free(coordinator);
}

static void emit(nb_coordinator *c, nb_action_kind kind, const nb_worker_state *w, uint32_t task)
{
    nb_action action = {.kind = kind, .worker = w->id, .lease = w->lease, .micro_batch = task};
    nb_buffer_append(&c->actions, &action, sizeof action);
}

static nb_worker_state *find_worker(const nb_coordinator *c, uint64_t id)
{
    for (size_t i = 0; i < c->worker_count; i++)
        if (c->workers[i].id == id)
            return &c->workers[i];
    return NULL;
}

/* The worker, if it holds that lease. */
static nb_worker_state *find_holder(const nb_coordinator *c, uint64_t id, uint64_t lease)
{
    nb_worker_state *w = find_worker(c, id);
    return w && w->lease && w->lease == lease ? w : NULL;
}

static bool holds(const nb_coordinator *c, const nb_worker_state *w, uint32_t task)
{
    return task < c->task_count && c->tasks[task].state == NB_LEASED &&
           c->tasks[task].first == w->first;
}

/* Whether a micro-batch must be the only one of its set, so that what happens is its own doing. */
static bool must_be_alone(const nb_task_state *task)
{
    return task->task.audited || task->failed_on || nb_deaths_suspect(task);
}

static bool may_take(const nb_coordinator *c, const nb_worker_state *w, const nb_task_state *task)
{
    if (nb_deaths_need_eldest(c, task))
        return w == nb_trust_eldest(c, task) && nb_deaths_allow(c, w, task);
    return nb_trust_allows(c, w, task);
}

/* -- Sets and leases -- */

static void enqueue(nb_coordinator *c, uint32_t task)
{
    c->tasks[task].state = NB_QUEUED;
    c->queued_count++;
    c->queued_tokens += c->tasks[task].task.token_count;
    c->first_queued = NB_MIN(c->first_queued, task);
}

/* Moves a micro-batch from the queue into the set `first`, which it may be the start of. */
static void add_to_set(nb_coordinator *c, uint32_t first, uint32_t task)
{
    nb_task_state *t = &c->tasks[task];
    nb_set *set = &c->tasks[first].set;
    if (first == task)
        *set = (nb_set){.sealed = must_be_alone(t)};
    else
        c->tasks[set->last].next = task;
    set->last = task;
    set->size++;
    set->token_count += t->task.token_count;

    t->state = NB_LEASED;
    t->first = first;
    t->next = NB_NO_TASK;
    c->queued_count--;
    c->queued_tokens -= t->task.token_count;
}

static void grant(nb_coordinator *c, nb_worker_state *w, uint32_t task)
{
    nb_pace_note_grant(c, w, task);
    w->cursor = task;
    emit(c, NB_ACTION_GRANT, w, task);
}

static void open_lease(nb_coordinator *c, nb_worker_state *w, uint32_t first)
{
    nb_set *set = &c->tasks[first].set;
    set->sealed |= ++set->holder_count > 1;
    w->waiting = false;
    w->lease = ++c->last_lease;
    w->first = first;
    w->granted_count = 0;
    w->granted_tokens = w->done_tokens = 0;
    w->opened_ms = w->due_ms = c->now_ms;
    grant(c, w, first);
}

/* With its last holder gone, what is not counted of a set goes back to the queue. */
static void close_lease(nb_coordinator *c, nb_worker_state *w)
{
    if (!w->lease)
        return;
    w->lease = 0;
    if (--c->tasks[w->first].set.holder_count > 0)
        return;
    for (uint32_t task = w->first; task != NB_NO_TASK; task = c->tasks[task].next)
        if (c->tasks[task].state == NB_LEASED)
            enqueue(c, task);
}

static void cancel_twins(nb_coordinator *c, const nb_worker_state *winner)
{
    for (size_t i = 0; c->tasks[winner->first].set.holder_count > 1; i++) {
        nb_worker_state *w = &c->workers[i];
        if (w != winner && w->lease && w->first == winner->first) {
            emit(c, NB_ACTION_CANCEL, w, w->first);
            nb_pace_note_end(c, w, false);
            close_lease(c, w);
        }
    }
}

static void forget_worker(nb_coordinator *c, nb_worker_state *w)
{
    close_lease(c, w);
    *w = c->workers[--c->worker_count];
}

/* -- Choosing work -- */

/* In index order, which is largest first, so that a step ends on small pieces. Micro-batches that
 * workers have died on come last. NB_NO_TASK if there is none that this worker should take. */
static uint32_t choose_queued(nb_coordinator *c, const nb_worker_state *w)
{
    if (c->queued_count == 0)
        return NB_NO_TASK;
    while (c->tasks[c->first_queued].state != NB_QUEUED)
        c->first_queued++;

    uint32_t best = NB_NO_TASK;
    for (uint32_t task = c->first_queued; task < c->task_count; task++) {
        const nb_task_state *t = &c->tasks[task];
        if (t->state != NB_QUEUED || (w->lease && must_be_alone(t)) || !may_take(c, w, t))
            continue;
        /* Perhaps nobody else may take it, so this worker's speed is beside the point. */
        if (nb_trust_restricts(t))
            return task;
        if (best == NB_NO_TASK || t->suspicion.death_count < c->tasks[best].suspicion.death_count)
            best = task;
        if (t->suspicion.death_count == 0 && !t->task.audited)
            break;
    }
    if (best == NB_NO_TASK || nb_deaths_need_eldest(c, &c->tasks[best]))
        return best;
    return nb_pace_others_are_sooner(c, w, best) ? NB_NO_TASK : best;
}

/* How long a set's quickest holder still needs. */
static double set_remaining_ms(const nb_coordinator *c, const nb_worker_state *holder)
{
    double remaining_ms = nb_pace_remaining_ms(c, holder);
    for (size_t i = 0; c->tasks[holder->first].set.holder_count > 1 && i < c->worker_count; i++)
        if (c->workers[i].lease && c->workers[i].first == holder->first)
            remaining_ms = fmin(remaining_ms, nb_pace_remaining_ms(c, &c->workers[i]));
    return remaining_ms;
}

static bool may_copy(const nb_coordinator *c, const nb_worker_state *w, uint32_t first)
{
    for (uint32_t task = first; task != NB_NO_TASK; task = c->tasks[task].next)
        if (!may_take(c, w, &c->tasks[task]))
            return false;
    return true;
}

/* Gives the set to the quickest idle worker, if that one would finish it clearly sooner. */
static bool copy_if_sooner(nb_coordinator *c, const nb_worker_state *holder, double remaining_ms)
{
    const nb_set *set = &c->tasks[holder->first].set;
    nb_worker_state *quickest = NULL;
    for (size_t i = 0; i < c->worker_count; i++) {
        nb_worker_state *w = &c->workers[i];
        if (w->waiting && (!quickest || w->ms_per_token < quickest->ms_per_token) &&
            nb_pace_copy_is_sooner(c, w, set, remaining_ms) && may_copy(c, w, holder->first))
            quickest = w;
    }
    if (quickest)
        open_lease(c, quickest, holder->first);
    return quickest != NULL;
}

static void serve_waiting_workers(nb_coordinator *c)
{
    for (size_t i = 0; c->queued_count > 0 && i < c->worker_count; i++) {
        nb_worker_state *w = &c->workers[i];
        uint32_t task = w->waiting ? choose_queued(c, w) : NB_NO_TASK;
        if (task != NB_NO_TASK) {
            add_to_set(c, task, task);
            open_lease(c, w, task);
        }
    }
}

static void copy_for_stragglers(nb_coordinator *c, bool only_stalled)
{
    for (size_t i = 0; i < c->worker_count; i++) {
        const nb_worker_state *holder = &c->workers[i];
        if (!holder->lease || (only_stalled && !nb_pace_is_stalled(c, holder)))
            continue;
        /* When all of a set's holders have stalled, their number doubles: idle workers may be cut
         * off too, and trying them one by one would take long. */
        double remaining_ms = set_remaining_ms(c, holder);
        int copies = isinf(remaining_ms) ? c->tasks[holder->first].set.holder_count
                                         : !only_stalled && c->queued_count == 0;
        while (copies > 0 && copy_if_sooner(c, holder, remaining_ms))
            copies--;
    }
}

/* -- Events -- */

static void on_step_started(nb_coordinator *c, const nb_fleet_event *event)
{
    NB_ASSERT(c->counted_count == c->task_count && event->step.task_count > 0);
    free(c->tasks);
    c->tasks = nb_alloc(event->step.task_count, sizeof *c->tasks);
    c->task_count = (uint32_t)event->step.task_count;
    c->counted_count = 0;
    c->work = event->step.work;
    for (uint32_t task = 0; task < c->task_count; task++) {
        c->tasks[task].task = event->step.tasks[task];
        enqueue(c, task);
    }
}

static void on_step_abandoned(nb_coordinator *c, const nb_fleet_event *event)
{
    (void)event;
    for (size_t i = 0; i < c->worker_count; i++) {
        nb_worker_state *w = &c->workers[i];
        if (w->lease)
            emit(c, NB_ACTION_CANCEL, w, w->first);
        w->lease = 0;
    }
    c->task_count = c->counted_count = c->queued_count = 0;
    c->queued_tokens = 0;
}

static nb_worker_state *enlist(nb_coordinator *c, uint64_t id)
{
    nb_worker_state *w = find_worker(c, id);
    if (w)
        return w;
    c->workers = nb_realloc(c->workers, c->worker_count + 1, sizeof *c->workers);
    w = &c->workers[c->worker_count++];
    *w = (nb_worker_state){.id = id, .rank = ++c->last_rank, .loading = true};
    return w;
}

static void on_worker_joined(nb_coordinator *c, const nb_fleet_event *event)
{
    enlist(c, event->worker);
}

static nb_worker_state *enlist_as_ready(nb_coordinator *c, const nb_fleet_event *event)
{
    nb_worker_state *w = enlist(c, event->worker);
    if (w->loading) {
        w->loading = false;
        w->ready_ms = c->now_ms;
        w->process = event->request.process;
        w->device_kind = event->request.device_kind;
        w->device_count = NB_MAX(event->request.device_count, 1);
    }
    return w;
}

static void on_lease_wanted(nb_coordinator *c, const nb_fleet_event *event)
{
    nb_worker_state *w = enlist_as_ready(c, event);
    close_lease(c, w);
    w->waiting = true;
    w->elsewhere = false;
}

/* A lease that it is still uploading must show progress of its own. */
static void on_busy_elsewhere(nb_coordinator *c, const nb_fleet_event *event)
{
    nb_worker_state *w = enlist_as_ready(c, event);
    w->waiting = false;
    w->elsewhere = true;
    if (!w->lease)
        w->active_ms = c->now_ms;
}

/* It stays listed, so that it keeps its rank, and its death is seen if that is what follows. */
static void on_request_withdrawn(nb_coordinator *c, const nb_fleet_event *event)
{
    nb_worker_state *w = find_worker(c, event->worker);
    if (!w)
        return;
    close_lease(c, w);
    w->waiting = false;
    w->active_ms = c->now_ms;
}

/* The rest of a copied set, or else one more from the queue. */
static uint32_t extend(nb_coordinator *c, const nb_worker_state *w, bool draining)
{
    const nb_set *set = &c->tasks[w->first].set;
    if (set->sealed)
        return c->tasks[w->cursor].next;
    if (draining || set->size == NB_MAX_LEASE_MICRO_BATCHES || nb_pace_sum_is_old(c, w))
        return NB_NO_TASK;
    uint32_t task = choose_queued(c, w);
    if (task != NB_NO_TASK)
        add_to_set(c, w->first, task);
    return task;
}

static void on_extension_wanted(nb_coordinator *c, const nb_fleet_event *event)
{
    nb_worker_state *w = find_holder(c, event->worker, event->extension.lease);
    uint32_t task = w ? extend(c, w, event->extension.draining) : NB_NO_TASK;
    if (task != NB_NO_TASK)
        grant(c, w, task);
    else
        emit(c, NB_ACTION_REFUSE, &(nb_worker_state){.id = event->worker}, task);
}

static void on_progress(nb_coordinator *c, const nb_fleet_event *event)
{
    nb_worker_state *w = find_holder(c, event->worker, event->progress.lease);
    if (w)
        nb_pace_note_progress(c, w, event->progress.done_tokens);
}

/* One micro-batch that is foreign or repeated spoils a sum. Part of a set will do, unless another
 * worker is summing all of it. */
static bool is_countable(nb_coordinator *c, const nb_worker_state *w, const nb_fleet_event *event)
{
    size_t marked = 0;
    while (marked < event->contribution.count &&
           holds(c, w, event->contribution.micro_batches[marked]))
        c->tasks[event->contribution.micro_batches[marked++]].state = NB_COUNTED;
    for (size_t i = 0; i < marked; i++)
        c->tasks[event->contribution.micro_batches[i]].state = NB_LEASED;
    const nb_set *set = &c->tasks[w->first].set;
    return marked > 0 && marked == event->contribution.count &&
           (marked == set->size || set->holder_count == 1);
}

static void count(nb_coordinator *c, const nb_worker_state *w, const nb_fleet_event *event)
{
    for (size_t i = 0; i < event->contribution.count; i++)
        c->tasks[event->contribution.micro_batches[i]].state = NB_COUNTED;
    c->counted_count += (uint32_t)event->contribution.count;
    c->counted_total += event->contribution.count;
    emit(c, NB_ACTION_ADD_TO_SUM, w, w->first);
    if (c->counted_count == c->task_count)
        emit(c, NB_ACTION_APPLY_STEP, w, w->first);
}

static void on_contribution_arrived(nb_coordinator *c, const nb_fleet_event *event)
{
    nb_worker_state *w = find_holder(c, event->worker, event->contribution.lease);
    if (!w)
        return;
    w->active_ms = c->now_ms;
    if (!is_countable(c, w, event)) {
        close_lease(c, w);
        return;
    }
    nb_pace_note_upload(c, event->contribution.upload_ms);
    nb_pace_note_end(c, w, true);
    cancel_twins(c, w);

    uint32_t first = w->first;
    uint64_t outvoted = 0;
    nb_verdict verdict =
        c->tasks[first].task.audited
            ? nb_trust_judge(c, w, &c->tasks[first], event->contribution.digest, &outvoted)
            : NB_VERDICT_CONFIRMED;
    if (verdict == NB_VERDICT_UNCHECKED)
        emit(c, NB_ACTION_NOTE_UNAUDITED, w, first);
    if (verdict == NB_VERDICT_DISPUTED)
        emit(c, NB_ACTION_STOP_DISPUTED, w, first);
    else if (verdict != NB_VERDICT_PENDING)
        count(c, w, event);
    close_lease(c, w);

    nb_worker_state *faulty = find_worker(c, outvoted);
    if (faulty) {
        emit(c, NB_ACTION_DROP_WORKER, faulty, first);
        forget_worker(c, faulty);
    }
}

static void on_micro_batch_failed(nb_coordinator *c, const nb_fleet_event *event)
{
    nb_worker_state *w = find_holder(c, event->worker, event->failure.lease);
    uint32_t task = event->failure.micro_batch;
    if (!w || !holds(c, w, task))
        return;
    emit(c, c->tasks[task].failed_on ? NB_ACTION_STOP_FAILING : NB_ACTION_NOTE_RETRY, w, task);
    c->tasks[task].failed_on = w->id;
    close_lease(c, w);
}

static void on_worker_left(nb_coordinator *c, const nb_fleet_event *event)
{
    nb_worker_state *w = find_worker(c, event->worker);
    if (!w)
        return;
    nb_death death = event->departure.draining ? NB_DEATH_ORDINARY : nb_deaths_note(c, w);
    if (death == NB_DEATH_OPENS_TRIAL)
        emit(c, NB_ACTION_NOTE_TRIAL, w, w->cursor);
    if (death == NB_DEATH_CONVICTS)
        emit(c, NB_ACTION_STOP_LETHAL, w, w->cursor);
    forget_worker(c, w);
}

nb_actions nb_coordinator_handle(nb_coordinator *coordinator, const nb_fleet_event *event,
                                 int64_t now_ms)
{
    static void (*const handlers[NB_EVENT_TICK])(nb_coordinator *, const nb_fleet_event *) = {
        [NB_EVENT_STEP_STARTED] = on_step_started,
        [NB_EVENT_STEP_ABANDONED] = on_step_abandoned,
        [NB_EVENT_BUSY_ELSEWHERE] = on_busy_elsewhere,
        [NB_EVENT_WORKER_JOINED] = on_worker_joined,
        [NB_EVENT_LEASE_WANTED] = on_lease_wanted,
        [NB_EVENT_REQUEST_WITHDRAWN] = on_request_withdrawn,
        [NB_EVENT_EXTENSION_WANTED] = on_extension_wanted,
        [NB_EVENT_PROGRESS] = on_progress,
        [NB_EVENT_CONTRIBUTION_ARRIVED] = on_contribution_arrived,
        [NB_EVENT_MICRO_BATCH_FAILED] = on_micro_batch_failed,
        [NB_EVENT_WORKER_LEFT] = on_worker_left,
    };
    coordinator->now_ms = now_ms;
    nb_buffer_truncate(&coordinator->actions, 0);
    if (event->kind != NB_EVENT_TICK)
        handlers[event->kind](coordinator, event);
    if (event->kind != NB_EVENT_PROGRESS && event->kind != NB_EVENT_BUSY_ELSEWHERE)
        serve_waiting_workers(coordinator);
    /* Comparing every holder with every idle worker is left to the ticks. A stalled set cannot wait
     * for one: where other jobs have work, no worker is idle by then. */
    if (event->kind == NB_EVENT_TICK || event->kind == NB_EVENT_LEASE_WANTED)
        copy_for_stragglers(coordinator, event->kind != NB_EVENT_TICK);
    return (nb_actions){.items = (const nb_action *)coordinator->actions.data,
                        .count = coordinator->actions.size / sizeof(nb_action)};
}

uint64_t nb_coordinator_lease_of(const nb_coordinator *coordinator, uint64_t worker_id)
{
    const nb_worker_state *w = find_worker(coordinator, worker_id);
    return w ? w->lease : 0;
}

bool nb_coordinator_has_worker(const nb_coordinator *coordinator, uint64_t worker_id)
{
    return find_worker(coordinator, worker_id) != NULL;
}

uint32_t nb_coordinator_queued_count(const nb_coordinator *coordinator)
{
    return coordinator->queued_count;
}
