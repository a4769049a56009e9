/* Sends the adapter, any tokenizer and the metrics, of the last finished step or of the best. */
#include <stdlib.h>

#include "base/log.h"
#include "rpc/messages/job_description.h"
#include "server/service/handlers.h"
#include "server/storage/job_card.h"

static nb_rpc_code send_bytes(nb_call *call, Nibble__V1__FetchPart__PartCase kind,
                              const void *bytes, size_t size_bytes, nb_error *err)
{
    Nibble__V1__FetchPart part = NIBBLE__V1__FETCH_PART__INIT;
    part.part_case = kind;
    ProtobufCBinaryData *field = &part.adapter; /* the kinds are one union of byte strings */
    nb_rpc_code code = NB_RPC_OK;
    for (size_t at = 0; code == NB_RPC_OK && at < size_bytes; at += NB_CHUNK_BYTES) {
        *field =
            (ProtobufCBinaryData){NB_MIN(size_bytes - at, NB_CHUNK_BYTES), (uint8_t *)bytes + at};
        code = nb_reply(call, &part.base, err);
    }
    return code;
}

static size_t adapter_bytes(const nb_job_snapshot *snapshot)
{
    return (size_t)snapshot->adapter.value_count * sizeof(float);
}

static nb_rpc_code send_header(nb_call *call, const nb_live_job *live,
                               const nb_job_snapshot *snapshot, nb_error *err)
{
    const nb_job *job = live->job;
    nb_hash hash = nb_hash_of(snapshot->adapter.values, adapter_bytes(snapshot));
    nb_card card = nb_job_card(job, live->output, &snapshot->adapter, snapshot->step);
    Nibble__V1__FetchHeader header = NIBBLE__V1__FETCH_HEADER__INIT;
    header.step = (uint32_t)snapshot->step;
    header.total_steps = (uint32_t)job->total_steps;
    header.model = nb_printable_copy(job->settings.model);
    header.model_config =
        (ProtobufCBinaryData){job->config_json.size, (uint8_t *)job->config_json.data};
    header.lora = nb_lora_message(job->adapter, &job->config);
    header.adapter_hash = nb_hash_field(&hash);
    header.model_commit = (char *)card.commit;
    header.summary = (char *)card.summary;
    header.training_json = json_dumps(card.record, 0);
    Nibble__V1__FetchPart part = NIBBLE__V1__FETCH_PART__INIT;
    part.part_case = NIBBLE__V1__FETCH_PART__PART_HEADER;
    part.header = &header;

    nb_rpc_code code = nb_reply(call, &part.base, err);
    free(header.training_json);
    free(header.model);
    nb_message_free(header.lora);
    nb_job_card_free(&card);
    return code;
}

static nb_rpc_code send_result(nb_call *call, const nb_live_job *live,
                               const nb_job_snapshot *snapshot, const nb_buffer *metrics,
                               nb_error *err)
{
    nb_rpc_code code = send_header(call, live, snapshot, err);
    if (code == NB_RPC_OK)
        code = send_bytes(call, NIBBLE__V1__FETCH_PART__PART_ADAPTER, snapshot->adapter.values,
                          adapter_bytes(snapshot), err);
    if (code == NB_RPC_OK)
        code = send_bytes(call, NIBBLE__V1__FETCH_PART__PART_METRICS, metrics->data, metrics->size,
                          err);
    const nb_tokenizer_texts *texts = &live->job->tokenizer;
    if (code == NB_RPC_OK)
        code = send_bytes(call, NIBBLE__V1__FETCH_PART__PART_TOKENIZER, texts->tokenizer.data,
                          texts->tokenizer.size, err);
    if (code == NB_RPC_OK)
        code = send_bytes(call, NIBBLE__V1__FETCH_PART__PART_TOKENIZER_CONFIG, texts->config.data,
                          texts->config.size, err);
    return code;
}

static nb_rpc_code fetch(nb_call *call, const nb_live_job *live, bool is_best, nb_error *err)
{
    nb_job_snapshot snapshot = {0};
    nb_buffer metrics = {0};
    nb_rpc_code code = NB_RPC_INTERNAL;
    if (!nb_job_has_adapter(live->job))
        code = nb_refuse(err, NB_RPC_FAILED_PRECONDITION,
                         "this adapter starts from the base's weights, which are still loading; "
                         "try again later");
    else if (!nb_job_take_snapshot(live->job, &snapshot,
                                   is_best ? NB_SNAPSHOT_BEST : NB_SNAPSHOT_ADAPTER, err))
        code = NB_RPC_INTERNAL;
    else if (is_best && snapshot.step == 0)
        code =
            nb_refuse(err, NB_RPC_FAILED_PRECONDITION,
                      "there has been no evaluation, so no adapter is the best; leave out --best");
    else if (nb_output_folder_read_metrics(live->output, &metrics, snapshot.step, err))
        code = send_result(call, live, &snapshot, &metrics, err);
    nb_buffer_free(&metrics);
    nb_job_snapshot_free(&snapshot);
    return code;
}

nb_rpc_code nb_handle_fetch(void *context, nb_call *call, const void *message, nb_error *err)
{
    nb_service *service = context;
    const Nibble__V1__FetchRequest *request = message;
    nb_named_job job;
    /* Each holds a copy of the adapter. */
    nb_rpc_code code =
        ++service->fetch_count > NB_MAX_FETCHES
            ? nb_refuse(err, NB_RPC_RESOURCE_EXHAUSTED, "others are fetching; try again later")
            : nb_borrow_job(service, &job, request->job, call, NB_TO_FETCH, err);
    if (code == NB_RPC_OK) {
        code = fetch(call, job.live, request->best, err);
        nb_give_back_job(service, &job);
    }
    service->fetch_count--;
    return code;
}
