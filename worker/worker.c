#include "worker/worker.h"

#include <stdlib.h>

#include "NB_WORKER_BUILD.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"
#include "engine/memory/card_claim.h"
#include "rpc/messages/worker_description.h"
#include "worker/lease.h"

enum { FIRST_RETRY_MS = 50, LAST_RETRY_MS = 500 };

struct nb_worker {
    nb_worker_options options;
    Nibble__V1__JoinRequest request;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool draining;
    nb_session *session; /* or NULL */
};

/* Empty if the devices cannot compute in that precision. The caller frees it. */
static char *kind_in(nb_backend backend, nb_precision precision)
{
    return nb_backend_set_precision(&backend, precision, &(nb_error){0})
               ? nb_format("%s" NB_BUILD_MARK NB_WORKER_BUILD, backend.device_kind)
               : nb_strdup("");
}

static char **name_kinds(const nb_backend *backend)
{
    size_t count = nibble__v1__precision__descriptor.n_values;
    char **kinds = nb_alloc(count, sizeof *kinds);
    for (size_t i = 0; i < count; i++)
        kinds[i] = kind_in(*backend, (nb_precision)i);
    return kinds;
}

nb_worker *nb_worker_new(const nb_worker_options *options)
{
    nb_worker *worker = nb_alloc(1, sizeof *worker);
    *worker = (nb_worker){
        .options = *options,
        .request = nb_join_request(options->name, nb_system_random(),
                                   options->backend->device_count, name_kinds(options->backend)),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    return worker;
}

void nb_worker_free(nb_worker *worker)
{
    for (size_t i = 0; i < worker->request.n_kinds_by_precision; i++)
        free(worker->request.kinds_by_precision[i]);
    free(worker->request.kinds_by_precision);
    free(worker);
}

void nb_worker_drain(nb_worker *worker)
{
    pthread_mutex_lock(&worker->lock);
    worker->draining = true;
    if (worker->session)
        nb_session_leave(worker->session);
    pthread_cond_broadcast(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
}

nb_worker_vitals nb_worker_read_vitals(nb_worker *worker)
{
    pthread_mutex_lock(&worker->lock);
    nb_worker_vitals vitals = {0};
    if (worker->session)
        vitals = nb_session_read_vitals(worker->session);
    pthread_mutex_unlock(&worker->lock);
    return vitals;
}

static void set_session(nb_worker *worker, nb_session *session)
{
    pthread_mutex_lock(&worker->lock);
    worker->session = session;
    if (session && worker->draining)
        nb_session_leave(session);
    pthread_mutex_unlock(&worker->lock);
}

/* False if the worker is drained before or meanwhile. */
static bool rest(nb_worker *worker, int64_t duration_ms)
{
    pthread_mutex_lock(&worker->lock);
    if (!worker->draining)
        nb_wait_ms(&worker->changed, &worker->lock, duration_ms);
    bool go_on = !worker->draining;
    pthread_mutex_unlock(&worker->lock);
    return go_on;
}

/* The devices' memory is free again when this returns. */
static nb_outcome load_and_work(const nb_backend *backend, const nb_shard_cache *cache,
                                nb_session *session, const Nibble__V1__Welcome *welcome,
                                nb_error *err)
{
    nb_assignment *assignment = nb_alloc(1, sizeof *assignment);
    nb_outcome outcome = nb_assignment_prepare(assignment, welcome, session, backend, cache, err);
    while (outcome == NB_GO_ON)
        outcome = nb_work_one_lease(assignment, err);
    if (outcome == NB_GIVE_UP) /* first, as freeing a device that has failed may hang */
        nb_session_give_up(session, err, assignment->lacks_room);
    nb_assignment_release(assignment);
    free(assignment);
    return outcome;
}

/* Returns only when something has ended the work, which may be the end of the job. */
static nb_outcome work(const nb_worker_options *options, const char *address, nb_session *session,
                       const Nibble__V1__Welcome *welcome, nb_error *err)
{
    nb_backend backend = *options->backend;
    if (!nb_backend_set_precision(&backend, (nb_precision)welcome->precision, err)) {
        nb_session_give_up(session, err, false);
        return NB_GIVE_UP;
    }
    char *devices = nb_backend_describe(&backend);
    nb_log("joined %s with %s", address, devices);
    free(devices);
    nb_backend_warn_if_slow(&backend);

    nb_outcome outcome = NB_LOAD_AGAIN;
    while (outcome == NB_LOAD_AGAIN)
        outcome = load_and_work(&backend, &options->cache, session, welcome, err);
    return outcome;
}

typedef struct {
    const nb_shard_cache *cache;
    bool has_begun;
} early_fetch;

static void fetch_early(void *context, nb_session *session, const nb_shard *shard)
{
    early_fetch *fetch = context;
    if (!nb_prefetch_shard(session, shard, fetch->cache) || fetch->has_begun)
        return;
    fetch->has_begun = true;
    nb_log("fetching the base into %s while the server packs it", fetch->cache->folder);
}

/* One attempt to join, and all that follows from it. */
static nb_last_word take_part(nb_worker *worker, const nb_access *access, bool *joined,
                              nb_error *err)
{
    nb_client *client = nb_client_new(access, worker->options.connect.proxy, err);
    if (!client)
        return NB_TURNED_AWAY;
    nb_session *session = nb_session_new(client);
    set_session(worker, session);
    /* Before joining, since all who wait for a job are welcomed at the same moment. */
    nb_claim_cards(worker->options.backend);
    early_fetch fetch = {.cache = &worker->options.cache};
    const Nibble__V1__Welcome *welcome =
        nb_session_join(session, &worker->request, fetch_early, &fetch);
    *joined = welcome != NULL;

    nb_error work_error;
    bool gave_up = welcome && work(&worker->options, access->address, session, welcome,
                                   &work_error) == NB_GIVE_UP;
    nb_last_word word = nb_session_end(session, !gave_up, err);
    set_session(worker, NULL);
    nb_session_free(session);
    nb_client_free(client);

    if (gave_up && word == NB_CONNECTION_LOST) {
        *err = work_error;
        return NB_TURNED_AWAY;
    }
    if (word >= NB_CONNECTION_LOST)
        nb_fail_at(err, "the server at %s", access->address);
    return word;
}

/* The file is read anew each time: a server writes it when it starts, perhaps with another port. */
static nb_last_word attempt(nb_worker *worker, bool *joined, nb_error *err)
{
    const char *file = worker->options.connect.file;
    if (file && !nb_path_exists(file)) {
        nb_fail(err, "%s does not exist yet; the server writes it when it starts", file);
        return NB_CONNECTION_LOST;
    }
    nb_access access;
    if (!nb_access_resolve(&access, &worker->options.connect, err))
        return NB_TURNED_AWAY;
    nb_last_word word = take_part(worker, &access, joined, err);
    nb_access_free(&access);
    return word;
}

bool nb_worker_run(nb_worker *worker, nb_error *err)
{
    nb_error reported = {0};
    int64_t retry_ms = FIRST_RETRY_MS;
    do {
        bool joined = false;
        nb_last_word word = attempt(worker, &joined, err);
        if (word == NB_DRAINED || !rest(worker, 0))
            break;
        if (word == NB_TURNED_AWAY || (word == NB_JOB_FAILED && !worker->options.stay))
            return false;
        if (word == NB_JOB_FINISHED || word == NB_JOB_STOPPED) {
            nb_fail(err, "the job has %s", word == NB_JOB_FINISHED ? "finished" : "been stopped");
            if (!worker->options.stay) {
                nb_log("%s", err->message);
                return true;
            }
        }
        if (joined || strcmp(reported.message, err->message) != 0)
            nb_log("waiting%s: %s", word == NB_CONNECTION_LOST ? "" : " for the next job",
                   err->message);
        reported = *err;
        retry_ms = joined ? FIRST_RETRY_MS : NB_MIN(2 * retry_ms, LAST_RETRY_MS);
    } while (rest(worker, retry_ms));
    nb_log("drained");
    return true;
}
