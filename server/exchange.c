#include "server/exchange.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "rpc/listener.h"
#include "server/coordinator.h"

/* How soon a waiting call notices that its client has gone. */
enum { CALL_CHECK_MS = 100 };

struct nb_exchange {
    pthread_mutex_t lock;
    pthread_cond_t changed;       /* a grant, a contribution, the fleet or the phase */
    pthread_cond_t phase_changed; /* the phase alone, which is all that Join calls wait for */

    bool base_ready;
    bool ended;
    nb_error error; /* empty for success */

    nb_fleet fleet;
    int expected_workers;
    nb_coordinator *coordinator;

    nb_open_step step;
    bool step_open;        /* its batch and adapter may be read */
    nb_buffer counted;     /* nb_contribution pointers that the trainer has yet to take */
    int contributor_count; /* to this step */

    int32_t steps_finished;
    double loss, tokens_per_second;
};

nb_exchange *nb_exchange_new(void)
{
    nb_exchange *x = nb_alloc(1, sizeof *x);
    *x = (nb_exchange){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .phase_changed = PTHREAD_COND_INITIALIZER,
        .expected_workers = 1,
        .coordinator = nb_coordinator_new(),
    };
    return x;
}

static nb_contribution *pop_counted(nb_exchange *x)
{
    const size_t size = sizeof(nb_contribution *);
    nb_contribution *last = NULL;
    if (x->counted.size > 0) {
        memcpy(&last, x->counted.data + x->counted.size - size, size);
        nb_buffer_truncate(&x->counted, x->counted.size - size);
    }
    return last;
}

void nb_exchange_free(nb_exchange *exchange)
{
    if (!exchange)
        return;
    while (exchange->counted.size > 0)
        nb_contribution_free(pop_counted(exchange));
    nb_buffer_free(&exchange->counted);
    nb_coordinator_free(exchange->coordinator);
    nb_fleet_free(&exchange->fleet);
    free(exchange);
}

static void lock(nb_exchange *x)
{
    pthread_mutex_lock(&x->lock);
}

static void unlock(nb_exchange *x)
{
    pthread_mutex_unlock(&x->lock);
}

/* Waits a little for a change, with the lock released. False if the call is over. */
static bool wait_in_call(nb_exchange *x, pthread_cond_t *change, nb_call *call)
{
    if (nb_wait_ms(change, &x->lock, CALL_CHECK_MS))
        return true;
    unlock(x);
    bool over = nb_call_is_over(call);
    lock(x);
    return !over;
}

static void end_job(nb_exchange *x, const char *error)
{
    if (x->ended)
        return;
    x->ended = true;
    x->step_open = false;
    nb_fail(&x->error, "%s", error ? error : "");
    nb_make_printable(x->error.message);
    pthread_cond_broadcast(&x->changed);
    pthread_cond_broadcast(&x->phase_changed);
}

void nb_exchange_end(nb_exchange *exchange, const char *error)
{
    lock(exchange);
    end_job(exchange, error);
    unlock(exchange);
}

bool nb_exchange_has_ended(nb_exchange *exchange)
{
    lock(exchange);
    bool ended = exchange->ended;
    unlock(exchange);
    return ended;
}

/* -- Carrying out the coordinator's decisions -- */

static void deliver_grant(nb_exchange *x, const nb_action *action)
{
    const nb_batch *batch = x->step.batch;
    nb_member *member = nb_fleet_find(&x->fleet, action->worker);
    nb_micro_batch_free(&member->grant.micro_batch);
    member->grant = (nb_grant){
        .lease = action->lease,
        .index = action->micro_batch,
        .micro_batch = nb_micro_batch_copy(&batch->micro_batches[action->micro_batch]),
        .step = x->step.number,
        .adapter_hash = x->step.adapter_hash,
        .target_count = batch->target_count,
        .micro_batch_count = batch->micro_batch_count,
    };
}

