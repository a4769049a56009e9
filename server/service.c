#include "server/service.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"

static nb_rpc_code refuse(nb_error *err, nb_rpc_code code, const char *reason)
{
    nb_fail(err, "%s", reason);
    return code;
}

static nb_rpc_code reply_with(nb_call *call, const ProtobufCMessage *reply, nb_error *err)
{
    return nb_call_send(call, reply) ? NB_RPC_OK : refuse(err, NB_RPC_CANCELLED, "cancelled");
}

/* -- Join -- */

static bool copy_name(char *name, const char *claimed)
{
    if (!*claimed || strlen(claimed) > NB_MAX_NAME_BYTES)
        return false;
    snprintf(name, NB_MAX_NAME_BYTES + 1, "%s", claimed);
    nb_make_printable(name);
    return true;
}

static void send_welcome(nb_call *call, const nb_job *job, uint64_t worker_id)
{
    Nibble__V1__Shard shards[NB_MAX_LAYERS + 2], *shard_list[NB_COUNT(shards)];
    for (int32_t i = 0; i < job->base->shard_count; i++) {
        nibble__v1__shard__init(shard_list[i] = &shards[i]);
        shards[i].hash = nb_hash_field(&job->base->shards[i].hash);
        shards[i].size_bytes = job->base->shards[i].size_bytes;
    }
    Nibble__V1__Lora lora = NIBBLE__V1__LORA__INIT;
    lora.rank = (uint32_t)job->adapter->lora.rank;
    lora.alpha = job->adapter->lora.alpha;
    lora.use_rslora = job->adapter->lora.use_rslora;
    lora.dropout = job->adapter->lora.dropout;
    lora.targets =
        (ProtobufCBinaryData){(size_t)job->config.layer_count, job->adapter->lora.targets};

    Nibble__V1__Welcome welcome = NIBBLE__V1__WELCOME__INIT;
    welcome.worker_id = worker_id;
    welcome.job_id = job->id;
    welcome.model_config =
        (ProtobufCBinaryData){job->config_json.size, (uint8_t *)job->config_json.data};
    welcome.n_shards = (size_t)job->base->shard_count;
    welcome.shards = shard_list;
    welcome.lora = &lora;
    welcome.precision = (Nibble__V1__Precision)job->settings.precision;
    welcome.seed = job->settings.batches.seed;
    welcome.max_micro_batch_tokens = (uint32_t)job->limits.token_count;
    welcome.max_example_tokens = (uint32_t)job->limits.example_length;

    Nibble__V1__JobEvent event = NIBBLE__V1__JOB_EVENT__INIT;
    event.event_case = NIBBLE__V1__JOB_EVENT__EVENT_WELCOME;
    event.welcome = &welcome;
    nb_call_send(call, &event.base);
}

static bool send_end(nb_call *call, char *error)
{
    Nibble__V1__JobEnded ended = NIBBLE__V1__JOB_ENDED__INIT;
    ended.error = error;
    Nibble__V1__JobEvent event = NIBBLE__V1__JOB_EVENT__INIT;
    event.event_case = NIBBLE__V1__JOB_EVENT__EVENT_ENDED;
    event.ended = &ended;
    return nb_call_send(call, &event.base);
}

static nb_rpc_code join(void *context, nb_call *call, const void *message, nb_error *err)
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
    nb_identity who = {.process_id = request->process_id, .device_count = request->device_count};
    if (!copy_name(who.name, request->name) || !copy_name(who.device_kind, request->device_kind))
        return refuse(
            err, NB_RPC_INVALID_ARGUMENT,
            "a worker's name and device kind must each have 1 to 64 bytes; change --name");

    uint64_t id = nb_exchange_join(service->exchange, &who);
    if (nb_exchange_await_base(service->exchange, call)) {
        nb_log("worker %s joined with %u device%s (%s)", who.name, who.device_count,
               nb_plural(who.device_count), who.device_kind);
        send_welcome(call, service->job, id);
    }
    nb_error end;
    bool informed =
        nb_exchange_await_end(service->exchange, call, &end) && send_end(call, end.message);
    nb_exchange_leave(service->exchange, id, informed);
    return informed ? NB_RPC_OK : refuse(err, NB_RPC_CANCELLED, "cancelled");
}

/* -- Downloads -- */

static nb_rpc_code send_chunk(nb_call *call, const uint8_t *bytes, size_t size_bytes, nb_error *err)
{
    Nibble__V1__Chunk chunk = NIBBLE__V1__CHUNK__INIT;
    chunk.data = (ProtobufCBinaryData){size_bytes, (uint8_t *)bytes};
    return reply_with(call, &chunk.base, err);
}

