#include "worker/sum_upload.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "rpc/messages/gradient_codec.h"
#include "rpc/messages/lease.h"

/* A chunk of the gradient or, without values, some of the losses. */
typedef struct piece {
    struct piece *next;
    uint64_t first_value;
    uint32_t value_count;
    size_t size_bytes;
    uint8_t bytes[];
} piece;

struct nb_sum_upload {
    nb_session *session;
    Nibble__V1__ContributionHeader *header;
    pthread_t packer, sender;

    /* The packer's, and then the sealer's. */
    nb_node *node;
    const nb_workload *workload;
    nb_hasher *hasher;
    uint64_t packed_bytes;
    bool is_packing, device_failed;
    nb_error device_error;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    piece *first, **end; /* kept to the last, as they may have to be sent again */
    Nibble__V1__ContributionTrailer *trailer; /* NULL until it is sealed */
    nb_call *call;                            /* NULL while there is none to cancel */
    bool is_abandoned, is_left_behind;
    double end_seconds;
    nb_rpc_code code;
    nb_error error;
};

/* -- Packing -- */

/* False once the upload is abandoned. */
static bool add_piece(nb_sum_upload *u, nb_span span, const void *bytes, size_t size_bytes)
{
    piece *added = nb_realloc(NULL, sizeof *added + size_bytes, 1);
    *added = (piece){NULL, (uint64_t)span.first, (uint32_t)span.count, size_bytes};
    memcpy(added->bytes, bytes, size_bytes);
    nb_hasher_add(u->hasher, bytes, size_bytes);
    u->packed_bytes += size_bytes;
    pthread_mutex_lock(&u->lock);
    *u->end = added;
    u->end = &added->next;
    bool is_wanted = !u->is_abandoned;
    pthread_cond_signal(&u->changed);
    pthread_mutex_unlock(&u->lock);
    return is_wanted;
}

static bool pack_stage(nb_sum_upload *u, nb_span stage, int64_t *values, uint8_t *packed)
{
    u->device_failed = !nb_node_read_sum(u->node, values, stage, &u->device_error);
    bool ok = !u->device_failed;
    for (int64_t at = 0; ok && at < stage.count; at += NB_GRADIENT_CHUNK_VALUES) {
        nb_span chunk = {stage.first + at, NB_MIN(stage.count - at, NB_GRADIENT_CHUNK_VALUES)};
        ok = add_piece(u, chunk, packed,
                       nb_gradient_pack(packed, values + at, (uint32_t)chunk.count));
    }
    return ok;
}

static void *pack_stages(void *argument)
{
    nb_sum_upload *u = argument;
    if ((nb_work_kind)u->header->work != NB_WORK_GRADIENT)
        return NULL;
    int64_t widest = 0;
    for (int32_t stage = 0; stage < nb_shard_count(&u->workload->config); stage++)
        widest = NB_MAX(widest, nb_span_of(u->workload, stage).count);
    int64_t *values = nb_alloc((size_t)widest, sizeof *values);
    uint8_t *packed = nb_alloc(nb_gradient_packed_limit(NB_GRADIENT_CHUNK_VALUES), 1);
    bool goes_on = true;
    for (int32_t stage = nb_head_stage(&u->workload->config); goes_on && stage >= 0; stage--) {
        nb_span span = nb_span_of(u->workload, stage);
        goes_on = span.count == 0 || pack_stage(u, span, values, packed);
    }
    free(packed);
    free(values);
    return NULL;
}

static void await_packer(nb_sum_upload *u)
{
    if (u->is_packing)
        pthread_join(u->packer, NULL);
    u->is_packing = false;
}

bool nb_sum_upload_seal(nb_sum_upload *upload, Nibble__V1__ContributionTrailer trailer,
                        nb_micro_batch *const *batches, nb_error *err)
{
    await_packer(upload);
    if (upload->device_failed) {
        *err = upload->device_error;
        return false;
    }
    const size_t most_bytes = NB_MAX_PART_LOSSES * sizeof(float);
    for (size_t i = 0; i < trailer.n_micro_batches; i++) {
        nb_results results = nb_results_of(batches[i]);
        for (size_t at = 0; at < results.size_bytes; at += most_bytes)
            add_piece(upload, (nb_span){0}, (const char *)results.bytes + at,
                      NB_MIN(results.size_bytes - at, most_bytes));
    }
    nb_hash checksum = nb_hasher_result(upload->hasher);
    trailer.checksum = nb_hash_field(&checksum);
    trailer.packed_bytes = upload->packed_bytes;
    pthread_mutex_lock(&upload->lock);
    upload->trailer = nb_message_copy(&trailer.base);
    pthread_cond_signal(&upload->changed);
    pthread_mutex_unlock(&upload->lock);
    return true;
}

/* -- Sending -- */

/* The piece that `link` leads to, or NULL after the last. False if the upload is abandoned. */
static bool await_piece(nb_sum_upload *u, piece *const *link, piece **next)
{
    pthread_mutex_lock(&u->lock);
    while (!*link && !u->trailer && !u->is_abandoned)
        pthread_cond_wait(&u->changed, &u->lock);
    *next = *link;
    bool is_wanted = !u->is_abandoned;
    pthread_mutex_unlock(&u->lock);
    return is_wanted;
}

static void set_call(nb_sum_upload *u, nb_call *call)
{
    pthread_mutex_lock(&u->lock);
    u->call = call;
    if (call && u->is_abandoned)
        nb_call_cancel(call);
    pthread_mutex_unlock(&u->lock);
}

