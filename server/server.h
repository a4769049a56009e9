/* The parameter server, from its settings to the adapters on disk. It holds a base and a fleet, and
 * either the one job that it is started with or those that clients send. This is all that the
 * command line sees of server/. */
#pragma once

#include "job/settings.h"
#include "model/shards/cache/shard_cache.h"
#include "rpc/messages/states.h"

typedef struct nb_server nb_server;

enum { NB_MOST_JOBS_AT_ONCE = 64 };

/* Its strings are borrowed until the server is freed. */
typedef struct {
    nb_job_settings job; /* without data it names only the base, and the server takes jobs */
    int32_t max_running_jobs;
    size_t max_upload_bytes;
    const char *output;
    int32_t save_steps;  /* 0 for never */
    double save_seconds; /* likewise */
    double audit_fraction;
    const char *prometheus; /* a textfile to keep up to date, or NULL */
    nb_shard_cache cache;   /* without a folder, the base is kept in memory only */

    const char *listen;      /* HOST:PORT; port 0 picks a free one */
    const char *advertise;   /* the address for the access files, or NULL to derive one */
    const char *credentials; /* a folder of them, or NULL to keep the job's own beside its output */
    bool insecure;
    int thread_count;
} nb_server_options;

/* Claims the output folder, checks the settings, takes up the newest checkpoint, listens and writes
 * the access files. Until it frees the server, what the calling thread logs is the job's. */
nb_server *nb_server_start(const nb_server_options *options, nb_error *err);
/* Stops listening. Accepts NULL. */
void nb_server_free(nb_server *server);

/* Borrowed. */
const char *nb_server_join_file(const nb_server *server);
bool nb_server_has_steps_left(nb_server *server); /* of an only job, once it is loaded */

/* Reads the data and packs the base. If that fails, workers are told nothing: they go on waiting,
 * for a server whose command is right. */
bool nb_server_load(nb_server *server, nb_error *err);
/* After the load: runs the remaining steps and writes the adapter. A job that fails or is stopped
 * is saved first, and being stopped is no failure. Connected workers are told the result, and so is
 * any that joins before the server is freed. While the output cannot take the job, this waits. A
 * server that takes jobs returns once it is stopped. */
bool nb_server_train(nb_server *server, nb_error *err);
/* After the end: gives workers that are not connected some time to come and hear it. */
void nb_server_await_absent_workers(nb_server *server);

/* The rest may be called from any thread. */
bool nb_server_has_ended(nb_server *server);

typedef struct {
    nb_job_state state;
    int32_t step, total_steps;
    double loss; /* 0 before the first step */
    size_t worker_count;
    int running_count, queued_count; /* on a server that takes jobs */
} nb_server_vitals;

/* Takes the locks that every step needs, so a server that is stuck never answers. */
nb_server_vitals nb_server_read_vitals(nb_server *server);
/* These two are for an only job. The first step waits until this many workers are ready, instead of
 * one. */
void nb_server_expect_workers(nb_server *server, int count);
/* Makes the job fail with this reason, unless it has ended. */
void nb_server_abort(nb_server *server, const char *reason);
/* After the end: makes nb_server_train return, even if the job is not saved. */
void nb_server_give_up(nb_server *server);
/* For a process that is about to die: saves the last finished step, and lets no other finish.
 * Workers are told nothing, so they wait for the server to come back. */
void nb_server_suspend(nb_server *server);