static const nb_shard *find_shard(const nb_packed_model *base, ProtobufCBinaryData hash)
{
    for (int32_t i = 0; i < base->shard_count; i++)
        if (nb_field_is_hash(hash, base->shards[i].hash))
            return &base->shards[i];
    return NULL;
}

static nb_rpc_code get_shard(void *context, nb_call *call, const void *message, nb_error *err)
{
    const nb_service *service = context;
    const Nibble__V1__ShardRequest *request = message;
    if (!nb_exchange_await_base(service->exchange, call))
        return refuse(err, NB_RPC_ABORTED, "the job is over");
    const nb_shard *shard = find_shard(service->job->base, request->hash);
    if (!shard)
        return refuse(err, NB_RPC_NOT_FOUND, "this job has no such shard");

    nb_rpc_code code = NB_RPC_OK;
    for (size_t at = 0; code == NB_RPC_OK && at < shard->size_bytes; at += NB_CHUNK_BYTES)
        code =
            send_chunk(call, shard->data + at, NB_MIN(shard->size_bytes - at, NB_CHUNK_BYTES), err);
    return code;
}

static nb_rpc_code get_adapter(void *context, nb_call *call, const void *message, nb_error *err)
{
    const nb_service *service = context;
    const Nibble__V1__AdapterRequest *request = message;
    nb_hash hash;
    if (!nb_hash_from_field(&hash, request->hash))
        return refuse(err, NB_RPC_INVALID_ARGUMENT, "a hash has 16 bytes");

    /* Copied a chunk at a time, so that a slow reader never holds up the next update. */
    size_t size_bytes = (size_t)service->job->adapter->value_count * sizeof(float);
    uint8_t *bytes = nb_alloc(NB_MIN(size_bytes, NB_CHUNK_BYTES), 1);
    nb_rpc_code code = NB_RPC_OK;
    for (size_t at = 0; code == NB_RPC_OK && at < size_bytes; at += NB_CHUNK_BYTES) {
        size_t chunk_bytes = NB_MIN(size_bytes - at, NB_CHUNK_BYTES);
        code = nb_exchange_read_adapter(service->exchange, hash, bytes, at, chunk_bytes)
                   ? send_chunk(call, bytes, chunk_bytes, err)
                   : refuse(err, NB_RPC_ABORTED, "that adapter is not the current one");
    }
    free(bytes);
    return code;
}

/* -- Leases -- */

static nb_rpc_code grant_work(const nb_service *service, nb_call *call, uint64_t worker_id,
                              uint64_t lease_id, nb_error *err)
{
    nb_grant grant;
    if (!nb_exchange_lease(service->exchange, call, worker_id, lease_id, &grant))
        return refuse(err, NB_RPC_ABORTED, "the job or this worker's membership is over");

    Nibble__V1__MicroBatch batch = nb_micro_batch_message(&grant.micro_batch, (int32_t)grant.index);
    Nibble__V1__Step step = NIBBLE__V1__STEP__INIT;
    step.number = (uint64_t)grant.step;
    step.adapter_hash = nb_hash_field(&grant.adapter_hash);
    step.target_count = (uint64_t)grant.target_count;
    step.micro_batch_count = (uint32_t)grant.micro_batch_count;
    Nibble__V1__LeaseReply reply = NIBBLE__V1__LEASE_REPLY__INIT;
    if (grant.micro_batch.token_count > 0) {
        reply.micro_batch = &batch;
        reply.lease_id = grant.lease;
        reply.step = &step;
    }
    nb_rpc_code code = reply_with(call, &reply.base, err);
    nb_micro_batch_free(&grant.micro_batch);
    return code;
}

static nb_rpc_code lease(void *context, nb_call *call, const void *message, nb_error *err)
{
    const Nibble__V1__LeaseRequest *request = message;
    return grant_work(context, call, request->worker_id, 0, err);
}

static nb_rpc_code extend_lease(void *context, nb_call *call, const void *message, nb_error *err)
{
    const Nibble__V1__ExtendLeaseRequest *request = message;
    if (request->lease_id == 0)
        return refuse(err, NB_RPC_INVALID_ARGUMENT, "name the lease to extend");
    return grant_work(context, call, request->worker_id, request->lease_id, err);
}

/* -- Results -- */

