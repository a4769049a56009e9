/* The last few jobs that a worker has had to do with, each with the host's copy of its adapter. For
 * one thread at a time. */
#pragma once

#include "engine/model/workload.h"
#include "rpc/messages/lease.h"
#include "worker/adapter_download.h"

typedef struct {
    uint64_t id;          /* 0 for a free place */
    nb_workload workload; /* for training */
    nb_adapter *adapter;
    /* Of the values that the adapter has, or that the download is bringing. */
    nb_hash adapter_hash;
    bool has_adapter;
    nb_adapter_download *download; /* or NULL */
    uint64_t used_at;
} nb_held_job;

enum { NB_HELD_JOB_COUNT = 4 };

/* Set the first three, and zero the rest. */
typedef struct {
    nb_session *session;
    const nb_workload *base; /* with only its config and the sizes of its shards */
    bool takes_bf16;
    nb_held_job jobs[NB_HELD_JOB_COUNT];
    uint64_t use_count;
} nb_held_jobs;

void nb_held_jobs_release(nb_held_jobs *held);

/* These two make room by dropping the job that was used longest ago, unless its id is `spared`. */

/* Trusts nothing in the description. */
nb_held_job *nb_held_jobs_add(nb_held_jobs *held, const Nibble__V1__Job *description,
                              uint64_t spared, nb_error *err);
/* Asks the server for one that is not held. With NB_GO_ON, *job is NULL if it has ended, or if this
 * worker cannot hold it and has told the server so. */
nb_outcome nb_held_jobs_find(nb_held_jobs *held, nb_held_job **job, uint64_t id, uint64_t spared,
                             nb_error *err);

/* Starts to download that adapter, unless it is there or on its way. */
void nb_held_job_want_adapter(const nb_held_jobs *held, nb_held_job *job,
                              const nb_adapter_offer *adapter);
/* Waits for its download, if it has one. Adds the time for which that stalled the devices. */
nb_outcome nb_held_job_finish_download(nb_held_job *job, double *stalled_seconds, nb_error *err);
