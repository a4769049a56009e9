#include "server/transfer/traffic.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "rpc/pacing/uploads.h"
#include "rpc/transport/listener.h"

enum {
    STALLED_UPLOAD_MS = 5000,
    MOVING_MS = 1000,       /* a transfer that has been silent for longer is not given way to */
    LONGEST_YIELD_MS = 500, /* for one chunk of a shard */
    CHECK_MS = 100,
    ALL_SHARES = 1 << 20, /* of staging memory */
};

struct nb_upload {
    nb_traffic *traffic; /* NULL for a free place */
    nb_call *call;       /* NULL once the upload has ended */
    int64_t moved_ms;
    int share_count;
};

struct nb_traffic {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    int step_transfer_count;
    int64_t step_moved_ms;
    int taken_share_count;
    nb_upload places[NB_MAX_UPLOAD_PLACES];
};

nb_traffic *nb_traffic_new(void)
{
    nb_traffic *traffic = nb_alloc(1, sizeof *traffic);
    *traffic = (nb_traffic){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    return traffic;
}

void nb_traffic_free(nb_traffic *traffic)
{
    free(traffic);
}

static void count_step_transfer(nb_traffic *traffic, int change)
{
    pthread_mutex_lock(&traffic->lock);
    traffic->step_transfer_count += change;
    traffic->step_moved_ms = nb_now_ms();
    if (traffic->step_transfer_count == 0)
        pthread_cond_broadcast(&traffic->changed);
    pthread_mutex_unlock(&traffic->lock);
}

void nb_traffic_begin_step_transfer(nb_traffic *traffic)
{
    count_step_transfer(traffic, 1);
}

void nb_traffic_end_step_transfer(nb_traffic *traffic)
{
    count_step_transfer(traffic, -1);
}

void nb_traffic_note_step_bytes(nb_traffic *traffic)
{
    count_step_transfer(traffic, 0);
}

void nb_traffic_give_way(nb_traffic *traffic)
{
    int64_t start_ms = nb_now_ms();
    pthread_mutex_lock(&traffic->lock);
    while (traffic->step_transfer_count > 0 && nb_now_ms() - traffic->step_moved_ms < MOVING_MS &&
           nb_now_ms() - start_ms < LONGEST_YIELD_MS)
        nb_wait_ms(&traffic->changed, &traffic->lock, CHECK_MS);
    pthread_mutex_unlock(&traffic->lock);
}

/* Any share that is left will do, or small sums could keep a large one out for ever. */
static nb_upload *take_place(nb_traffic *traffic, nb_call *call, int share_count)
{
    int64_t now_ms = nb_now_ms();
    for (int i = 0; traffic->taken_share_count < ALL_SHARES && i < NB_MAX_UPLOAD_PLACES; i++) {
        nb_upload *place = &traffic->places[i];
        if (!place->traffic) {
            *place = (nb_upload){
                .traffic = traffic, .call = call, .moved_ms = now_ms, .share_count = share_count};
            traffic->taken_share_count += share_count;
            return place;
        }
    }
    for (int i = 0; i < NB_MAX_UPLOAD_PLACES; i++)
        if (traffic->places[i].call && now_ms - traffic->places[i].moved_ms > STALLED_UPLOAD_MS)
            nb_call_cancel(traffic->places[i].call);
    return NULL;
}

nb_upload *nb_traffic_admit(nb_traffic *traffic, nb_call *call, int64_t value_count)
{
    int share_count = NB_CEIL_DIV(ALL_SHARES, nb_upload_place_count(value_count));
    pthread_mutex_lock(&traffic->lock);
    nb_upload *upload = take_place(traffic, call, share_count);
    if (!upload)
        nb_wait_ms(&traffic->changed, &traffic->lock, CHECK_MS);
    pthread_mutex_unlock(&traffic->lock);
    if (upload)
        nb_traffic_begin_step_transfer(traffic);
    return upload;
}

void nb_upload_note_bytes(nb_upload *upload)
{
    pthread_mutex_lock(&upload->traffic->lock);
    upload->moved_ms = upload->traffic->step_moved_ms = nb_now_ms();
    pthread_mutex_unlock(&upload->traffic->lock);
}

void nb_upload_note_end(nb_upload *upload)
{
    pthread_mutex_lock(&upload->traffic->lock);
    upload->call = NULL;
    pthread_mutex_unlock(&upload->traffic->lock);
    nb_traffic_end_step_transfer(upload->traffic);
}

void nb_upload_release(nb_upload *upload)
{
    if (!upload)
        return;
    nb_traffic *traffic = upload->traffic;
    pthread_mutex_lock(&traffic->lock);
    traffic->taken_share_count -= upload->share_count;
    *upload = (nb_upload){0};
    pthread_cond_broadcast(&traffic->changed);
    pthread_mutex_unlock(&traffic->lock);
}
