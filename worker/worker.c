#include "worker/worker.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"
#include "worker/lease.h"
#include "worker/session.h"

enum { FIRST_RETRY_MS = 50, LAST_RETRY_MS = 1000 };

/* Returns only when something has ended the work, which may be the end of the job. */
static nb_outcome work(const nb_worker_options *options, nb_client *client,
                       const Nibble__V1__Welcome *welcome, nb_error *err)
{
    nb_assignment *assignment = nb_alloc(1, sizeof *assignment);
    nb_outcome outcome = nb_assignment_prepare(assignment, welcome, client, options->backend,
                                               options->cache_dir, err);
    while (outcome == NB_GO_ON)
        outcome = nb_work_one_lease(assignment, client, err);
    nb_assignment_release(assignment);
    free(assignment);
    return outcome;
}

/* One attempt to join, and all that follows from it. NB_GO_ON means that the job has finished. */
static nb_outcome take_part(const nb_worker_options *options, const nb_access *access,
                            const Nibble__V1__JoinRequest *request, bool *joined, nb_error *err)
{
    nb_client *client = nb_client_new(access);
    nb_session *session = nb_session_join(client, request);
    const Nibble__V1__Welcome *welcome = nb_session_welcome(session);
    *joined = welcome != NULL;

    nb_error work_error;
    bool gave_up = false;
    if (welcome) {
        char *devices = nb_backend_describe(options->backend);
        nb_log("joined %s with %s", access->address, devices);
        free(devices);
        gave_up = work(options, client, welcome, &work_error) == NB_GIVE_UP;
    }
    nb_outcome outcome = nb_session_end(session, !gave_up, err);
    nb_client_free(client);
    if (gave_up && outcome != NB_GO_ON) {
        *err = work_error;
        return NB_GIVE_UP;
    }
    if (outcome != NB_GO_ON)
        nb_fail_at(err, "the server at %s", access->address);
    return outcome;
}

/* The file is read anew each time: a server writes it when it starts, perhaps with another port. */
static nb_outcome attempt(const nb_worker_options *options, const Nibble__V1__JoinRequest *request,
                          bool *joined, nb_error *err)
{
    const char *file = options->connect.file;
    if (file && !nb_path_exists(file)) {
        nb_fail(err, "%s does not exist yet; the server writes it when it starts", file);
        return NB_JOIN_AGAIN;
    }
    nb_access access;
    if (!nb_access_resolve(&access, &options->connect, err))
        return NB_GIVE_UP;
    nb_outcome outcome = take_part(options, &access, request, joined, err);
    nb_access_free(&access);
    return outcome;
}

bool nb_worker_run(const nb_worker_options *options, nb_error *err)
{
    Nibble__V1__JoinRequest request = NIBBLE__V1__JOIN_REQUEST__INIT;
    request.protocol_version = NB_PROTOCOL_VERSION;
    request.name = (char *)options->name;
    request.process_id = nb_system_random();
    request.device_kind = (char *)options->backend->device_kind;
    request.device_count = (uint32_t)options->backend->device_count;

    nb_error reported = {0};
    for (int64_t retry_ms = FIRST_RETRY_MS;; retry_ms = NB_MIN(2 * retry_ms, LAST_RETRY_MS)) {
        bool joined = false;
        nb_outcome outcome = attempt(options, &request, &joined, err);
        if (outcome != NB_JOIN_AGAIN)
            return outcome == NB_GO_ON;
        if (joined)
            retry_ms = FIRST_RETRY_MS;
        if (joined || strcmp(reported.message, err->message) != 0)
            nb_log("waiting: %s", err->message);
        reported = *err;
        nb_sleep_ms(retry_ms);
    }
}