static bool send_piece(nb_call *call, piece *sent)
{
    Nibble__V1__GradientChunk chunk = NIBBLE__V1__GRADIENT_CHUNK__INIT;
    chunk.first_value = sent->first_value;
    chunk.value_count = sent->value_count;
    chunk.packed = (ProtobufCBinaryData){sent->size_bytes, sent->bytes};
    Nibble__V1__ContributionPart part = NIBBLE__V1__CONTRIBUTION_PART__INIT;
    if (sent->value_count > 0) {
        part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_CHUNK;
        part.chunk = &chunk;
    } else {
        part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_LOSSES;
        part.losses = chunk.packed;
    }
    return nb_call_send(call, &part.base);
}

/* An open call takes a place in the server's staging memory, so it is opened as late as can be. A
 * broken stream shows in the call's status, which is read only once the upload is sealed. */
static nb_rpc_code send_once(nb_sum_upload *u, nb_error *err)
{
    piece *next;
    if (!await_piece(u, &u->first, &next))
        return NB_RPC_OK;
    nb_call *call = nb_client_start_in(nb_session_client(u->session), NB_LANE_UP,
                                       NB_METHOD("Contribute"), NULL, NB_NO_TIMEOUT);
    set_call(u, call);
    Nibble__V1__ContributionPart part = NIBBLE__V1__CONTRIBUTION_PART__INIT;
    part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_HEADER;
    part.header = u->header;
    bool is_open = nb_call_send(call, &part.base), is_wanted = true;
    double idle_seconds = 0;
    while (is_wanted && next) {
        is_open = is_open && send_piece(call, next);
        if (is_open)
            nb_session_note_transfer(u->session);
        double sent_seconds = nb_now_seconds();
        is_wanted = await_piece(u, &next->next, &next);
        idle_seconds += nb_now_seconds() - sent_seconds;
    }
    if (is_wanted) {
        u->trailer->idle_ms = (uint32_t)(1000 * idle_seconds);
        part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_TRAILER;
        part.trailer = u->trailer;
        nb_call_send(call, &part.base);
    }
    set_call(u, NULL);
    if (!is_wanted) {
        nb_call_discard(call);
        return NB_RPC_OK;
    }
    void *reply = NULL;
    nb_rpc_code code =
        nb_call_finish_with_reply(call, &reply, &nibble__v1__contribution_reply__descriptor, err);
    nb_message_free(reply);
    return code;
}

/* With the lock held. */
static void interrupt_if_failed(const nb_sum_upload *u)
{
    if (u->is_left_behind && !u->is_abandoned && u->code != NB_RPC_OK)
        nb_session_interrupt(u->session);
}

static void *send_pieces(void *argument)
{
    nb_sum_upload *u = argument;
    nb_rpc_code code = send_once(u, &u->error);
    /* The server evicts a silent upload, and a slow backward pass or a choked network is silent. */
    if (code == NB_RPC_CANCELLED)
        code = send_once(u, &u->error);
    pthread_mutex_lock(&u->lock);
    u->code = code;
    u->end_seconds = nb_now_seconds();
    interrupt_if_failed(u);
    pthread_mutex_unlock(&u->lock);
    return NULL;
}

/* -- Its life -- */

nb_sum_upload *nb_sum_upload_start(nb_session *session, nb_node *node, const nb_workload *workload,
                                   const Nibble__V1__ContributionHeader *header)
{
    nb_sum_upload *upload = nb_alloc(1, sizeof *upload);
    *upload = (nb_sum_upload){
        .session = session,
        .header = nb_message_copy(&header->base),
        .node = node,
        .workload = workload,
        .hasher = nb_hasher_new(),
        .is_packing = true,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .end = &upload->first,
    };
    int failure = pthread_create(&upload->packer, NULL, pack_stages, upload) ||
                  pthread_create(&upload->sender, NULL, send_pieces, upload);
    NB_ASSERT(!failure);
    return upload;
}

void nb_sum_upload_leave_behind(nb_sum_upload *upload)
{
    pthread_mutex_lock(&upload->lock);
    upload->is_left_behind = true;
    interrupt_if_failed(upload);
    pthread_mutex_unlock(&upload->lock);
}

uint64_t nb_sum_upload_lease(const nb_sum_upload *upload)
{
    return upload->header->lease_id;
}

double nb_sum_upload_end_seconds(nb_sum_upload *upload)
{
    pthread_mutex_lock(&upload->lock);
    double end_seconds = upload->end_seconds;
    pthread_mutex_unlock(&upload->lock);
    return end_seconds;
}

nb_outcome nb_sum_upload_finish(nb_sum_upload *upload, nb_error *err)
{
    await_packer(upload);
    pthread_join(upload->sender, NULL);
    nb_outcome outcome = nb_outcome_of(upload->code);
    if (outcome != NB_GO_ON)
        *err = upload->error;
    for (piece *p = upload->first, *next; p; p = next) {
        next = p->next;
        free(p);
    }
    nb_message_free(upload->trailer);
    nb_message_free(upload->header);
    nb_hasher_free(upload->hasher);
    free(upload);
    return outcome;
}

void nb_sum_upload_abandon(nb_sum_upload *upload)
{
    if (!upload)
        return;
    pthread_mutex_lock(&upload->lock);
    upload->is_abandoned = true;
    if (upload->call)
        nb_call_cancel(upload->call);
    pthread_cond_signal(&upload->changed);
    pthread_mutex_unlock(&upload->lock);
    nb_sum_upload_finish(upload, &(nb_error){0});
}