static nb_rpc_code receive_parts(nb_call *call, nb_contribution *contribution, nb_error *err)
{
    nb_rpc_code code = NB_RPC_OK;
    while (code == NB_RPC_OK && !nb_contribution_trailer(contribution)) {
        Nibble__V1__ContributionPart *part =
            nb_call_receive(call, &nibble__v1__contribution_part__descriptor);
        code = part ? nb_contribution_stage(contribution, part, err)
                    : refuse(err, NB_RPC_DATA_LOSS, "the contribution ended before its trailer");
    }
    return code;
}

static nb_rpc_code contribute(void *context, nb_call *call, const void *message, nb_error *err)
{
    const nb_service *service = context;
    const Nibble__V1__ContributionPart *first = message;
    if (first->part_case != NIBBLE__V1__CONTRIBUTION_PART__PART_HEADER)
        return refuse(err, NB_RPC_INVALID_ARGUMENT, "a contribution starts with its header");

    Nibble__V1__ContributionReply reply = NIBBLE__V1__CONTRIBUTION_REPLY__INIT;
    const Nibble__V1__ContributionHeader *header = first->header;
    if (header->job_id == service->job->id && nb_exchange_expects(service->exchange, header)) {
        int64_t start_ms = nb_now_ms();
        nb_contribution *contribution = nb_contribution_new(service->job->adapter->value_count);
        nb_rpc_code code = receive_parts(call, contribution, err);
        if (code != NB_RPC_OK) {
            nb_contribution_free(contribution);
            return code;
        }
        reply.counted =
            nb_exchange_contribute(service->exchange, header, contribution, nb_now_ms() - start_ms);
    }
    return reply_with(call, &reply.base, err);
}

static nb_rpc_code report_failure(void *context, nb_call *call, const void *message, nb_error *err)
{
    const nb_service *service = context;
    nb_exchange_report_failure(service->exchange, message);
    Nibble__V1__FailureReply reply = NIBBLE__V1__FAILURE_REPLY__INIT;
    return reply_with(call, &reply.base, err);
}

/* -- Status -- */

static nb_rpc_code get_status(void *context, nb_call *call, const void *message, nb_error *err)
{
    (void)message;
    const nb_service *service = context;
    nb_snapshot now = nb_exchange_snapshot(service->exchange);
    Nibble__V1__WorkerStatus *workers = nb_alloc(now.worker_count, sizeof *workers);
    Nibble__V1__Status status = NIBBLE__V1__STATUS__INIT;
    status.state = (char *)now.state;
    status.step = (uint32_t)now.steps_finished;
    status.total_steps = (uint32_t)service->job->total_steps;
    status.loss = now.loss;
    status.tokens_per_second = now.tokens_per_second;
    status.model = nb_strdup(service->job->settings.model);
    nb_make_printable(status.model);
    status.error = now.error.message;
    status.n_workers = now.worker_count;
    status.workers = nb_alloc(now.worker_count, sizeof(Nibble__V1__WorkerStatus *));
    for (size_t i = 0; i < now.worker_count; i++) {
        nibble__v1__worker_status__init(status.workers[i] = &workers[i]);
        workers[i].name = now.workers[i].identity.name;
        workers[i].state = (char *)now.workers[i].state;
        workers[i].device_kind = now.workers[i].identity.device_kind;
        workers[i].device_count = now.workers[i].identity.device_count;
        workers[i].micro_batches = now.workers[i].counted_count;
    }
    nb_rpc_code code = reply_with(call, &status.base, err);
    free(status.model);
    free(status.workers);
    free(workers);
    free(now.workers);
    return code;
}

nb_listener_options nb_service_listener_options(nb_service *service)
{
    static const nb_method methods[] = {
        {NB_METHOD("Join"), &nibble__v1__join_request__descriptor, join},
        {NB_METHOD("GetShard"), &nibble__v1__shard_request__descriptor, get_shard},
        {NB_METHOD("Lease"), &nibble__v1__lease_request__descriptor, lease},
        {NB_METHOD("ExtendLease"), &nibble__v1__extend_lease_request__descriptor, extend_lease},
        {NB_METHOD("GetAdapter"), &nibble__v1__adapter_request__descriptor, get_adapter},
        {NB_METHOD("Contribute"), &nibble__v1__contribution_part__descriptor, contribute},
        {NB_METHOD("ReportFailure"), &nibble__v1__failure_report__descriptor, report_failure},
        {NB_METHOD("GetStatus"), &nibble__v1__status_request__descriptor, get_status},
    };
    return (nb_listener_options){
        .methods = methods, .method_count = NB_COUNT(methods), .context = service};
}
