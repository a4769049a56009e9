/* Workers come and go. */
#include <string.h>

#include "base/wording.h"
#include "server/fleet/state.h"

#define DROPPED "an audit found this worker's results wrong; have its hardware checked"

/* After this many, it is worth saying that the fleet is getting nowhere. */
enum { NOTABLE_LOST_LEASES = 3 };

nb_rpc_code nb_fleet_join(nb_fleet *fleet, const nb_identity *identity, uint64_t *worker_id,
                          nb_error *err)
{
    nb_fleet_lock(fleet);
    bool dropped = nb_roll_has_dropped(&fleet->roll, identity->process_id);
    const nb_member *member = dropped ? NULL : nb_roll_add(&fleet->roll, identity);
    if (member) {
        *worker_id = member->id;
        nb_fleet_event event = {.kind = NB_EVENT_WORKER_JOINED, .worker = member->id};
        nb_fleet_dispatch(fleet, &event, NULL);
        for (nb_exchange *x = fleet->exchanges; x; x = x->next)
            nb_exchange_note_kind(x, identity);
    }
    nb_fleet_unlock(fleet);
    if (member)
        return NB_RPC_OK;
    if (dropped)
        nb_fail(err, DROPPED);
    else
        nb_fail(err, "the server has %d workers, the most that it takes", NB_MAX_WORKERS);
    return dropped ? NB_RPC_PERMISSION_DENIED : NB_RPC_RESOURCE_EXHAUSTED;
}

static void describe_giving_up(nb_error *text, const nb_member *member, const nb_exchange *x,
                               const Nibble__V1__GiveUpRequest *request)
{
    const char *advice = x && request->at_planning ? x->offer.planning_advice : NULL;
    nb_fail(text, "worker %s gave up: %.560s%s%s", member->identity.name, request->reason,
            advice ? "; " : "", advice ? advice : "");
    nb_make_printable(text->message);
}

void nb_fleet_note_giving_up(nb_fleet *fleet, const Nibble__V1__GiveUpRequest *request)
{
    nb_fleet_lock(fleet);
    const nb_member *member = nb_roll_find(&fleet->roll, request->worker_id);
    nb_exchange *x = nb_fleet_find_exchange(fleet, request->job_id);
    if (member && !request->job_id) {
        describe_giving_up(&fleet->giving_up, member, fleet->takes_jobs ? NULL : fleet->exchanges,
                           request);
        nb_warn("%s", fleet->giving_up.message);
    } else if (member && x) {
        describe_giving_up(&x->giving_up, member, x, request);
        nb_exchange_warn(x, "%s", x->giving_up.message);
        nb_fleet_event event = {.kind = NB_EVENT_WORKER_LEFT,
                                .job = x->id,
                                .worker = member->id,
                                .departure.draining = true};
        nb_fleet_dispatch(fleet, &event, NULL);
    }
    nb_fleet_unlock(fleet);
}

static void log_departure(nb_fleet *f, const nb_member *member, bool lost_lease)
{
    const char *how = member->standing == NB_STAYING ? "left" : "was dismissed";
    nb_log("worker %s %s%s%s", member->identity.name, how, lost_lease ? " in mid-work" : "",
           f->roll.member_count > 1 ? "" : "; waiting for workers");
    if (lost_lease && ++f->lost_lease_count == NOTABLE_LOST_LEASES)
        nb_warn("waiting for a worker that lives long enough to hand in its work; a lower "
                "--micro-batch-tokens would make that quicker");
}

void nb_fleet_leave(nb_fleet *fleet, uint64_t worker_id, bool informed)
{
    nb_fleet_lock(fleet);
    nb_member *member = nb_roll_find(&fleet->roll, worker_id);
    if (fleet->ending == NB_RUNNING)
        log_departure(fleet, member, nb_scheduler_lease_of(fleet->scheduler, 0, worker_id));
    bool draining = member->standing != NB_STAYING;
    nb_fleet_event event = {
        .kind = NB_EVENT_WORKER_LEFT, .worker = worker_id, .departure.draining = draining};
    nb_fleet_dispatch(fleet, &event, NULL);
    nb_roll_remove(&fleet->roll, member, informed || draining);
    pthread_cond_broadcast(&fleet->for_farewells);
    nb_fleet_unlock(fleet);
}

static bool take_notice(nb_fleet *f, nb_member *member, nb_notice *notice)
{
    nb_shard shard;
    const nb_exchange *next = nb_fleet_find_exchange(f, member->next_job);
    if (member->standing == NB_DROPPED) {
        *notice = (nb_notice){.kind = NB_NOTICE_DISMISSAL, .error = {.message = DROPPED}};
    } else if (member->standing == NB_DRAINED) {
        *notice = (nb_notice){.kind = NB_NOTICE_DISMISSAL};
    } else if (f->ending != NB_RUNNING) {
        *notice = (nb_notice){.kind = NB_NOTICE_END, .ending = f->ending, .error = f->error};
    } else if (f->is_open && !member->welcomed) {
        *notice =
            (nb_notice){.kind = NB_NOTICE_WELCOME, .job = f->takes_jobs ? 0 : f->exchanges->id};
        member->welcomed = true;
    } else if (!member->welcomed && nb_shelf_peek(f->shelf, member->told_shard_count, &shard)) {
        *notice = (nb_notice){.kind = NB_NOTICE_SHARD, .shard = shard};
        member->told_shard_count++;
    } else if (member->cancelled_lease) {
        *notice = (nb_notice){.kind = NB_NOTICE_CANCEL, .lease = member->cancelled_lease};
        member->cancelled_lease = 0;
    } else if (next && nb_exchange_step_is_open(next)) {
        *notice = (nb_notice){.kind = NB_NOTICE_NEXT_TURN,
                              .job = next->id,
                              .adapter = nb_exchange_adapter_offer(next)};
        member->next_job = 0;
    } else {
        return false;
    }
    return true;
}

bool nb_fleet_await_notice(nb_fleet *fleet, nb_call *call, uint64_t worker_id, nb_notice *notice)
{
    nb_fleet_lock(fleet);
    nb_member *member = nb_roll_find(&fleet->roll, worker_id); /* only its caller removes it */
    bool open = true;
    while (open && !take_notice(fleet, member, notice))
        open = nb_fleet_wait_in_call(fleet, &fleet->for_streams, call);
    nb_fleet_unlock(fleet);
    return open;
}

int nb_fleet_drain(nb_fleet *fleet, uint64_t worker_id, const char *name)
{
    int count = 0;
    nb_fleet_lock(fleet);
    for (nb_member *member = fleet->roll.members; member; member = member->next) {
        if (name ? strcmp(member->identity.name, name) != 0 : member->id != worker_id)
            continue;
        count++;
        if (member->standing == NB_STAYING)
            member->standing = NB_DRAINING;
        nb_fleet_try_to_dismiss(fleet, member);
    }
    nb_fleet_unlock(fleet);
    return count;
}
