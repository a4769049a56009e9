/* Shares a fleet among jobs, each of which has a coordinator of its own. A worker that asks is
 * given a lease in the job that has had the least device time, of those that have work for it. So
 * no job starves, and no device idles while one could use it.
 *
 * Like a coordinator, it is a state machine without I/O, and takes the same events. Those of
 * joining, leaving and asking name no job. Those of a lease find theirs by its number. */
#pragma once

#include "server/coordinator/coordinator.h"

enum { NB_MAX_RUNNING_JOBS = 64 };

typedef struct nb_scheduler nb_scheduler;

nb_scheduler *nb_scheduler_new(void);
void nb_scheduler_free(nb_scheduler *scheduler); /* accepts NULL */

/* Its id is not 0. It has no work until a step is started. */
void nb_scheduler_add_job(nb_scheduler *scheduler, uint64_t job, int64_t now_ms);
/* Any step of its must first have been abandoned, so that workers drop their leases. */
void nb_scheduler_remove_job(nb_scheduler *scheduler, uint64_t job);

/* If a departure names a job, the worker leaves only that one. */
nb_actions nb_scheduler_handle(nb_scheduler *scheduler, const nb_fleet_event *event,
                               int64_t now_ms);

/* The lease that a worker holds in a job, or for job 0 in any; or 0. No number is used twice. */
uint64_t nb_scheduler_lease_of(const nb_scheduler *scheduler, uint64_t job, uint64_t worker);
/* False once the worker has left that job. */
bool nb_scheduler_serves(const nb_scheduler *scheduler, uint64_t job, uint64_t worker);
