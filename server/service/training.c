/* The calls of a step. */
#include "base/clock.h"
#include "server/service/handlers.h"

/* Frees the grant's micro-batch. */
static nb_rpc_code send_grant(nb_call *call, bool is_member, nb_grant *grant, nb_error *err)
{
    if (!is_member)
        return nb_refuse(err, NB_RPC_ABORTED, "the job or this worker's membership is over");
    nb_grant_message message;
    nb_grant_message_make(&message, grant);
    nb_rpc_code code = nb_reply(call, &message.reply.base, err);
    nb_micro_batch_free(&grant->micro_batch);
    return code;
}

nb_rpc_code nb_handle_lease(void *context, nb_call *call, const void *message, nb_error *err)
{
    const nb_service *service = context;
    nb_grant grant;
    return send_grant(call, nb_fleet_lease(service->fleet, call, message, &grant), &grant, err);
}

nb_rpc_code nb_handle_extend_lease(void *context, nb_call *call, const void *message, nb_error *err)
{
    const nb_service *service = context;
    const Nibble__V1__ExtendLeaseRequest *request = message;
    if (request->lease_id == 0)
        return nb_refuse(err, NB_RPC_INVALID_ARGUMENT, "name the lease to extend");
    nb_grant grant;
    bool is_member =
        nb_fleet_extend_lease(service->fleet, request->worker_id, request->lease_id, &grant);
    return send_grant(call, is_member, &grant, err);
}

nb_rpc_code nb_handle_get_job(void *context, nb_call *call, const void *message, nb_error *err)
{
    const nb_service *service = context;
    const Nibble__V1__JobRequest *request = message;
    Nibble__V1__Job *job = nb_fleet_describe_job(service->fleet, request->job_id);
    nb_rpc_code code = job ? nb_reply(call, &job->base, err)
                           : nb_refuse(err, NB_RPC_NOT_FOUND, "that job is not running");
    nb_message_free(job);
    return code;
}

nb_rpc_code nb_handle_get_adapter(void *context, nb_call *call, const void *message, nb_error *err)
{
    const nb_service *service = context;
    const Nibble__V1__AdapterRequest *request = message;
    nb_hash hash;
    if (!nb_hash_from_field(&hash, request->hash))
        return nb_refuse(err, NB_RPC_INVALID_ARGUMENT, "a hash has 16 bytes");

    /* Copied a chunk at a time, so that a slow reader never holds up the next update. */
    nb_buffer chunk = {0};
    nb_rpc_code code = NB_RPC_OK;
    nb_traffic_begin_step_transfer(service->traffic);
    for (size_t at = 0, left_bytes = 1; code == NB_RPC_OK && left_bytes > 0; at += chunk.size) {
        code = nb_fleet_read_adapter(service->fleet, hash, at, &chunk, &left_bytes)
                   ? nb_reply_chunk(call, (const uint8_t *)chunk.data, chunk.size, err)
                   : nb_refuse(err, NB_RPC_ABORTED, "that adapter is not the current one");
        nb_traffic_note_step_bytes(service->traffic);
    }
    nb_traffic_end_step_transfer(service->traffic);
    nb_buffer_free(&chunk);
    return code;
}

nb_rpc_code nb_handle_report_progress(void *context, nb_call *call, const void *message,
                                      nb_error *err)
{
    const nb_service *service = context;
    nb_fleet_report_progress(service->fleet, message);
    return nb_reply_empty(call, err);
}

nb_rpc_code nb_handle_report_failure(void *context, nb_call *call, const void *message,
                                     nb_error *err)
{
    const nb_service *service = context;
    nb_fleet_report_failure(service->fleet, message);
    return nb_reply_empty(call, err);
}

/* Stops early, with NB_RPC_OK and no trailer, once the contribution can no longer count. */
static nb_rpc_code receive_parts(const nb_service *service, nb_call *call,
                                 const Nibble__V1__ContributionHeader *header,
                                 nb_contribution *contribution, nb_upload *upload, nb_error *err)
{
    nb_rpc_code code = NB_RPC_OK;
    while (code == NB_RPC_OK && !nb_contribution_trailer(contribution) &&
           nb_fleet_expects(service->fleet, header, &(nb_expectation){0})) {
        Nibble__V1__ContributionPart *part =
            nb_call_receive(call, &nibble__v1__contribution_part__descriptor);
        nb_upload_note_bytes(upload);
        code = part ? nb_contribution_stage(contribution, part, err)
                    : nb_refuse(err, NB_RPC_DATA_LOSS, "the contribution ended before its trailer");
    }
    nb_upload_note_end(upload);
    return code;
}

/* NULL if the call is over, or the contribution can no longer count. */
static nb_upload *await_place(const nb_service *service, nb_call *call,
                              const Nibble__V1__ContributionHeader *header,
                              nb_expectation *expected)
{
    while (nb_fleet_expects(service->fleet, header, expected)) {
        nb_upload *upload = nb_traffic_admit(service->traffic, call, expected->value_count);
        if (upload || nb_call_is_over(call))
            return upload;
    }
    return NULL;
}

static nb_rpc_code receive_contribution(const nb_service *service, nb_call *call,
                                        const Nibble__V1__ContributionHeader *header, bool *counts,
                                        nb_error *err)
{
    nb_expectation expected;
    nb_upload *upload = await_place(service, call, header, &expected);
    if (!upload)
        return NB_RPC_OK;
    int64_t start_ms = nb_now_ms();
    bool has_gradient = (nb_work_kind)header->work == NB_WORK_GRADIENT;
    nb_contribution *contribution = nb_contribution_new(has_gradient ? expected.value_count : 0,
                                                        expected.max_loss_count, upload);
    nb_rpc_code code = receive_parts(service, call, header, contribution, upload, err);
    if (!nb_contribution_trailer(contribution)) {
        nb_contribution_free(contribution);
        return code;
    }
    nb_hash digest = expected.is_audited ? nb_contribution_digest(contribution) : (nb_hash){0};
    int64_t link_ms = nb_now_ms() - start_ms - nb_contribution_trailer(contribution)->idle_ms;
    return nb_fleet_contribute(service->fleet, counts, header, contribution, digest,
                               NB_MAX(link_ms, 0), err)
               ? NB_RPC_OK
               : NB_RPC_INVALID_ARGUMENT;
}

nb_rpc_code nb_handle_contribute(void *context, nb_call *call, const void *message, nb_error *err)
{
    const nb_service *service = context;
    const Nibble__V1__ContributionPart *first = message;
    if (first->part_case != NIBBLE__V1__CONTRIBUTION_PART__PART_HEADER)
        return nb_refuse(err, NB_RPC_INVALID_ARGUMENT, "a contribution starts with its header");

    bool counts = false;
    nb_rpc_code code = receive_contribution(service, call, first->header, &counts, err);
    Nibble__V1__ContributionReply reply = NIBBLE__V1__CONTRIBUTION_REPLY__INIT;
    reply.counted = counts;
    return code == NB_RPC_OK ? nb_reply(call, &reply.base, err) : code;
}