static void credit_contributor(nb_exchange *x, const nb_event *event)
{
    nb_member *member = nb_fleet_find(&x->fleet, event->worker);
    member->counted_count += (uint32_t)event->micro_batch_count;
    x->contributor_count += member->last_step != x->step.number;
    member->last_step = x->step.number;
}

/* Returns whether the coordinator called for this kind of action. */
static bool dispatch(nb_exchange *x, const nb_event *event, nb_action_kind of_interest)
{
    if (x->ended)
        return false;
    bool called_for = false;
    nb_actions actions = nb_coordinator_handle(x->coordinator, event, nb_now_ms());
    for (size_t i = 0; i < actions.count; i++) {
        const nb_action *a = &actions.items[i];
        called_for |= a->kind == of_interest;
        if (a->kind == NB_ACTION_GRANT)
            deliver_grant(x, a);
        else if (a->kind == NB_ACTION_ADD_TO_SUM)
            credit_contributor(x, event);
        else if (a->kind == NB_ACTION_APPLY_STEP)
            x->step_open = false;
    }
    pthread_cond_broadcast(&x->changed);
    return called_for;
}

static void notify(nb_exchange *x, nb_event event)
{
    dispatch(x, &event, NB_ACTION_GRANT);
}

/* -- The trainer's side -- */

void nb_exchange_expect_workers(nb_exchange *exchange, int count)
{
    lock(exchange);
    exchange->expected_workers = count;
    pthread_cond_broadcast(&exchange->changed);
    unlock(exchange);
}

/* Also releases the lock. */
static bool still_running(nb_exchange *x, nb_error *err)
{
    bool running = !x->ended;
    if (!running)
        *err = x->error;
    unlock(x);
    return running;
}

bool nb_exchange_open(nb_exchange *exchange, nb_error *err)
{
    lock(exchange);
    exchange->base_ready = true;
    pthread_cond_broadcast(&exchange->phase_changed);
    while (!exchange->ended && nb_fleet_ready_count(&exchange->fleet) < exchange->expected_workers)
        pthread_cond_wait(&exchange->changed, &exchange->lock);
    return still_running(exchange, err);
}

void nb_exchange_start_step(nb_exchange *exchange, const nb_open_step *step)
{
    lock(exchange);
    exchange->step = *step;
    exchange->step_open = !exchange->ended;
    exchange->contributor_count = 0;
    notify(exchange, (nb_event){.kind = NB_EVENT_STEP_STARTED,
                                .micro_batch_count = (size_t)step->batch->micro_batch_count});
    unlock(exchange);
}

bool nb_exchange_take_contribution(nb_exchange *exchange, nb_contribution **next, nb_error *err)
{
    lock(exchange);
    while (exchange->step_open && exchange->counted.size == 0)
        pthread_cond_wait(&exchange->changed, &exchange->lock);
    *next = exchange->ended ? NULL : pop_counted(exchange);
    return still_running(exchange, err);
}

int nb_exchange_finish_step(nb_exchange *exchange, double loss, double tokens_per_second)
{
    lock(exchange);
    exchange->steps_finished = exchange->step.number;
    exchange->loss = loss;
    exchange->tokens_per_second = tokens_per_second;
    int contributor_count = exchange->contributor_count;
    unlock(exchange);
    return contributor_count;
}

void nb_exchange_await_farewells(nb_exchange *exchange, int64_t timeout_ms)
{
    int64_t deadline_ms = nb_now_ms() + timeout_ms;
    lock(exchange);
    for (int64_t left_ms = timeout_ms; exchange->fleet.uninformed_count > 0 && left_ms > 0;
         left_ms = deadline_ms - nb_now_ms())
        nb_wait_ms(&exchange->changed, &exchange->lock, left_ms);
    unlock(exchange);
}

/* -- Membership -- */

