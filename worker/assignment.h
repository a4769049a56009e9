/* A worker made ready for one server: the base fetched and placed, and the devices turned to one of
 * its jobs at a time. */
#pragma once

#include "engine/node/node.h"
#include "worker/base_download.h"
#include "worker/held_jobs.h"
#include "worker/outbox.h"

typedef struct {
    uint64_t worker_id;
    bool takes_jobs; /* the server does */
    nb_session *session;
    const nb_backend *backend;
    nb_workload base; /* as in nb_held_jobs */
    nb_shard shards[NB_MAX_STAGES];
    nb_held_jobs held;
    nb_outbox outbox;

    nb_node *node;      /* NULL until there is a job to plan it for */
    uint64_t bound_job; /* whose workload it has, or 0 */
    nb_hash bound_shape;
    bool devices_have_adapter; /* the one of this hash; a cancelled run may leave a mixture */
    nb_hash device_adapter_hash;
    bool lacks_room; /* that is why it could not be turned to a job */
} nb_assignment;

/* Trusts nothing in the welcome. Whatever the outcome, the assignment must be released. */
nb_outcome nb_assignment_prepare(nb_assignment *assignment, const Nibble__V1__Welcome *welcome,
                                 nb_session *session, const nb_backend *backend,
                                 const nb_shard_cache *cache, nb_error *err);
void nb_assignment_release(nb_assignment *assignment);

/* Turns the devices to a workload of a held job. The base is placed anew only if the workload fits
 * in no other way. */
nb_outcome nb_assignment_bind(nb_assignment *assignment, uint64_t job, const nb_workload *workload,
                              nb_error *err);

/* Nothing that was computed may be told to the server unless this passes afterwards. */
nb_outcome nb_assignment_check_base(const nb_assignment *assignment, nb_error *err);
