/* Runs a loaded job to its end, at which nothing is dropped that is only in memory. */
#pragma once

#include "server/training/live_job.h"

/* What a job needs of its server while its output cannot be written. */
typedef struct {
    /* Waits for up to so long. False once the server is giving up. */
    bool (*rest)(void *context, int64_t duration_ms);
    /* The options with which nibble fetch reaches the job. The caller frees them. */
    char *(*name_access)(void *context, const nb_live_job *live);
    void *context;
} nb_job_host;

/* Runs the remaining steps, writes the adapter, and ends the job. One that fails or is stopped is
 * saved first, and being stopped is no failure. While the output cannot take the job, this waits.
 */
bool nb_job_run(const nb_live_job *live, const nb_job_host *host, nb_error *err);
