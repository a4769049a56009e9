/* Carries out the scheduler's decisions. */
#include "base/clock.h"
#include "server/fleet/culprits.h"
#include "server/fleet/state.h"

static void deliver_grant(nb_exchange *x, nb_member *member, const nb_action *action)
{
    const nb_batch *batch = x->step.batch;
    nb_micro_batch_free(&member->grant.micro_batch);
    member->grant = (nb_grant){
        .job = x->id,
        .lease = action->lease,
        .index = action->micro_batch,
        .micro_batch = nb_micro_batch_copy(&batch->micro_batches[action->micro_batch]),
        .step = x->step.number,
        .work = x->step.work,
        .adapter = nb_exchange_adapter_offer(x),
        .target_count = batch->target_count,
        .micro_batch_count = batch->micro_batch_count,
        .dpo = {x->step.dpo, batch->pair_count, batch->chosen_target_count},
        .terms = x->step.terms,
    };
    pthread_cond_broadcast(&x->fleet->for_leases);
}

static void credit(nb_exchange *x, nb_member *member, size_t micro_batch_count)
{
    const uint64_t *ids = (const uint64_t *)x->contributors.data;
    size_t at = 0, count = x->contributors.size / sizeof *ids;
    while (at < count && ids[at] != member->id)
        at++;
    if (at == count)
        nb_buffer_append(&x->contributors, &member->id, sizeof member->id);
    member->counted_count += (uint32_t)micro_batch_count;
    x->fleet->lost_lease_count = 0;
    pthread_cond_broadcast(&x->changed);
}

static nb_place place_of(const nb_exchange *x, const nb_action *action,
                         const Nibble__V1__FailureReport *report)
{
    nb_culprits culprits = nb_culprits_of(&x->step, action->micro_batch, report);
    return nb_culprits_place(&culprits);
}

static void fail_step(nb_exchange *x, const nb_action *action, const char *worker,
                      const Nibble__V1__FailureReport *report)
{
    nb_error error;
    NB_ASSERT(report || action->kind != NB_ACTION_STOP_FAILING);
    if (action->kind == NB_ACTION_STOP_FAILING)
        nb_fail(&error, "%.400s, also on a second try (worker %s); %s", report->reason, worker,
                x->offer.is_driven ? "check the call and the learning rate"
                                   : "lower --learning-rate, check the model's weights");
    else if (action->kind == NB_ACTION_STOP_LETHAL)
        nb_fail(&error,
                "every worker that takes these rows dies, the last being %s; see its log, add a "
                "larger worker, lower --max-length",
                worker);
    else
        nb_fail(&error,
                "the audit found sums that differ, so some hardware is faulty, but there "
                "is no further worker like %s to say which; add one and run again",
                worker);
    nb_culprits culprits = nb_culprits_of(&x->step, action->micro_batch, report);
    nb_fail_at(&error, "%s", nb_culprits_place(&culprits).text);
    if (action->kind != NB_ACTION_STOP_DISPUTED && x->step.dataset)
        nb_culprits_offer_skipping(&culprits, &error);
    nb_exchange_mark_failure(x, error.message);
}

static void drop_worker(nb_exchange *x, nb_member *member, const nb_action *action)
{
    nb_fleet *f = x->fleet;
    nb_exchange_warn(x,
                     "%s: dropping worker %s, whose sum two others contradict; its hardware is "
                     "faulty, and the %u micro-batches that it gave before may be wrong too",
                     place_of(x, action, NULL).text, member->identity.name, member->counted_count);
    for (const nb_exchange *other = f->exchanges; other; other = other->next)
        if (other != x && other->round_count > 0)
            nb_exchange_warn(other,
                             "another job's audit has found the hardware of worker %s faulty, so "
                             "what it gave this job may be wrong too",
                             member->identity.name);
    nb_roll_drop(&f->roll, member);
    pthread_cond_broadcast(&f->for_streams);
}

static void carry_out(nb_exchange *x, const nb_action *action, const nb_fleet_event *event,
                      const Nibble__V1__FailureReport *report)
{
    nb_fleet *f = x->fleet;
    nb_member *member = nb_roll_find(&f->roll, action->worker);
    switch (action->kind) {
    case NB_ACTION_GRANT:
        deliver_grant(x, member, action);
        break;
    case NB_ACTION_REFUSE:
        break;
    case NB_ACTION_CANCEL:
        member->cancelled_lease = action->lease;
        pthread_cond_broadcast(&f->for_streams);
        break;
    case NB_ACTION_FORETELL:
        member->next_job = x->id;
        pthread_cond_broadcast(&f->for_streams);
        break;
    case NB_ACTION_ADD_TO_SUM:
        credit(x, member, event->contribution.count);
        break;
    case NB_ACTION_APPLY_STEP:
        x->phase = NB_STEP_COUNTED;
        break;
    case NB_ACTION_NOTE_RETRY:
        NB_ASSERT(report);
        nb_exchange_warn(x, "%s: %.200s on worker %s; trying again",
                         place_of(x, action, report).text, report->reason, member->identity.name);
        break;
    case NB_ACTION_NOTE_TRIAL:
        nb_exchange_warn(
            x,
            "%s: workers keep dying on these rows, the last being %s; waiting for one that "
            "lives long enough to show whether the rows are the cause",
            place_of(x, action, NULL).text, member->identity.name);
        break;
    case NB_ACTION_NOTE_UNAUDITED:
        if (!x->warned_of_unaudited)
            nb_exchange_warn(
                x, "work is counted without its audit while %s is the only worker of its kind",
                member->identity.name);
        x->warned_of_unaudited = true;
        break;
    case NB_ACTION_DROP_WORKER:
        drop_worker(x, member, action);
        break;
    case NB_ACTION_STOP_FAILING:
    case NB_ACTION_STOP_LETHAL:
    case NB_ACTION_STOP_DISPUTED:
        if (!x->must_abandon)
            fail_step(x, action, member->identity.name, report);
        break;
    }
}

/* The job's thread cannot free a failed step's batch before the lock is released, so grants that
 * follow the failure are still delivered. Their leases are then cancelled. */
static bool handle(nb_fleet *f, const nb_fleet_event *event,
                   const Nibble__V1__FailureReport *report)
{
    bool counts = false;
    nb_actions actions = nb_scheduler_handle(f->scheduler, event, nb_now_ms());
    for (size_t i = 0; i < actions.count; i++) {
        const nb_action *action = &actions.items[i];
        counts |= action->kind == NB_ACTION_ADD_TO_SUM;
        carry_out(nb_fleet_find_exchange(f, action->job), action, event, report);
    }
    return counts;
}

bool nb_fleet_dispatch(nb_fleet *f, const nb_fleet_event *event,
                       const Nibble__V1__FailureReport *report)
{
    bool counts = event && handle(f, event, report);
    for (nb_exchange *x = f->exchanges; x; x = x->next) {
        if (x->must_abandon)
            handle(f, &(nb_fleet_event){.kind = NB_EVENT_STEP_ABANDONED, .job = x->id}, NULL);
        x->must_abandon = false;
    }
    return counts;
}

void nb_fleet_try_to_dismiss(nb_fleet *f, nb_member *member)
{
    if (member->standing != NB_DRAINING || nb_scheduler_lease_of(f->scheduler, 0, member->id))
        return;
    member->standing = NB_DRAINED;
    nb_fleet_event event = {
        .kind = NB_EVENT_WORKER_LEFT, .worker = member->id, .departure.draining = true};
    nb_fleet_dispatch(f, &event, NULL);
    pthread_cond_broadcast(&f->for_streams);
    pthread_cond_broadcast(&f->for_leases);
}
