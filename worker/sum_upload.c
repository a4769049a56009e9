#include "worker/sum_upload.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "rpc/messages/gradient_codec.h"

struct nb_sum_upload {
    nb_session *session;
    nb_node *node;
    const nb_workload *workload;
    Nibble__V1__ContributionHeader *header;
    pthread_t thread;

    pthread_mutex_t lock; /* guards the two below */
    nb_call *call;        /* NULL until there is something to send */
    bool is_abandoned;

    int64_t *values; /* [a stage's] */
    uint8_t *packed; /* a chunk */
    nb_hasher *hasher;
    uint64_t packed_bytes;
    double idle_seconds;
    bool device_failed;
    nb_error error;
};

/* An open call takes a place in the server's staging memory, so it is opened as late as can be. */
static bool send_part(nb_sum_upload *u, const Nibble__V1__ContributionPart *part)
{
    pthread_mutex_lock(&u->lock);
    bool is_wanted = !u->is_abandoned, opens = is_wanted && !u->call;
    if (opens)
        u->call = nb_client_start(nb_session_client(u->session), NB_METHOD("Contribute"), NULL,
                                  NB_NO_TIMEOUT);
    pthread_mutex_unlock(&u->lock);

    Nibble__V1__ContributionPart first = NIBBLE__V1__CONTRIBUTION_PART__INIT;
    first.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_HEADER;
    first.header = u->header;
    return is_wanted && (!opens || nb_call_send(u->call, &first.base)) &&
           nb_call_send(u->call, &part->base);
}

static bool send_stage(nb_sum_upload *u, nb_span stage)
{
    double asked_seconds = nb_now_seconds();
    u->device_failed = !nb_node_read_sum(u->node, u->values, stage, &u->error);
    if (u->call)
        u->idle_seconds += nb_now_seconds() - asked_seconds;

    Nibble__V1__GradientChunk chunk = NIBBLE__V1__GRADIENT_CHUNK__INIT;
    Nibble__V1__ContributionPart part = NIBBLE__V1__CONTRIBUTION_PART__INIT;
    part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_CHUNK;
    part.chunk = &chunk;
    bool ok = !u->device_failed;
    for (int64_t at = 0; ok && at < stage.count; at += NB_GRADIENT_CHUNK_VALUES) {
        chunk.first_value = (uint64_t)(stage.first + at);
        chunk.value_count = (uint32_t)NB_MIN(stage.count - at, NB_GRADIENT_CHUNK_VALUES);
        chunk.packed = (ProtobufCBinaryData){
            nb_gradient_pack(u->packed, u->values + at, chunk.value_count), u->packed};
        nb_hasher_add(u->hasher, chunk.packed.data, chunk.packed.len);
        u->packed_bytes += chunk.packed.len;
        ok = send_part(u, &part);
        nb_session_note_transfer(u->session);
    }
    return ok;
}

/* A broken stream just ends the loop, and shows in the call's status. */
static void *send_stages(void *argument)
{
    nb_sum_upload *u = argument;
    bool goes_on = (nb_work_kind)u->header->work == NB_WORK_GRADIENT;
    for (int32_t stage = nb_head_stage(&u->workload->config); goes_on && stage >= 0; stage--) {
        nb_span span = nb_span_of(u->workload, stage);
        goes_on = span.count == 0 || send_stage(u, span);
    }
    return NULL;
}

nb_sum_upload *nb_sum_upload_start(nb_session *session, nb_node *node, const nb_workload *workload,
                                   Nibble__V1__ContributionHeader *header)
{
    int64_t widest = 0;
    for (int32_t stage = 0; stage < nb_shard_count(&workload->config); stage++)
        widest = NB_MAX(widest, nb_span_of(workload, stage).count);
    nb_sum_upload *upload = nb_alloc(1, sizeof *upload);
    *upload = (nb_sum_upload){
        .session = session,
        .node = node,
        .workload = workload,
        .header = header,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .values = nb_alloc((size_t)widest, sizeof(int64_t)),
        .packed = nb_alloc(nb_gradient_packed_limit(NB_GRADIENT_CHUNK_VALUES), 1),
        .hasher = nb_hasher_new(),
    };
    int failure = pthread_create(&upload->thread, NULL, send_stages, upload);
    NB_ASSERT(!failure);
    return upload;
}

static void free_upload(nb_sum_upload *u)
{
    if (u->call)
        nb_call_discard(u->call);
    nb_hasher_free(u->hasher);
    free(u->packed);
    free(u->values);
    free(u);
}

static void send_losses(nb_sum_upload *u, const nb_micro_batch *batch)
{
    Nibble__V1__ContributionPart part = NIBBLE__V1__CONTRIBUTION_PART__INIT;
    part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_LOSSES;
    int32_t count = nb_count_targets(batch);
    for (int32_t at = 0; at < count; at += NB_MAX_PART_LOSSES) {
        part.losses.data = (uint8_t *)(batch->losses + at);
        part.losses.len = (size_t)NB_MIN(count - at, NB_MAX_PART_LOSSES) * sizeof(float);
        nb_hasher_add(u->hasher, part.losses.data, part.losses.len);
        u->packed_bytes += part.losses.len;
        send_part(u, &part);
        nb_session_note_transfer(u->session);
    }
}

static nb_rpc_code conclude(nb_sum_upload *u, Nibble__V1__ContributionTrailer trailer,
                            nb_micro_batch *const *batches, nb_error *err)
{
    if (u->device_failed) {
        *err = u->error;
        nb_fail_for_now(err);
        return NB_RPC_FAILED_PRECONDITION;
    }
    for (size_t i = 0; i < trailer.n_micro_batches; i++)
        if (batches[i]->losses)
            send_losses(u, batches[i]);
    nb_hash checksum = nb_hasher_result(u->hasher);
    trailer.checksum = nb_hash_field(&checksum);
    trailer.packed_bytes = u->packed_bytes;
    trailer.idle_ms = (uint32_t)(1000 * u->idle_seconds);
    Nibble__V1__ContributionPart part = NIBBLE__V1__CONTRIBUTION_PART__INIT;
    part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_TRAILER;
    part.trailer = &trailer;
    send_part(u, &part);

    void *reply = NULL;
    nb_rpc_code code = nb_call_finish_with_reply(u->call, &reply,
                                                 &nibble__v1__contribution_reply__descriptor, err);
    u->call = NULL;
    nb_message_free(reply);
    return code;
}

nb_outcome nb_sum_upload_finish(nb_sum_upload *upload, Nibble__V1__ContributionTrailer trailer,
                                nb_micro_batch *const *batches, nb_error *err)
{
    pthread_join(upload->thread, NULL);
    nb_rpc_code code = conclude(upload, trailer, batches, err);
    /* The server evicts a silent upload, and a slow backward pass or a choked network is silent. */
    if (code == NB_RPC_CANCELLED) {
        nb_hasher_free(upload->hasher);
        upload->hasher = nb_hasher_new();
        upload->packed_bytes = 0;
        upload->idle_seconds = 0;
        send_stages(upload);
        code = conclude(upload, trailer, batches, err);
    }
    free_upload(upload);
    return nb_outcome_of(code);
}

void nb_sum_upload_abandon(nb_sum_upload *upload)
{
    if (!upload)
        return;
    pthread_mutex_lock(&upload->lock);
    upload->is_abandoned = true;
    if (upload->call)
        nb_call_cancel(upload->call);
    pthread_mutex_unlock(&upload->lock);
    pthread_join(upload->thread, NULL);
    free_upload(upload);
}
