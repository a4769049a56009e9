/* Where the trainer's thread meets the threads that serve calls. One lock guards the fleet, the
 * coordinator and the open step, and nothing slow happens under it. Thread-safe. */
#pragma once

#include "rpc/messages/states.h"
#include "server/coordinator/coordinator.h"
#include "server/fleet/roll.h"
#include "server/transfer/contribution.h"
#include "server/transfer/shelf.h"
#include "text/batching/batcher.h"

typedef struct nb_exchange nb_exchange;

typedef enum { NB_RUNNING, NB_FINISHED, NB_STOPPED, NB_FAILED } nb_ending;

/* The arguments say where a resumed job stands. */
nb_exchange *nb_exchange_new(int32_t steps_finished, nb_device_history history);
void nb_exchange_free(nb_exchange *exchange); /* accepts NULL; no call may be open */

/* Ends the job, unless it has ended already. `error` goes with NB_FAILED, and is otherwise NULL. */
void nb_exchange_end(nb_exchange *exchange, nb_ending ending, const char *error);
nb_ending nb_exchange_ending(nb_exchange *exchange);
/* The first step waits until this many workers are ready. At first it is 1. */
void nb_exchange_expect_workers(nb_exchange *exchange, int count);
/* Once a pause has returned, no step finishes. False if the job has ended. */
bool nb_exchange_set_paused(nb_exchange *exchange, bool paused);
/* Says in the status why the output cannot be written, until it is called with NULL. */
void nb_exchange_set_obstacle(nb_exchange *exchange, const char *text);

/* -- For the trainer. Those that take `err` wait, and fail if the job is ended meanwhile. -- */

/* Offers the base's next shard to the workers, while later ones are being packed. Borrows its
 * bytes. */
void nb_exchange_offer_shard(nb_exchange *exchange, const nb_shard *shard);
/* Announces that the base is packed, and waits for the expected workers. */
bool nb_exchange_open(nb_exchange *exchange, nb_error *err);

/* One way to send the adapter. */
typedef struct {
    const void *bytes; /* NULL if it is not on offer */
    size_t size_bytes;
    nb_hash hash;
} nb_encoded_adapter;

/* One round of a step: its gradient, a part of the evaluation that follows it, or the reference
 * losses for either. What it points to is borrowed until its last contribution is counted, or the
 * job ends. By then the `losses` are filled in of each micro-batch that has them. */
typedef struct {
    int32_t number; /* 0 for the evaluation before training */
    const nb_batch *batch;
    const nb_task *tasks;      /* one for each micro-batch */
    const nb_dataset *dataset; /* to name the rows of a micro-batch that fails */
    nb_encoded_adapter fp32, bf16;
    nb_work_kind work;
    bool is_evaluation;
    nb_dpo_settings dpo; /* for micro-batches that have reference losses */
} nb_open_step;

bool nb_exchange_wants_bf16(nb_exchange *exchange);
/* A step may have no micro-batch. */
void nb_exchange_start_step(nb_exchange *exchange, const nb_open_step *step);
/* Sets *next to a counted contribution, which the caller frees, or to NULL once the step is to be
 * applied. */
bool nb_exchange_take_contribution(nb_exchange *exchange, nb_contribution **next, nb_error *err);
/* The workers that have contributed to the round. */
int nb_exchange_contributor_count(nb_exchange *exchange);
void nb_exchange_finish_step(nb_exchange *exchange);

/* After the end: waits, for a while, until every worker that ever joined has been told. */
void nb_exchange_await_farewells(nb_exchange *exchange, int64_t timeout_ms);

/* -- Membership. Here and below, those that take `call` wait, and give up once it is over. -- */

nb_rpc_code nb_exchange_join(nb_exchange *exchange, const nb_identity *identity,
                             uint64_t *worker_id, nb_error *err);
/* `informed`: the worker has had its last word. */
void nb_exchange_leave(nb_exchange *exchange, uint64_t worker_id, bool informed);

/* Logs why a member is about to leave. The status keeps it until another has become ready. */
void nb_exchange_note_giving_up(nb_exchange *exchange, uint64_t worker_id, const char *reason);

/* Something to tell a member. The last two are a last word. */
typedef struct {
    enum {
        NB_NOTICE_SHARD,
        NB_NOTICE_WELCOME,
        NB_NOTICE_CANCEL,
        NB_NOTICE_DISMISSAL,
        NB_NOTICE_END
    } kind;
    nb_shard shard;
    uint64_t lease;
    nb_ending ending;
    nb_error error; /* empty for none */
} nb_notice;

bool nb_exchange_await_notice(nb_exchange *exchange, nb_call *call, uint64_t worker_id,
                              nb_notice *notice);

/* Drains the member of that id or, given a name, every member of that name. Returns how many. */
int nb_exchange_drain(nb_exchange *exchange, uint64_t worker_id, const char *name);

/* -- Work -- */

nb_shelf *nb_exchange_shelf(nb_exchange *exchange);

/* Opens a lease or, given one, extends it. The caller frees the grant's micro-batch, which is
 * empty for a refusal. False if the worker is no member, or the job or the call is over. */
bool nb_exchange_lease(nb_exchange *exchange, nb_call *call, uint64_t worker_id, uint64_t lease,
                       bool wants_bf16, nb_grant *grant);
void nb_exchange_report_progress(nb_exchange *exchange, const Nibble__V1__ProgressReport *report);
void nb_exchange_report_failure(nb_exchange *exchange, const Nibble__V1__FailureReport *report);

/* Replaces `chunk` with up to NB_CHUNK_BYTES of the open step's adapter, in the encoding of that
 * hash, and sets *left_bytes to what follows them. False if there is no such encoding. */
bool nb_exchange_read_adapter(nb_exchange *exchange, nb_hash hash, size_t offset, nb_buffer *chunk,
                              size_t *left_bytes);

/* Whether a contribution with this header could still count, and so is worth receiving. */
bool nb_exchange_expects(nb_exchange *exchange, const Nibble__V1__ContributionHeader *header);
/* The most targets' losses that a contribution to the open step can carry. */
int64_t nb_exchange_wanted_loss_count(nb_exchange *exchange);
/* Fails if a whole contribution could count, but for its targets' losses. */
bool nb_exchange_check_losses(nb_exchange *exchange, const Nibble__V1__ContributionHeader *header,
                              const nb_contribution *contribution, nb_error *err);
/* After that: takes ownership of a whole contribution, and says whether it counts. `digest` is
 * needed only if the job is audited. */
bool nb_exchange_contribute(nb_exchange *exchange, const Nibble__V1__ContributionHeader *header,
                            nb_contribution *contribution, nb_hash digest, int64_t upload_ms);

/* -- Status -- */

typedef struct {
    nb_identity identity;
    nb_member_state state;
    uint32_t counted_count;
    nb_worker_figures figures;
} nb_worker_status;

typedef struct {
    nb_job_state state; /* which is "loading" also while the base is quantized */
    nb_error error;
    nb_error obstacle, giving_up; /* empty for none */
    int32_t steps_finished;
    int32_t micro_batch_count; /* of the latest training step */
    nb_device_history history;
    size_t worker_count;
    nb_worker_status *workers; /* the caller frees it */
} nb_fleet_status;

nb_fleet_status nb_exchange_status(nb_exchange *exchange);
