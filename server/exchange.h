/* Where the trainer's thread meets the threads that serve calls. One lock guards the fleet, the
 * coordinator and the open step, and nothing slow happens under it. Thread-safe. */
#pragma once

#include "server/contribution.h"
#include "server/fleet.h"
#include "text/batcher.h"

typedef struct nb_exchange nb_exchange;

nb_exchange *nb_exchange_new(void);
void nb_exchange_free(nb_exchange *exchange); /* accepts NULL; no call may be open */

/* Ends the job, unless it has ended already. `error` is NULL for success. */
void nb_exchange_end(nb_exchange *exchange, const char *error);
bool nb_exchange_has_ended(nb_exchange *exchange);
/* The first step waits until this many workers are ready. At first it is 1. */
void nb_exchange_expect_workers(nb_exchange *exchange, int count);

/* -- For the trainer. Those that take `err` wait, and fail if the job is ended meanwhile. -- */

/* Announces that the base is packed, and waits for the expected workers. */
bool nb_exchange_open(nb_exchange *exchange, nb_error *err);

/* The batch and the adapter are borrowed until the step's last contribution is counted. */
typedef struct {
    int32_t number;
    const nb_batch *batch;
    const nb_dataset *dataset; /* to name the rows of a micro-batch that fails */
    const float *adapter;
    nb_hash adapter_hash;
} nb_open_step;

void nb_exchange_start_step(nb_exchange *exchange, const nb_open_step *step);
/* Sets *next to a counted contribution, which the caller frees, or to NULL once all are in. */
bool nb_exchange_take_contribution(nb_exchange *exchange, nb_contribution **next, nb_error *err);
/* Publishes the step's figures. Returns how many workers contributed to it. */
int nb_exchange_finish_step(nb_exchange *exchange, double loss, double tokens_per_second);

/* After the end: waits, for a while, until every worker that ever joined has been told. */
void nb_exchange_await_farewells(nb_exchange *exchange, int64_t timeout_ms);

/* -- For calls. Those that take `call` wait, and give up once it is over. -- */

/* Returns the new member's id. */
uint64_t nb_exchange_join(nb_exchange *exchange, const nb_identity *identity);
void nb_exchange_leave(nb_exchange *exchange, uint64_t worker_id, bool informed);

/* True once the base is packed; false if the job or the call ends first. */
bool nb_exchange_await_base(nb_exchange *exchange, nb_call *call);
/* True once the job has ended, with its error, empty for success, in `error`. */
bool nb_exchange_await_end(nb_exchange *exchange, nb_call *call, nb_error *error);

/* Opens a lease or, given one, extends it. The caller frees the grant's micro-batch, which is
 * empty for a refusal. False if the worker is no member, or the job or the call is over. */
bool nb_exchange_lease(nb_exchange *exchange, nb_call *call, uint64_t worker_id, uint64_t lease,
                       nb_grant *grant);

/* Copies some bytes of the open step's adapter. False if that has another hash. */
bool nb_exchange_read_adapter(nb_exchange *exchange, nb_hash hash, void *bytes, size_t offset,
                              size_t size_bytes);

/* Whether a contribution with this header could still count, and so is worth receiving. */
bool nb_exchange_expects(nb_exchange *exchange, const Nibble__V1__ContributionHeader *header);
/* Takes ownership of a whole contribution, and says whether it counts. */
bool nb_exchange_contribute(nb_exchange *exchange, const Nibble__V1__ContributionHeader *header,
                            nb_contribution *contribution, int64_t upload_ms);
void nb_exchange_report_failure(nb_exchange *exchange, const Nibble__V1__FailureReport *report);

typedef struct {
    nb_identity identity;
    const char *state;
    uint32_t counted_count;
} nb_worker_snapshot;

/* The states are those of Status in nibble.proto. */
typedef struct {
    const char *state;
    nb_error error;
    int32_t steps_finished;
    double loss, tokens_per_second;
    size_t worker_count;
    nb_worker_snapshot *workers; /* the caller frees it */
} nb_snapshot;

nb_snapshot nb_exchange_snapshot(nb_exchange *exchange);
