#include "worker/chunks.h"

#include "base/log.h"

enum { MAX_DAMAGED_IN_A_ROW = 5 };

static nb_rpc_code meet_damage(nb_session *session, const char *damage, nb_error *err)
{
    if (nb_session_note_download(session, true) < MAX_DAMAGED_IN_A_ROW) {
        nb_warn("%s; fetching it again", damage);
        return NB_RPC_DATA_LOSS;
    }
    nb_fail(err, "%s, %d times in a row; check the network and both machines' memory", damage,
            MAX_DAMAGED_IN_A_ROW);
    return NB_RPC_FAILED_PRECONDITION;
}

nb_rpc_code nb_receive_chunks(nb_session *session, nb_call *call, size_t size_bytes, nb_hash hash,
                              nb_chunk_sink *sink, void *context, nb_error *err)
{
    nb_hasher *hasher = nb_hasher_new();
    size_t received_bytes = 0;
    bool fits = true, ok = true;
    Nibble__V1__Chunk *chunk;
    while (ok && (chunk = nb_call_receive(call, &nibble__v1__chunk__descriptor))) {
        fits = chunk->data.len <= size_bytes - received_bytes;
        ok = fits && sink(context, received_bytes, chunk->data, err);
        nb_hasher_add(hasher, chunk->data.data, chunk->data.len);
        received_bytes += chunk->data.len;
        nb_message_free(chunk);
    }
    bool intact = received_bytes == size_bytes && nb_hash_equal(nb_hasher_result(hasher), hash);
    nb_hasher_free(hasher);
    if (!ok) {
        nb_call_discard(call);
        return fits ? NB_RPC_FAILED_PRECONDITION
                    : meet_damage(session, "the server sent more than it announced", err);
    }
    nb_rpc_code code = nb_call_finish(call, err);
    if (code != NB_RPC_OK)
        return code;
    if (!intact)
        return meet_damage(session, "a download does not match its hash", err);
    nb_session_note_download(session, false);
    return NB_RPC_OK;
}
