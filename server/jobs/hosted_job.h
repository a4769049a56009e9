/* A job of the queue while it is in memory. */
#pragma once

#include "server/api/driver.h"
#include "server/jobs/job_request.h"
#include "server/training/job_run.h"

/* What all of a server's jobs share. Borrowed. */
typedef struct {
    nb_queue_folder *queue;
    const nb_base *base;
    nb_fleet *fleet;
    nb_job_host host;
    nb_upkeep upkeep;
    int thread_count;
    double memory_bytes; /* that the server had for jobs, once its base was packed */
} nb_hosting;

/* The server's memory for a job whose adapter has so many values: the adapter in both its
 * encodings, two moments, a sum or two, the best adapter, and a copy of most of that for a
 * checkpoint. */
static inline double nb_job_memory_bytes(int64_t value_count)
{
    return 48.0 * (double)value_count;
}

typedef struct {
    const nb_hosting *hosting;
    char name[NB_MAX_NAME_BYTES + 1];
    char *output, *own_folder, *inputs;
    nb_activity *activity;
    nb_job_request request;
    nb_live_job *live; /* NULL until it is opened */
    nb_driver *driver; /* likewise, and only of a learner */
} nb_hosted_job;

/* Whoever works for it sets its activity's listener. It refuses bad settings. */
nb_hosted_job *nb_hosted_job_new(const nb_hosting *hosting, const nb_job_record *record,
                                 nb_error *err);
void nb_hosted_job_free(nb_hosted_job *hosted); /* accepts NULL */

/* After this it has a status, and can be fetched. */
bool nb_hosted_job_open(nb_hosted_job *hosted, bool is_learner, nb_error *err);
/* Once the base is packed. */
bool nb_hosted_job_load(nb_hosted_job *hosted, nb_error *err);

/* Asked of a learner now and then. True means that no call can reach it any more. */
typedef bool nb_parking_check(void *context, int64_t idle_ms);
/* For a learner. Returns once it has ended or is parked. */
void nb_hosted_job_serve_calls(nb_hosted_job *hosted, nb_parking_check *should_park, void *context);

/* For nb_message_free. */
Nibble__V1__Status *nb_hosted_job_status(const nb_hosted_job *hosted);
