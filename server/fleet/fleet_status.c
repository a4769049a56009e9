/* What the fleet tells of a job and of its workers. */
#include "base/memory.h"
#include "server/fleet/state.h"

static nb_member_state worker_state(const nb_fleet *f, const nb_member *member)
{
    if (member->standing != NB_STAYING)
        return NB_MEMBER_DRAINING;
    if (!member->ready)
        return NB_MEMBER_LOADING;
    return nb_scheduler_lease_of(f->scheduler, 0, member->id) ? NB_MEMBER_COMPUTING
                                                              : NB_MEMBER_IDLE;
}

/* For job 0, all of them. Returns whether one of them is ready. */
static bool list_workers(nb_fleet_status *status, const nb_fleet *f, uint64_t job)
{
    bool has_ready = false;
    status->workers = nb_alloc((size_t)f->roll.member_count, sizeof(nb_worker_status));
    for (const nb_member *m = f->roll.members; m; m = m->next) {
        if (m->standing == NB_STAYING && !nb_scheduler_serves(f->scheduler, job, m->id))
            continue;
        has_ready |= m->ready;
        status->workers[status->worker_count++] =
            (nb_worker_status){.identity = m->identity,
                               .state = worker_state(f, m),
                               .counted_count = m->counted_count,
                               .figures = m->figures};
    }
    return has_ready;
}

static nb_job_state job_state(const nb_exchange *x, bool has_ready_worker)
{
    static const nb_job_state endings[] = {[NB_FINISHED] = NB_JOB_FINISHED,
                                           [NB_STOPPED] = NB_JOB_STOPPED,
                                           [NB_FAILED] = NB_JOB_FAILED};
    if (x->ending != NB_RUNNING)
        return endings[x->ending];
    if (x->paused)
        return NB_JOB_PAUSED;
    if (!x->id)
        return NB_JOB_LOADING;
    bool is_between = x->phase == NB_BETWEEN_STEPS;
    if (is_between && x->offer.is_driven)
        return NB_JOB_IDLE;
    if ((is_between && x->obstacle.message[0]) || x->round_count == 0 || !has_ready_worker)
        return NB_JOB_WAITING;
    return x->step.is_evaluation ? NB_JOB_EVALUATING : NB_JOB_TRAINING;
}

nb_fleet_status nb_exchange_status(nb_exchange *exchange)
{
    nb_fleet *fleet = exchange->fleet;
    nb_fleet_lock(fleet);
    nb_fleet_status status = {
        .obstacle = exchange->obstacle,
        .giving_up = exchange->giving_up.message[0] ? exchange->giving_up : fleet->giving_up,
        .steps_finished = exchange->steps_finished,
        .micro_batch_count = exchange->micro_batch_count,
        .history = exchange->history,
    };
    if (exchange->ending != NB_RUNNING)
        status.error = exchange->error;
    for (const nb_exchange *other = fleet->exchanges; other; other = other->next)
        status.is_shared |= other != exchange && nb_exchange_step_is_open(other);
    status.state = job_state(exchange, list_workers(&status, fleet, exchange->id));
    nb_fleet_unlock(fleet);
    return status;
}

nb_fleet_status nb_fleet_status_take(nb_fleet *fleet)
{
    nb_fleet_lock(fleet);
    nb_fleet_status status = {.state = fleet->is_open ? NB_JOB_SERVING : NB_JOB_LOADING,
                              .giving_up = fleet->giving_up,
                              .is_shared = true};
    if (fleet->ending != NB_RUNNING)
        status.state = NB_JOB_STOPPED;
    list_workers(&status, fleet, 0);
    for (size_t i = 0; i < status.worker_count; i++)
        nb_device_history_add(&status.history, &status.workers[i].identity);
    nb_fleet_unlock(fleet);
    return status;
}
