#include "worker/transfer.h"

#include <math.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "rpc/gradient_codec.h"

/* Takes the bytes at `offset` of a download. */
typedef bool chunk_sink(void *context, size_t offset, ProtobufCBinaryData bytes, nb_error *err);

/* Finishes a call that streams Chunks, which must come to exactly this size and hash. A failure on
 * this side, or a server that breaks its word, gives NB_RPC_FAILED_PRECONDITION. */
static nb_rpc_code receive_chunks(nb_session *session, nb_call *call, size_t size_bytes,
                                  nb_hash hash, chunk_sink *sink, void *context, nb_error *err)
{
    nb_hasher *hasher = nb_hasher_new();
    size_t received_bytes = 0;
    bool ok = true;
    Nibble__V1__Chunk *chunk;
    while (ok && (chunk = nb_call_receive(call, &nibble__v1__chunk__descriptor))) {
        ok = chunk->data.len <= size_bytes - received_bytes
                 ? sink(context, received_bytes, chunk->data, err)
                 : nb_fail(err, "the server sent more than it announced; restart it");
        nb_hasher_add(hasher, chunk->data.data, chunk->data.len);
        received_bytes += chunk->data.len;
        nb_message_free(chunk);
        nb_session_note_transfer(session);
    }
    bool intact = received_bytes == size_bytes && nb_hash_equal(nb_hasher_result(hasher), hash);
    nb_hasher_free(hasher);
    if (!ok) {
        nb_call_discard(call);
        return NB_RPC_FAILED_PRECONDITION;
    }
    nb_rpc_code code = nb_call_finish(call, err);
    if (code != NB_RPC_OK || intact)
        return code;
    nb_fail(err, "a download does not match its hash; check both machines' memory");
    return NB_RPC_FAILED_PRECONDITION;
}

/* -- Shards -- */

typedef struct {
    nb_atomic_file *file;
    double done_bytes, total_bytes;
} shard_download;

static bool write_to_cache(void *context, size_t offset, ProtobufCBinaryData bytes, nb_error *err)
{
    (void)offset;
    shard_download *download = context;
    download->done_bytes += (double)bytes.len;
    nb_progress("fetching the base", download->done_bytes / download->total_bytes, "%s of %s",
                nb_bytes_text(download->done_bytes).text,
                nb_bytes_text(download->total_bytes).text);
    return nb_atomic_file_write(download->file, bytes.data, bytes.len, err);
}

static nb_outcome download_shard(nb_session *session, nb_mapping *mapping, const nb_shard *shard,
                                 const nb_shard_cache *cache, shard_download *download,
                                 nb_error *err)
{
    nb_outcome outcome = NB_GIVE_UP;
    download->file = nb_shard_cache_begin(cache, shard->hash, err);
    if (download->file) {
        Nibble__V1__ShardRequest request = NIBBLE__V1__SHARD_REQUEST__INIT;
        request.hash = nb_hash_field(&shard->hash);
        nb_call *call = nb_client_start(nb_session_client(session), NB_METHOD("GetShard"),
                                        &request.base, NB_NO_TIMEOUT);
        outcome = nb_outcome_of(receive_chunks(session, call, shard->size_bytes, shard->hash,
                                               write_to_cache, download, err));
    }
    if (outcome == NB_GO_ON && !nb_shard_cache_commit(download->file, mapping, err))
        outcome = NB_GIVE_UP;
    nb_atomic_file_free(download->file);
    if (outcome == NB_GIVE_UP)
        nb_fail_at(err, "cannot fetch the base into --cache-dir %s", cache->folder);
    return outcome;
}

nb_outcome nb_fetch_shards(nb_session *session, nb_mapping *mappings, const nb_shard *shards,
                           int32_t count, const nb_shard_cache *cache, nb_error *err)
{
    shard_download download = {0};
    for (int32_t i = 0; i < count; i++)
        if (!nb_shard_cache_find(cache, &mappings[i], shards[i].hash))
            download.total_bytes += (double)shards[i].size_bytes;

    if (download.total_bytes > 0 &&
        !nb_shard_cache_reserve(cache, (size_t)fmin(download.total_bytes, 0x1p62), err)) {
        nb_fail_at(err, "cannot fetch the base into --cache-dir %s", cache->folder);
        return NB_GIVE_UP;
    }
    nb_outcome outcome = NB_GO_ON;
    for (int32_t i = 0; outcome == NB_GO_ON && i < count; i++)
        if (!mappings[i].data)
            outcome = download_shard(session, &mappings[i], &shards[i], cache, &download, err);
    nb_progress_clear();
    if (outcome == NB_GO_ON && download.total_bytes > 0)
        nb_log("fetched %s of the base into %s", nb_bytes_text(download.total_bytes).text,
               cache->folder);
    return outcome;
}

