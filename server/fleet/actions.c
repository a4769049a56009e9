/* Carries out the coordinator's decisions. */
#include "base/clock.h"
#include "base/log.h"
#include "server/fleet/culprits.h"
#include "server/fleet/state.h"

static void deliver_grant(nb_exchange *x, nb_member *member, const nb_action *action)
{
    const nb_batch *batch = x->step.batch;
    nb_micro_batch_free(&member->grant.micro_batch);
    member->grant = (nb_grant){
        .lease = action->lease,
        .index = action->micro_batch,
        .micro_batch = nb_micro_batch_copy(&batch->micro_batches[action->micro_batch]),
        .step = x->step.number,
        .work = x->step.work,
        .adapter_hash = x->step.fp32.hash,
        .has_bf16 = x->step.bf16.bytes != NULL,
        .bf16_hash = x->step.bf16.hash,
        .target_count = batch->target_count,
        .micro_batch_count = batch->micro_batch_count,
        .dpo = {x->step.dpo, batch->pair_count, batch->chosen_target_count},
    };
    pthread_cond_broadcast(&x->for_leases);
}

static void credit(nb_exchange *x, nb_member *member, size_t micro_batch_count)
{
    member->counted_count += (uint32_t)micro_batch_count;
    x->contributor_count += member->last_round != x->round_count;
    member->last_round = x->round_count;
    x->lost_lease_count = 0;
    pthread_cond_broadcast(&x->for_trainer);
}

static nb_place place_of(const nb_exchange *x, const nb_action *action,
                         const Nibble__V1__FailureReport *report)
{
    nb_culprits culprits = nb_culprits_of(&x->step, action->micro_batch, report);
    return nb_culprits_place(&culprits);
}

static void stop_job(nb_exchange *x, const nb_action *action, const char *worker,
                     const Nibble__V1__FailureReport *report)
{
    nb_error error;
    if (action->kind == NB_ACTION_STOP_FAILING)
        nb_fail(&error,
                "%.200s, also on a second try (worker %s); lower --learning-rate, check the "
                "model's weights",
                report->reason, worker);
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
    if (action->kind != NB_ACTION_STOP_DISPUTED)
        nb_culprits_offer_skipping(&culprits, &error);
    nb_exchange_end_locked(x, NB_FAILED, error.message);
}

static void carry_out(nb_exchange *x, const nb_action *action, const nb_fleet_event *event,
                      const Nibble__V1__FailureReport *report)
{
    nb_member *member = nb_roll_find(&x->roll, action->worker);
    switch (action->kind) {
    case NB_ACTION_GRANT:
        deliver_grant(x, member, action);
        break;
    case NB_ACTION_REFUSE:
        break;
    case NB_ACTION_CANCEL:
        member->cancelled_lease = action->lease;
        pthread_cond_broadcast(&x->for_streams);
        break;
    case NB_ACTION_ADD_TO_SUM:
        credit(x, member, event->contribution.count);
        break;
    case NB_ACTION_APPLY_STEP:
        x->phase = NB_STEP_COUNTED;
        break;
    case NB_ACTION_NOTE_RETRY:
        nb_warn("%s: %.200s on worker %s; trying again", place_of(x, action, report).text,
                report->reason, member->identity.name);
        break;
    case NB_ACTION_NOTE_TRIAL:
        nb_warn("%s: workers keep dying on these rows, the last being %s; waiting for one that "
                "lives long enough to show whether the rows are the cause",
                place_of(x, action, NULL).text, member->identity.name);
        break;
    case NB_ACTION_NOTE_UNAUDITED:
        if (!x->warned_of_unaudited)
            nb_warn("work is counted without its audit while %s is the only worker of its kind",
                    member->identity.name);
        x->warned_of_unaudited = true;
        break;
    case NB_ACTION_DROP_WORKER:
        nb_warn("%s: dropping worker %s, whose sum two others contradict; its hardware is faulty, "
                "and the %u micro-batches that it gave before may be wrong too",
                place_of(x, action, NULL).text, member->identity.name, member->counted_count);
        nb_roll_drop(&x->roll, member);
        pthread_cond_broadcast(&x->for_streams);
        break;
    case NB_ACTION_STOP_FAILING:
    case NB_ACTION_STOP_LETHAL:
    case NB_ACTION_STOP_DISPUTED:
        stop_job(x, action, member->identity.name, report);
        break;
    }
}

bool nb_exchange_dispatch(nb_exchange *x, const nb_fleet_event *event,
                          const Nibble__V1__FailureReport *report)
{
    if (x->ending != NB_RUNNING)
        return false;
    bool counts = false;
    nb_actions actions = nb_coordinator_handle(x->coordinator, event, nb_now_ms());
    for (size_t i = 0; i < actions.count && x->ending == NB_RUNNING; i++) {
        counts |= actions.items[i].kind == NB_ACTION_ADD_TO_SUM;
        carry_out(x, &actions.items[i], event, report);
    }
    return counts;
}
