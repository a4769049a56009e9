#include "worker/adapter_download.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "tensor/tensor.h"
#include "worker/chunks.h"

struct nb_adapter_download {
    nb_session *session;
    float *values;
    int64_t value_count;
    nb_hash hash;
    size_t value_bytes;
    pthread_t thread;
    nb_rpc_code code;
    nb_error error;
    _Atomic bool is_abandoned;
    /* Until then it is only fetched ahead, and must not make a hung device look alive. */
    _Atomic bool is_awaited;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    int64_t arrived_count;
    bool is_over;
    double stalled_seconds, stalled_until_seconds;
};

static bool store(void *context, size_t offset, ProtobufCBinaryData bytes, nb_error *err)
{
    nb_adapter_download *d = context;
    if (d->is_abandoned)
        return nb_fail(err, "the adapter is no longer wanted");
    if (bytes.len % d->value_bytes != 0)
        return nb_fail(
            err, "the server cut the adapter inside a value; run one version of nibble everywhere");
    size_t first = offset / d->value_bytes, count = bytes.len / d->value_bytes;
    if (d->value_bytes == sizeof(uint16_t))
        for (size_t i = 0; i < count; i++)
            d->values[first + i] =
                nb_bf16_to_float((uint16_t)(bytes.data[2 * i] | bytes.data[2 * i + 1] << 8));
    else if (count > 0)
        memcpy(d->values + first, bytes.data, bytes.len);
    if (d->is_awaited)
        nb_session_note_transfer(d->session);

    pthread_mutex_lock(&d->lock);
    d->arrived_count = NB_MIN((int64_t)(first + count), d->value_count - 1);
    pthread_cond_broadcast(&d->changed);
    pthread_mutex_unlock(&d->lock);
    return true;
}

static void *receive(void *argument)
{
    nb_adapter_download *d = argument;
    Nibble__V1__AdapterRequest request = NIBBLE__V1__ADAPTER_REQUEST__INIT;
    request.hash = nb_hash_field(&d->hash);
    nb_call *call = nb_client_start_in(nb_session_client(d->session), NB_LANE_DOWN,
                                       NB_METHOD("GetAdapter"), &request.base, NB_NO_TIMEOUT);
    d->code = nb_receive_chunks(d->session, call, (size_t)d->value_count * d->value_bytes, d->hash,
                                store, d, &d->error);
    pthread_mutex_lock(&d->lock);
    d->arrived_count = d->code == NB_RPC_OK ? d->value_count : 0;
    d->is_over = true;
    pthread_cond_broadcast(&d->changed);
    pthread_mutex_unlock(&d->lock);
    return NULL;
}

nb_adapter_download *nb_adapter_download_start(nb_session *session, float *values,
                                               int64_t value_count, nb_hash hash, bool is_bf16)
{
    nb_adapter_download *download = nb_alloc(1, sizeof *download);
    *download = (nb_adapter_download){
        .session = session,
        .value_count = value_count,
        .hash = hash,
        .value_bytes = is_bf16 ? sizeof(uint16_t) : sizeof(float),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    download->values = values;
    int failure = pthread_create(&download->thread, NULL, receive, download);
    NB_ASSERT(!failure);
    return download;
}

bool nb_adapter_download_await(nb_adapter_download *download, int64_t count)
{
    double since_seconds = nb_now_seconds();
    download->is_awaited = true;
    pthread_mutex_lock(&download->lock);
    while (download->arrived_count < count && !download->is_over)
        pthread_cond_wait(&download->changed, &download->lock);
    /* Devices that wait together count once. */
    double now_seconds = nb_now_seconds();
    download->stalled_seconds +=
        now_seconds - NB_MAX(since_seconds, download->stalled_until_seconds);
    download->stalled_until_seconds = now_seconds;
    bool arrived = download->arrived_count >= count;
    pthread_mutex_unlock(&download->lock);
    return arrived;
}

bool nb_adapter_download_has_failed(nb_adapter_download *download)
{
    pthread_mutex_lock(&download->lock);
    bool has_failed = download->is_over && download->code != NB_RPC_OK;
    pthread_mutex_unlock(&download->lock);
    return has_failed;
}

nb_outcome nb_adapter_download_finish(nb_adapter_download *download, nb_adapter_arrival *arrival,
                                      nb_error *err)
{
    pthread_join(download->thread, NULL);
    nb_rpc_code code = download->code;
    *arrival = (nb_adapter_arrival){code == NB_RPC_OK, download->stalled_seconds};
    nb_outcome outcome =
        code == NB_RPC_ABORTED || code == NB_RPC_DATA_LOSS ? NB_GO_ON : nb_outcome_of(code);
    if (outcome != NB_GO_ON)
        *err = download->error;
    free(download);
    return outcome;
}

void nb_adapter_download_abandon(nb_adapter_download *download)
{
    if (!download)
        return;
    download->is_abandoned = true;
    pthread_join(download->thread, NULL);
    free(download);
}
