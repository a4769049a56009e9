#include "worker/base_download.h"

#include <math.h>

#include "base/log.h"
#include "base/wording.h"
#include "worker/chunks.h"

typedef struct {
    nb_atomic_file *file;
    nb_session *session;
    double done_bytes, total_bytes; /* of what the cache lacks */
    size_t cached_bytes;
} shard_download;

static void note_download(const shard_download *download)
{
    nb_meter_note_download(nb_session_meter(download->session),
                           download->cached_bytes + (size_t)download->done_bytes,
                           download->cached_bytes + (size_t)fmin(download->total_bytes, 0x1p62));
}

static bool write_to_cache(void *context, size_t offset, ProtobufCBinaryData bytes, nb_error *err)
{
    (void)offset;
    shard_download *download = context;
    download->done_bytes += (double)bytes.len;
    note_download(download);
    nb_session_note_transfer(download->session);
    nb_progress("fetching the base", download->done_bytes / download->total_bytes, "%s of %s",
                nb_bytes_text(download->done_bytes).text,
                nb_bytes_text(download->total_bytes).text);
    return nb_atomic_file_write(download->file, bytes.data, bytes.len, err);
}

static nb_rpc_code try_download(nb_session *session, nb_shard *shard, const nb_shard_cache *cache,
                                shard_download *download, nb_error *err)
{
    download->file = nb_shard_cache_begin(cache, shard->hash, err);
    if (!download->file)
        return NB_RPC_FAILED_PRECONDITION;
    Nibble__V1__ShardRequest request = NIBBLE__V1__SHARD_REQUEST__INIT;
    request.hash = nb_hash_field(&shard->hash);
    nb_call *call = nb_client_start(nb_session_client(session), NB_METHOD("GetShard"),
                                    &request.base, NB_NO_TIMEOUT);
    nb_rpc_code code = nb_receive_chunks(session, call, shard->size_bytes, shard->hash,
                                         write_to_cache, download, err);
    if (code == NB_RPC_OK && !nb_shard_cache_commit(cache, download->file, shard, err))
        code = NB_RPC_FAILED_PRECONDITION;
    nb_atomic_file_free(download->file);
    return code;
}

static nb_outcome download_shard(nb_session *session, nb_shard *shard, const nb_shard_cache *cache,
                                 shard_download *download, nb_error *err)
{
    double before_bytes = download->done_bytes;
    nb_rpc_code code;
    while ((code = try_download(session, shard, cache, download, err)) == NB_RPC_DATA_LOSS)
        download->done_bytes = before_bytes;
    nb_outcome outcome = nb_outcome_of(code);
    if (outcome == NB_GIVE_UP)
        nb_fail_at(err, "cannot fetch the base into --cache-dir %s", cache->folder);
    return outcome;
}

nb_outcome nb_fetch_shards(nb_session *session, nb_shard *shards, int32_t count,
                           const nb_shard_cache *cache, nb_error *err)
{
    shard_download download = {.session = session};
    for (int32_t i = 0; i < count; i++) {
        if (nb_shard_cache_find(cache, &shards[i]))
            download.cached_bytes += shards[i].size_bytes;
        else
            download.total_bytes += (double)shards[i].size_bytes;
    }
    note_download(&download);

    if (download.total_bytes > 0 &&
        !nb_shard_cache_reserve(cache, (size_t)fmin(download.total_bytes, 0x1p62), err)) {
        nb_fail_at(err, "cannot fetch the base into --cache-dir %s", cache->folder);
        return NB_GIVE_UP;
    }
    nb_outcome outcome = NB_GO_ON;
    for (int32_t i = 0; outcome == NB_GO_ON && i < count; i++)
        if (!shards[i].file)
            outcome = download_shard(session, &shards[i], cache, &download, err);
    nb_progress_clear();
    if (outcome == NB_GO_ON && download.total_bytes > 0)
        nb_log("fetched %s of the base into %s", nb_bytes_text(download.total_bytes).text,
               cache->folder);
    return outcome;
}

bool nb_prefetch_shard(nb_session *session, const nb_shard *shard, const nb_shard_cache *cache)
{
    nb_error ignored;
    nb_shard mapped = {.size_bytes = shard->size_bytes, .hash = shard->hash};
    shard_download download = {.session = session, .total_bytes = (double)shard->size_bytes};
    bool fetched =
        !nb_shard_cache_find(cache, &mapped) &&
        nb_shard_cache_reserve(cache, NB_MIN(shard->size_bytes, (size_t)1 << 62), &ignored) &&
        download_shard(session, &mapped, cache, &download, &ignored) == NB_GO_ON;
    nb_progress_clear();
    nb_shard_release(&mapped);
    return fetched;
}
