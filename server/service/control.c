/* An operator's changes to a job. */
#include <stdlib.h>

#include "server/service/handlers.h"

typedef struct {
    uint32_t step;
    char *checkpoint; /* or NULL */
} outcome;

/* Frees the outcome. */
static nb_rpc_code confirm(nb_call *call, nb_rpc_code code, outcome done, nb_error *err)
{
    Nibble__V1__ControlReply reply = NIBBLE__V1__CONTROL_REPLY__INIT;
    reply.step = done.step;
    reply.checkpoint = nb_printable_copy(done.checkpoint ? done.checkpoint : "");
    if (code == NB_RPC_OK)
        code = nb_reply(call, &reply.base, err);
    free(reply.checkpoint);
    free(done.checkpoint);
    return code;
}

static nb_rpc_code too_late(nb_error *err)
{
    return nb_refuse(err, NB_RPC_FAILED_PRECONDITION, "the job is over");
}

/* -- A job that is running -- */

static nb_rpc_code set_paused(const nb_live_job *live, bool paused, outcome *done, nb_error *err)
{
    if (!nb_exchange_set_paused(live->exchange, paused))
        return too_late(err);
    nb_log("%s", paused ? "paused" : "resumed");
    done->step = (uint32_t)nb_job_steps_done(live->job);
    return NB_RPC_OK;
}

static nb_rpc_code save(const nb_live_job *live, outcome *done, nb_error *err)
{
    if (!nb_checkpoint_saver_save(live->saver, &done->checkpoint, err))
        return NB_RPC_INTERNAL;
    done->step = (uint32_t)(done->checkpoint ? nb_checkpoint_saver_saved_step(live->saver)
                                             : nb_job_steps_done(live->job));
    return NB_RPC_OK;
}

static nb_rpc_code stop(const nb_live_job *live, outcome *done, nb_error *err)
{
    if (!nb_exchange_set_paused(live->exchange, true))
        return too_late(err);
    if (save(live, done, err) != NB_RPC_OK) {
        nb_fail_at(err, "the job is paused, not stopped, since it cannot be saved");
        return NB_RPC_INTERNAL;
    }
    nb_exchange_end(live->exchange, NB_STOPPED, NULL);
    return NB_RPC_OK;
}

/* -- Any job -- */

typedef enum { PAUSE, RESUME, SAVE, STOP } command;

static nb_rpc_code control_running(const nb_live_job *live, command what, outcome *done,
                                   nb_error *err)
{
    if (what == SAVE)
        return save(live, done, err);
    return what == STOP ? stop(live, done, err) : set_paused(live, what == PAUSE, done, err);
}

/* It was saved as it stopped running. */
static nb_rpc_code control_resting(nb_job_state state, command what, nb_error *err)
{
    if (what != PAUSE)
        return NB_RPC_OK;
    return nb_job_state_is_final(state)
               ? too_late(err)
               : nb_refuse(err, NB_RPC_FAILED_PRECONDITION,
                           "the job is not running; nibble stop keeps it from starting");
}

static nb_rpc_code control(const nb_service *service, nb_call *call,
                           const Nibble__V1__ControlRequest *request, command what, nb_error *err)
{
    nb_named_job job;
    nb_rpc_code code = nb_borrow_job(service, &job, request->job, call, NB_IF_RUNNING, err);
    if (code != NB_RPC_OK)
        return code;
    outcome done = {.step = job.loan.step};
    bool moves_in_queue = service->jobs && (what == STOP || what == RESUME);
    bool rests =
        !job.live || (moves_in_queue && nb_exchange_ending(job.live->exchange) != NB_RUNNING);
    code = rests ? control_resting(job.loan.state, what, err)
                 : control_running(job.live, what, &done, err);
    nb_give_back_job(service, &job);
    if (code == NB_RPC_OK && moves_in_queue && (what == STOP || rests))
        code = nb_job_list_set_queued(service->jobs, request->job, call, what == RESUME, &done.step,
                                      err);
    return confirm(call, code, done, err);
}

nb_rpc_code nb_handle_pause(void *context, nb_call *call, const void *message, nb_error *err)
{
    return control(context, call, message, PAUSE, err);
}

nb_rpc_code nb_handle_resume(void *context, nb_call *call, const void *message, nb_error *err)
{
    return control(context, call, message, RESUME, err);
}

nb_rpc_code nb_handle_save(void *context, nb_call *call, const void *message, nb_error *err)
{
    return control(context, call, message, SAVE, err);
}

nb_rpc_code nb_handle_stop(void *context, nb_call *call, const void *message, nb_error *err)
{
    const nb_service *service = context;
    const Nibble__V1__ControlRequest *request = message;
    if (!service->jobs || *request->job || nb_call_caller(call)->role != NB_ROLE_ADMIN)
        return control(service, call, request, STOP, err);
    nb_rpc_code code = nb_job_list_close_if_idle(service->jobs, call, err);
    if (code != NB_RPC_OK)
        return code;
    nb_fleet_stop(service->fleet);
    return confirm(call, NB_RPC_OK, (outcome){0}, err);
}

nb_rpc_code nb_handle_drain(void *context, nb_call *call, const void *message, nb_error *err)
{
    const nb_service *service = context;
    const Nibble__V1__DrainRequest *request = message;
    outcome done = {.step = service->only ? (uint32_t)nb_job_steps_done(service->only->job) : 0};
    if (nb_fleet_drain(service->fleet, 0, request->name) > 0)
        return confirm(call, NB_RPC_OK, done, err);
    nb_fail(err, "no worker is named \"%.64s\"; nibble status lists them", request->name);
    return NB_RPC_NOT_FOUND;
}
