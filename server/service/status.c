/* What an operator sees of the server and its jobs. */
#include "server/monitor/status.h"

#include <stdlib.h>

#include "base/memory.h"
#include "server/service/handlers.h"

Nibble__V1__Status *nb_service_status(const nb_service *service)
{
    if (service->only)
        return nb_status_take(service->only);
    Nibble__V1__Status *status =
        nb_status_of_fleet(service->fleet, service->activity, service->base->model);
    nb_job_list_summarize(service->jobs, status);
    return status;
}

static nb_rpc_code take_status(const nb_service *service, const Nibble__V1__StatusRequest *request,
                               Nibble__V1__Status **status, nb_error *err)
{
    if (service->jobs && *request->job)
        return nb_job_list_status(service->jobs, request->job, status, err);
    nb_rpc_code code = service->only ? nb_check_only_job(service, request->job, err) : NB_RPC_OK;
    *status = code == NB_RPC_OK ? nb_service_status(service) : NULL;
    return code;
}

nb_rpc_code nb_handle_get_status(void *context, nb_call *call, const void *message, nb_error *err)
{
    Nibble__V1__Status *status;
    nb_rpc_code code = take_status(context, message, &status, err);
    if (code == NB_RPC_OK)
        code = nb_reply(call, &status->base, err);
    nb_message_free(status);
    return code;
}

static nb_hash hash_of(const Nibble__V1__Status *status)
{
    uint8_t *bytes = nb_alloc(nibble__v1__status__get_packed_size(status), 1);
    nb_hash hash = nb_hash_of(bytes, nibble__v1__status__pack(status, bytes));
    free(bytes);
    return hash;
}

/* It looks rather than being told, so no watcher, however slow, can hold up a step. */
nb_rpc_code nb_handle_watch_status(void *context, nb_call *call, const void *message, nb_error *err)
{
    nb_hash sent = {0};
    do {
        Nibble__V1__Status *status;
        nb_rpc_code code = take_status(context, message, &status, err);
        if (code != NB_RPC_OK)
            return code;
        nb_hash hash = hash_of(status);
        code = nb_hash_equal(hash, sent) ? NB_RPC_OK : nb_reply(call, &status->base, err);
        bool has_ended = nb_job_state_is_final(nb_job_state_of(status->state));
        nb_message_free(status);
        if (code != NB_RPC_OK || has_ended)
            return code;
        sent = hash;
    } while (nb_await_next_look(call));
    return nb_refuse(err, NB_RPC_CANCELLED, "cancelled");
}