/* -- The adapter -- */

static bool write_to_memory(void *context, size_t offset, ProtobufCBinaryData bytes, nb_error *err)
{
    (void)err;
    if (bytes.len > 0)
        memcpy((char *)context + offset, bytes.data, bytes.len);
    return true;
}

nb_outcome nb_fetch_adapter(nb_session *session, float *values, int64_t value_count, nb_hash hash,
                            bool *is_current, nb_error *err)
{
    Nibble__V1__AdapterRequest request = NIBBLE__V1__ADAPTER_REQUEST__INIT;
    request.hash = nb_hash_field(&hash);
    nb_call *call = nb_client_start(nb_session_client(session), NB_METHOD("GetAdapter"),
                                    &request.base, NB_NO_TIMEOUT);
    nb_rpc_code code = receive_chunks(session, call, (size_t)value_count * sizeof *values, hash,
                                      write_to_memory, values, err);
    *is_current = code == NB_RPC_OK;
    return code == NB_RPC_ABORTED ? NB_GO_ON : nb_outcome_of(code);
}

/* -- Contributions -- */

/* False only if a device fails. A broken stream just ends the loop, and shows in the status. */
static bool send_chunks(nb_session *session, nb_call *call, nb_node *node, int64_t value_count,
                        nb_hash *checksum, uint64_t *packed_bytes, nb_error *err)
{
    int64_t *values = nb_alloc(NB_GRADIENT_CHUNK_VALUES, sizeof *values);
    nb_hasher *hasher = nb_hasher_new();
    Nibble__V1__GradientChunk chunk = NIBBLE__V1__GRADIENT_CHUNK__INIT;
    chunk.packed.data = nb_alloc(nb_gradient_packed_limit(NB_GRADIENT_CHUNK_VALUES), 1);
    Nibble__V1__ContributionPart part = NIBBLE__V1__CONTRIBUTION_PART__INIT;
    part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_CHUNK;
    part.chunk = &chunk;

    bool ok = true;
    for (int64_t first = 0; first < value_count; first += NB_GRADIENT_CHUNK_VALUES) {
        nb_span span = {first, NB_MIN(value_count - first, NB_GRADIENT_CHUNK_VALUES)};
        ok = nb_node_read_sum(node, values, span, err);
        if (!ok)
            break;
        chunk.first_value = (uint64_t)span.first;
        chunk.value_count = (uint32_t)span.count;
        chunk.packed.len = nb_gradient_pack(chunk.packed.data, values, chunk.value_count);
        nb_hasher_add(hasher, chunk.packed.data, chunk.packed.len);
        *packed_bytes += chunk.packed.len;
        if (!nb_call_send(call, &part.base))
            break;
        nb_session_note_transfer(session);
    }
    *checksum = nb_hasher_result(hasher);
    nb_hasher_free(hasher);
    free(chunk.packed.data);
    free(values);
    return ok;
}

nb_outcome nb_send_contribution(nb_session *session, nb_node *node, int64_t value_count,
                                Nibble__V1__ContributionHeader *header,
                                Nibble__V1__ContributionTrailer trailer, nb_error *err)
{
    nb_call *call =
        nb_client_start(nb_session_client(session), NB_METHOD("Contribute"), NULL, NB_NO_TIMEOUT);
    Nibble__V1__ContributionPart part = NIBBLE__V1__CONTRIBUTION_PART__INIT;
    part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_HEADER;
    part.header = header;
    nb_call_send(call, &part.base);

    nb_hash checksum;
    if (!send_chunks(session, call, node, value_count, &checksum, &trailer.packed_bytes, err)) {
        nb_call_discard(call);
        return NB_GIVE_UP;
    }
    trailer.checksum = nb_hash_field(&checksum);
    part.part_case = NIBBLE__V1__CONTRIBUTION_PART__PART_TRAILER;
    part.trailer = &trailer;
    nb_call_send(call, &part.base);

    void *reply = NULL;
    nb_rpc_code code =
        nb_call_finish_with_reply(call, &reply, &nibble__v1__contribution_reply__descriptor, err);
    nb_message_free(reply);
    return nb_outcome_of(code);
}
