/* A worker: joins a server, computes what it is given, and joins again if the connection breaks. */
#pragma once

#include "engine/backend.h"
#include "rpc/access.h"

typedef struct {
    nb_connect_options connect;
    const nb_backend *backend;
    const char *name;
    const char *cache_dir;
} nb_worker_options;

/* Waits for the server for as long as it takes. Returns true once the job has finished, and false
 * if it failed or this worker cannot take part. */
bool nb_worker_run(const nb_worker_options *options, nb_error *err);
