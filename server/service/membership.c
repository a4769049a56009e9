/* Joining, leaving, and the download of the base. */
#include "base/log.h"
#include "base/wording.h"
#include "rpc/messages/job_description.h"
#include "server/service/handlers.h"

static void send_welcome(const nb_service *service, nb_call *call, uint64_t worker_id, uint64_t job)
{
    const nb_base *base = service->base;
    nb_welcome_message message;
    nb_welcome_message_make(&message, base->packed->shards, base->packed->shard_count,
                            &base->config_json);
    message.welcome.worker_id = worker_id;
    message.welcome.precision = (Nibble__V1__Precision)base->precision;
    message.welcome.job = nb_fleet_describe_job(service->fleet, job);

    Nibble__V1__JobEvent event = NIBBLE__V1__JOB_EVENT__INIT;
    event.event_case = NIBBLE__V1__JOB_EVENT__EVENT_WELCOME;
    event.welcome = &message.welcome;
    nb_call_send(call, &event.base);
    nb_message_free(message.welcome.job);
}

static bool send_news(nb_call *call, nb_notice *notice)
{
    Nibble__V1__JobEvent event = NIBBLE__V1__JOB_EVENT__INIT;
    Nibble__V1__Dismissal dismissal = NIBBLE__V1__DISMISSAL__INIT;
    Nibble__V1__JobEnded ended = NIBBLE__V1__JOB_ENDED__INIT;
    Nibble__V1__Shard shard = nb_shard_message(&notice->shard);
    Nibble__V1__NextTurn next_turn = nb_next_turn_message(notice->job, &notice->adapter);
    if (notice->kind == NB_NOTICE_NEXT_TURN) {
        event.event_case = NIBBLE__V1__JOB_EVENT__EVENT_NEXT_TURN;
        event.next_turn = &next_turn;
    } else if (notice->kind == NB_NOTICE_SHARD) {
        event.event_case = NIBBLE__V1__JOB_EVENT__EVENT_PACKED_SHARD;
        event.packed_shard = &shard;
    } else if (notice->kind == NB_NOTICE_CANCEL) {
        event.event_case = NIBBLE__V1__JOB_EVENT__EVENT_CANCELLED_LEASE;
        event.cancelled_lease = notice->lease;
    } else if (notice->kind == NB_NOTICE_DISMISSAL) {
        dismissal.error = notice->error.message;
        event.event_case = NIBBLE__V1__JOB_EVENT__EVENT_DISMISSAL;
        event.dismissal = &dismissal;
    } else {
        ended.error = notice->error.message;
        ended.stopped = notice->ending == NB_STOPPED;
        event.event_case = NIBBLE__V1__JOB_EVENT__EVENT_ENDED;
        event.ended = &ended;
    }
    return nb_call_send(call, &event.base);
}

/* Returns whether the worker got its last word. */
static bool keep_informed(const nb_service *service, nb_call *call, uint64_t id,
                          const nb_identity *who)
{
    nb_notice notice;
    while (nb_fleet_await_notice(service->fleet, call, id, &notice)) {
        if (notice.kind == NB_NOTICE_WELCOME) {
            nb_log("worker %s joined with %u device%s (%s)", who->name, who->device_count,
                   nb_plural(who->device_count), who->device_kind);
            send_welcome(service, call, id, notice.job);
        } else if (notice.kind < NB_NOTICE_DISMISSAL) {
            send_news(call, &notice);
        } else {
            return send_news(call, &notice);
        }
    }
    return false;
}

nb_rpc_code nb_handle_join(void *context, nb_call *call, const void *message, nb_error *err)
{
    const nb_service *service = context;
    const Nibble__V1__JoinRequest *request = message;
    if (request->protocol_version != NB_PROTOCOL_VERSION) {
        nb_fail(err,
                "the worker speaks protocol version %u and the server version %d; run one "
                "version of nibble everywhere",
                request->protocol_version, NB_PROTOCOL_VERSION);
        return NB_RPC_FAILED_PRECONDITION;
    }
    nb_identity who;
    if (!nb_identity_from_message(&who, request, (Nibble__V1__Precision)service->base->precision,
                                  err))
        return NB_RPC_INVALID_ARGUMENT;

    uint64_t id = 0;
    nb_rpc_code code = nb_fleet_join(service->fleet, &who, &id, err);
    if (code != NB_RPC_OK)
        return code;
    bool informed = keep_informed(service, call, id, &who);
    nb_fleet_leave(service->fleet, id, informed);
    return informed ? NB_RPC_OK : nb_refuse(err, NB_RPC_CANCELLED, "cancelled");
}

nb_rpc_code nb_handle_leave(void *context, nb_call *call, const void *message, nb_error *err)
{
    const nb_service *service = context;
    const Nibble__V1__LeaveRequest *request = message;
    nb_fleet_drain(service->fleet, request->worker_id, NULL);
    return nb_reply_empty(call, err);
}

nb_rpc_code nb_handle_give_up(void *context, nb_call *call, const void *message, nb_error *err)
{
    const nb_service *service = context;
    nb_fleet_note_giving_up(service->fleet, message);
    return nb_reply_empty(call, err);
}

nb_rpc_code nb_handle_get_shard(void *context, nb_call *call, const void *message, nb_error *err)
{
    const nb_service *service = context;
    const Nibble__V1__ShardRequest *request = message;
    nb_hash hash;
    if (!nb_hash_from_field(&hash, request->hash))
        return nb_refuse(err, NB_RPC_NOT_FOUND, "the base has no such shard");

    const nb_base *base = service->base;
    nb_shelf *shelf = base->shelf;
    nb_shard_origin origin = {nb_model_source_folder(base->source), &base->config, base->quant};
    if (!nb_shelf_verify(shelf, hash, &origin, err))
        return NB_RPC_FAILED_PRECONDITION;
    nb_buffer chunk = {0};
    nb_rpc_code code = NB_RPC_OK;
    for (size_t at = 0, left_bytes = 1; code == NB_RPC_OK && left_bytes > 0; at += chunk.size) {
        nb_traffic_give_way(service->traffic);
        code = nb_shelf_read(shelf, hash, at, NB_CHUNK_BYTES, &chunk, &left_bytes)
                   ? nb_reply_chunk(call, (const uint8_t *)chunk.data, chunk.size, err)
                   : nb_refuse(err, NB_RPC_NOT_FOUND, "the base has no such shard");
    }
    nb_buffer_free(&chunk);
    return code;
}
