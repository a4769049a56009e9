/* The calls of the training API. */
#include "server/api/named_states.h"
#include "server/service/handlers.h"

/* Of all open calls together. */
#define MAX_HELD_BYTES ((size_t)512 << 20)

/* `held_bytes` is what this call has added to the service's count. */
static nb_rpc_code receive_data(nb_service *service, nb_call *call, nb_learn_call *request,
                                size_t *held_bytes, nb_error *err)
{
    for (;;) {
        size_t added_bytes = request->frames.size - *held_bytes;
        *held_bytes += added_bytes;
        service->call_bytes += added_bytes;
        if (service->call_bytes > MAX_HELD_BYTES)
            return nb_refuse(err, NB_RPC_RESOURCE_EXHAUSTED,
                             "the server holds too many calls; try again later");
        Nibble__V1__LearnPart *part = nb_call_receive(call, &nibble__v1__learn_part__descriptor);
        if (!part)
            return nb_refuse(err, NB_RPC_DATA_LOSS, "the call was cut short");
        bool has_ended = part->part_case == NIBBLE__V1__LEARN_PART__PART_END;
        bool ok = has_ended || nb_learn_call_add(request, part, err);
        nb_message_free(part);
        if (has_ended || !ok)
            return ok ? NB_RPC_OK : NB_RPC_INVALID_ARGUMENT;
    }
}

/* A state is its job's, which may be another user's. */
static nb_rpc_code check_state(const nb_service *service, const nb_call *call,
                               const nb_learn_call *request, nb_error *err)
{
    const char *text = nb_learn_call_state(request);
    nb_state_name name;
    if (!text)
        return NB_RPC_OK;
    if (!nb_state_name_parse(&name, text, request->header->job, err))
        return NB_RPC_INVALID_ARGUMENT;
    json_t *settings;
    nb_rpc_code code = nb_job_list_learner_settings(service->jobs, &settings, name.job, call, err);
    json_decref(settings);
    return code;
}

static nb_rpc_code answer_call(const nb_service *service, nb_call *call,
                               const nb_learn_call *request, nb_buffer *answer, nb_error *err)
{
    nb_named_job job;
    nb_rpc_code code = nb_borrow_learner(service, &job, request->header->job, call, err);
    bool finishes = request->header->call_case == NIBBLE__V1__LEARN_HEADER__CALL_FINISH;
    if (finishes && job.loan.state == NB_JOB_FINISHED && code == NB_RPC_FAILED_PRECONDITION) {
        nb_answer_add_result(answer, (int32_t)job.loan.step, 0, 0);
        return NB_RPC_OK;
    }
    if (code != NB_RPC_OK)
        return code;
    code = check_state(service, call, request, err);
    if (code == NB_RPC_OK)
        code = nb_driver_answer(job.loan.hosted->driver, call, request, answer, err);
    nb_give_back_job(service, &job);
    return code;
}

static nb_rpc_code send_answer(nb_call *call, const nb_buffer *answer, nb_error *err)
{
    nb_rpc_code code = NB_RPC_OK;
    size_t offset = 0;
    for (Nibble__V1__LearnReply *reply;
         code == NB_RPC_OK &&
         (reply = nb_frame_next(answer, &offset, &nibble__v1__learn_reply__descriptor));) {
        code = nb_reply(call, &reply->base, err);
        nb_message_free(reply);
    }
    return code;
}

nb_rpc_code nb_handle_learn(void *context, nb_call *call, const void *message, nb_error *err)
{
    nb_service *service = context;
    nb_learn_call request = {0};
    nb_buffer answer = {0};
    size_t held_bytes = 0;
    nb_rpc_code code = nb_check_takes_jobs(service, err);
    if (code == NB_RPC_OK)
        code = nb_learn_call_add(&request, message, err)
                   ? receive_data(service, call, &request, &held_bytes, err)
                   : NB_RPC_INVALID_ARGUMENT;
    if (code == NB_RPC_OK)
        code = answer_call(service, call, &request, &answer, err);
    nb_learn_call_free(&request);
    if (code == NB_RPC_OK)
        code = send_answer(call, &answer, err);
    nb_buffer_free(&answer);
    service->call_bytes -= held_bytes;
    return code;
}

/* -- Text -- */

/* One of the two requests is NULL. */
static nb_rpc_code convert(const nb_service *service, nb_call *call, const char *name,
                           const Nibble__V1__EncodeRequest *encode,
                           const Nibble__V1__DecodeRequest *decode, nb_error *err)
{
    nb_named_job job;
    nb_rpc_code code = nb_borrow_learner(service, &job, name, call, err);
    if (code != NB_RPC_OK)
        return code;
    const nb_codec *codec;
    void *reply = NULL;
    code = nb_driver_codec(job.loan.hosted->driver, call, &codec, err);
    if (code == NB_RPC_OK)
        reply = encode ? (void *)nb_codec_encode(codec, encode, err)
                       : (void *)nb_codec_decode(codec, decode, err);
    nb_give_back_job(service, &job);
    if (code == NB_RPC_OK)
        code = reply ? nb_reply(call, reply, err) : NB_RPC_INVALID_ARGUMENT;
    nb_message_free(reply);
    return code;
}

nb_rpc_code nb_handle_encode(void *context, nb_call *call, const void *message, nb_error *err)
{
    const Nibble__V1__EncodeRequest *request = message;
    return convert(context, call, request->job, request, NULL, err);
}

nb_rpc_code nb_handle_decode(void *context, nb_call *call, const void *message, nb_error *err)
{
    const Nibble__V1__DecodeRequest *request = message;
    return convert(context, call, request->job, NULL, request, err);
}