uint64_t nb_exchange_join(nb_exchange *exchange, const nb_identity *identity)
{
    lock(exchange);
    const nb_member *other = nb_fleet_find_other_kind(&exchange->fleet, identity->device_kind);
    if (other)
        nb_warn("the fleet is mixed: %s has %s and %s has %s, so the adapter may differ by "
                "rounding from run to run",
                identity->name, identity->device_kind, other->identity.name,
                other->identity.device_kind);
    uint64_t id = nb_fleet_add(&exchange->fleet, identity)->id;
    unlock(exchange);
    return id;
}

void nb_exchange_leave(nb_exchange *exchange, uint64_t worker_id, bool informed)
{
    lock(exchange);
    notify(exchange, (nb_event){.kind = NB_EVENT_WORKER_LEFT, .worker = worker_id});
    nb_member *member = nb_fleet_find(&exchange->fleet, worker_id);
    if (!exchange->ended)
        nb_log("worker %s left%s", member->identity.name,
               exchange->fleet.members->next ? "" : "; waiting for another");
    nb_fleet_remove(&exchange->fleet, member, informed);
    pthread_cond_broadcast(&exchange->changed);
    unlock(exchange);
}

bool nb_exchange_await_base(nb_exchange *exchange, nb_call *call)
{
    lock(exchange);
    while (!exchange->base_ready && !exchange->ended &&
           wait_in_call(exchange, &exchange->phase_changed, call))
        continue;
    bool ready = exchange->base_ready && !exchange->ended;
    unlock(exchange);
    return ready;
}

bool nb_exchange_await_end(nb_exchange *exchange, nb_call *call, nb_error *error)
{
    lock(exchange);
    while (!exchange->ended && wait_in_call(exchange, &exchange->phase_changed, call))
        continue;
    return !still_running(exchange, error);
}

/* -- Work -- */

/* Returns the member once it has a grant for this request, or NULL if none will come. */
static nb_member *await_grant(nb_exchange *x, nb_call *call, uint64_t worker_id, uint64_t request)
{
    for (bool call_open = true;; call_open = wait_in_call(x, &x->changed, call)) {
        nb_member *member = nb_fleet_find(&x->fleet, worker_id);
        if (x->ended || !member || member->request_count != request)
            return NULL;
        if (!call_open) {
            notify(x, (nb_event){.kind = NB_EVENT_WORKER_LEFT, .worker = worker_id});
            return NULL;
        }
        if (member->grant.micro_batch.token_count > 0)
            return member;
    }
}

bool nb_exchange_lease(nb_exchange *exchange, nb_call *call, uint64_t worker_id, uint64_t lease,
                       nb_grant *grant)
{
    lock(exchange);
    nb_member *member = exchange->ended ? NULL : nb_fleet_find(&exchange->fleet, worker_id);
    if (member) {
        member->ready = true;
        member->request_count++;
        nb_micro_batch_free(&member->grant.micro_batch);
        notify(exchange,
               (nb_event){.kind = lease ? NB_EVENT_EXTENSION_WANTED : NB_EVENT_LEASE_WANTED,
                          .worker = worker_id,
                          .lease = lease});
        if (!lease)
            member = await_grant(exchange, call, worker_id, member->request_count);
    }
    if (member) {
        *grant = member->grant;
        member->grant = (nb_grant){0};
    }
    unlock(exchange);
    return member != NULL;
}

bool nb_exchange_read_adapter(nb_exchange *exchange, nb_hash hash, void *bytes, size_t offset,
                              size_t size_bytes)
{
    lock(exchange);
    bool current = exchange->step_open && nb_hash_equal(hash, exchange->step.adapter_hash);
    if (current)
        memcpy(bytes, (const char *)exchange->step.adapter + offset, size_bytes);
    unlock(exchange);
    return current;
}

static bool is_for_open_step(const nb_exchange *x, const Nibble__V1__ContributionHeader *header)
{
    return x->step_open && header->step == (uint64_t)x->step.number &&
           nb_field_is_hash(header->adapter_hash, x->step.adapter_hash);
}

bool nb_exchange_expects(nb_exchange *exchange, const Nibble__V1__ContributionHeader *header)
{
    lock(exchange);
    bool expected = is_for_open_step(exchange, header) &&
                    nb_coordinator_has_lease(exchange->coordinator, header->worker_id);
    unlock(exchange);
    return expected;
}

