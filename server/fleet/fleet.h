/* A server's workers, as the threads that serve their calls see them. Jobs meet them through an
 * exchange each. One lock guards the fleet and all its exchanges, and nothing slow happens under
 * it. Thread-safe. */
#pragma once

#include "rpc/messages/states.h"
#include "server/fleet/roll.h"
#include "server/transfer/contribution.h"
#include "server/transfer/shelf.h"

typedef struct nb_fleet nb_fleet;

typedef enum { NB_RUNNING, NB_FINISHED, NB_STOPPED, NB_FAILED } nb_ending;

/* Borrows the shelf. Unless it takes jobs, it opens and ends with its one job. */
nb_fleet *nb_fleet_new(nb_shelf *shelf, bool takes_jobs);
void nb_fleet_free(nb_fleet *fleet); /* accepts NULL; no call or exchange may be open */

/* Tells the workers of a shard that has been added to the shelf. */
void nb_fleet_announce_shard(nb_fleet *fleet);
/* For one that takes jobs: welcomes the workers, now that the base is packed. */
void nb_fleet_open(nb_fleet *fleet);
/* Likewise: tells them to exit. */
void nb_fleet_stop(nb_fleet *fleet);
bool nb_fleet_has_ended(nb_fleet *fleet);
/* After the end: waits, for a while, until every worker that ever joined has been told. */
void nb_fleet_await_farewells(nb_fleet *fleet, int64_t timeout_ms);

/* -- Membership. Here and below, those that take `call` wait, and give up once it is over. -- */

nb_rpc_code nb_fleet_join(nb_fleet *fleet, const nb_identity *identity, uint64_t *worker_id,
                          nb_error *err);
/* `informed`: the worker has had its last word. */
void nb_fleet_leave(nb_fleet *fleet, uint64_t worker_id, bool informed);
/* Logs why a member is about to leave the fleet, or has left one job. The status keeps the reason
 * until another has become ready. */
void nb_fleet_note_giving_up(nb_fleet *fleet, const Nibble__V1__GiveUpRequest *request);

/* Something to tell a member. A dismissal or an end is the last that it hears. */
typedef struct {
    enum {
        NB_NOTICE_SHARD,
        NB_NOTICE_WELCOME,
        NB_NOTICE_CANCEL,
        NB_NOTICE_NEXT_TURN,
        NB_NOTICE_DISMISSAL,
        NB_NOTICE_END
    } kind;
    nb_shard shard;
    uint64_t lease;
    uint64_t job; /* of the next turn; in a welcome, the only one or 0 */
    nb_adapter_offer adapter;
    nb_ending ending;
    nb_error error; /* empty for none */
} nb_notice;

bool nb_fleet_await_notice(nb_fleet *fleet, nb_call *call, uint64_t worker_id, nb_notice *notice);

/* Drains the member of that id or, given a name, every member of that name. Returns how many. */
int nb_fleet_drain(nb_fleet *fleet, uint64_t worker_id, const char *name);

/* -- Work -- */

/* For nb_message_free, or NULL if there is no such job. */
Nibble__V1__Job *nb_fleet_describe_job(nb_fleet *fleet, uint64_t job);

/* The caller frees the grant's micro-batch, which is empty if an extension is refused. False if the
 * worker is no member, or the fleet's work or the call is over. */
bool nb_fleet_lease(nb_fleet *fleet, nb_call *call, const Nibble__V1__LeaseRequest *request,
                    nb_grant *grant);
bool nb_fleet_extend_lease(nb_fleet *fleet, uint64_t worker_id, uint64_t lease, nb_grant *grant);
void nb_fleet_report_progress(nb_fleet *fleet, const Nibble__V1__ProgressReport *report);
void nb_fleet_report_failure(nb_fleet *fleet, const Nibble__V1__FailureReport *report);

/* Replaces `chunk` with up to NB_CHUNK_BYTES of an open step's adapter, in the encoding of that
 * hash, and sets *left_bytes to what follows them. False if there is no such encoding. */
bool nb_fleet_read_adapter(nb_fleet *fleet, nb_hash hash, size_t offset, nb_buffer *chunk,
                           size_t *left_bytes);

/* What a contribution may hold. */
typedef struct {
    int64_t value_count; /* the adapter's, whatever the kind of work */
    int64_t max_loss_count;
    bool is_audited; /* its job is, so it needs a digest */
} nb_expectation;

/* Whether a contribution with this header could still count, and so is worth receiving. Asking is a
 * sign that its worker is alive. */
bool nb_fleet_expects(nb_fleet *fleet, const Nibble__V1__ContributionHeader *header,
                      nb_expectation *expectation);
/* Takes ownership of a whole contribution, and says whether it counts. Fails if it could, but for
 * its targets' losses. */
bool nb_fleet_contribute(nb_fleet *fleet, bool *counts,
                         const Nibble__V1__ContributionHeader *header,
                         nb_contribution *contribution, nb_hash digest, int64_t upload_ms,
                         nb_error *err);

/* -- Status -- */

typedef struct {
    nb_identity identity;
    nb_member_state state;
    uint32_t counted_count;
    nb_worker_figures figures;
} nb_worker_status;

/* Of a job and the workers that serve it, or of the whole fleet. */
typedef struct {
    nb_job_state state; /* which is "loading" also while the base is quantized */
    nb_error error;
    nb_error obstacle, giving_up; /* empty for none */
    int32_t steps_finished;
    int32_t micro_batch_count; /* of the latest training step */
    bool is_shared;            /* other jobs are running too */
    nb_device_history history;
    size_t worker_count;
    nb_worker_status *workers; /* the caller frees it */
} nb_fleet_status;

nb_fleet_status nb_fleet_status_take(nb_fleet *fleet);
