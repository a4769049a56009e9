/* What the exchange tells of the job and its workers. */
#include "base/memory.h"
#include "server/fleet/state.h"

static nb_job_state job_state(const nb_exchange *x)
{
    static const nb_job_state endings[] = {[NB_FINISHED] = NB_JOB_FINISHED,
                                           [NB_STOPPED] = NB_JOB_STOPPED,
                                           [NB_FAILED] = NB_JOB_FAILED};
    if (x->ending != NB_RUNNING)
        return endings[x->ending];
    if (x->paused)
        return NB_JOB_PAUSED;
    if (!x->base_ready)
        return NB_JOB_LOADING;
    bool is_blocked = x->obstacle.message[0] && x->phase == NB_BETWEEN_STEPS;
    if (is_blocked || x->round_count == 0 || nb_roll_ready_count(&x->roll) == 0)
        return NB_JOB_WAITING;
    return x->step.is_evaluation ? NB_JOB_EVALUATING : NB_JOB_TRAINING;
}

static nb_member_state worker_state(const nb_exchange *x, const nb_member *member)
{
    if (member->standing != NB_STAYING)
        return NB_MEMBER_DRAINING;
    if (!member->ready)
        return NB_MEMBER_LOADING;
    return nb_coordinator_lease_of(x->coordinator, member->id) ? NB_MEMBER_COMPUTING
                                                               : NB_MEMBER_IDLE;
}

nb_fleet_status nb_exchange_status(nb_exchange *exchange)
{
    nb_exchange_lock(exchange);
    nb_fleet_status status = {
        .state = job_state(exchange),
        .error = exchange->error,
        .obstacle = exchange->obstacle,
        .giving_up = exchange->giving_up,
        .steps_finished = exchange->steps_finished,
        .micro_batch_count = exchange->micro_batch_count,
        .history = exchange->roll.history,
        .workers = nb_alloc((size_t)exchange->roll.member_count, sizeof(nb_worker_status)),
    };
    for (const nb_member *m = exchange->roll.members; m; m = m->next)
        status.workers[status.worker_count++] =
            (nb_worker_status){.identity = m->identity,
                               .state = worker_state(exchange, m),
                               .counted_count = m->counted_count,
                               .figures = m->figures};
    nb_exchange_unlock(exchange);
    return status;
}