bool nb_exchange_contribute(nb_exchange *exchange, const Nibble__V1__ContributionHeader *header,
                            nb_contribution *contribution, int64_t upload_ms)
{
    const Nibble__V1__ContributionTrailer *trailer = nb_contribution_trailer(contribution);
    nb_event event = {
        .kind = NB_EVENT_CONTRIBUTION_ARRIVED,
        .worker = header->worker_id,
        .lease = header->lease_id,
        .micro_batches = trailer->micro_batches,
        .micro_batch_count = trailer->n_micro_batches,
        .upload_ms = upload_ms,
    };
    lock(exchange);
    bool counted =
        is_for_open_step(exchange, header) && dispatch(exchange, &event, NB_ACTION_ADD_TO_SUM);
    if (counted)
        nb_buffer_append(&exchange->counted, &contribution, sizeof(nb_contribution *));
    unlock(exchange);
    if (!counted)
        nb_contribution_free(contribution);
    return counted;
}

static void stop_for_failure(nb_exchange *x, const Nibble__V1__FailureReport *report)
{
    enum { LISTED_LINES = 8 };
    const nb_micro_batch *batch = &x->step.batch->micro_batches[report->micro_batch];
    char lines[256] = "";
    for (int32_t i = 0, used = 0; i < NB_MIN(batch->example_count, LISTED_LINES); i++)
        used += snprintf(lines + used, sizeof lines - (size_t)used, "%s%" PRId64, i ? ", " : "",
                         nb_dataset_example(x->step.dataset, batch->example_ids[i]).line);
    nb_error error;
    nb_fail(&error,
            "step %d: %.200s (worker %s, data line%s %s%s); lower --learning-rate, or check the "
            "model's weights",
            x->step.number, report->reason,
            nb_fleet_find(&x->fleet, report->worker_id)->identity.name,
            nb_plural(batch->example_count), lines,
            batch->example_count > LISTED_LINES ? " and more" : "");
    end_job(x, error.message);
}

void nb_exchange_report_failure(nb_exchange *exchange, const Nibble__V1__FailureReport *report)
{
    nb_event event = {
        .kind = NB_EVENT_MICRO_BATCH_FAILED,
        .worker = report->worker_id,
        .lease = report->lease_id,
        .micro_batches = &report->micro_batch,
        .micro_batch_count = 1,
    };
    lock(exchange);
    if (dispatch(exchange, &event, NB_ACTION_STOP_JOB))
        stop_for_failure(exchange, report);
    unlock(exchange);
}

/* -- Status -- */

static const char *job_state(const nb_exchange *x)
{
    if (x->ended)
        return x->error.message[0] ? "failed" : "finished";
    if (!x->base_ready)
        return "loading";
    return x->step.number > 0 && nb_fleet_ready_count(&x->fleet) > 0 ? "training" : "waiting";
}

static const char *worker_state(const nb_exchange *x, const nb_member *member)
{
    if (!member->ready)
        return "loading";
    return nb_coordinator_has_lease(x->coordinator, member->id) ? "computing" : "idle";
}

nb_snapshot nb_exchange_snapshot(nb_exchange *exchange)
{
    lock(exchange);
    nb_snapshot snapshot = {
        .state = job_state(exchange),
        .error = exchange->error,
        .steps_finished = exchange->steps_finished,
        .loss = exchange->loss,
        .tokens_per_second = exchange->tokens_per_second,
    };
    for (const nb_member *m = exchange->fleet.members; m; m = m->next) {
        snapshot.workers =
            nb_realloc(snapshot.workers, snapshot.worker_count + 1, sizeof *snapshot.workers);
        snapshot.workers[snapshot.worker_count++] =
            (nb_worker_snapshot){m->identity, worker_state(exchange, m), m->counted_count};
    }
    unlock(exchange);
    return snapshot;
}
