/* Where a job's thread meets the fleet, to open a step and take the contributions. Thread-safe. */
#pragma once

#include "base/log.h"
#include "server/coordinator/coordinator.h"
#include "server/fleet/fleet.h"
#include "text/batching/batcher.h"

typedef struct nb_exchange nb_exchange;

/* What the fleet logs about the job goes to `listener`, which is borrowed. The last two say where a
 * resumed job stands. */
nb_exchange *nb_exchange_new(nb_fleet *fleet, const nb_log_listener *listener,
                             int32_t steps_finished, nb_device_history history);
void nb_exchange_free(nb_exchange *exchange); /* accepts NULL */

/* Ends the job, unless it has ended already. `error` goes with NB_FAILED, and is otherwise NULL. */
void nb_exchange_end(nb_exchange *exchange, nb_ending ending, const char *error);
nb_ending nb_exchange_ending(nb_exchange *exchange);
/* The first step waits until this many workers are ready. At first it is 1. */
void nb_exchange_expect_workers(nb_exchange *exchange, int count);
/* Once a pause has returned, no step finishes. False if the job has ended. */
bool nb_exchange_set_paused(nb_exchange *exchange, bool paused);
bool nb_exchange_is_paused(nb_exchange *exchange);
/* Says in the status why the output cannot be written, until it is called with NULL. */
void nb_exchange_set_obstacle(nb_exchange *exchange, const char *text);
nb_fleet_status nb_exchange_status(nb_exchange *exchange);

/* -- For the job's thread. Those that take `err` wait, and fail once the job is ended. -- */

typedef struct {
    Nibble__V1__Job *description;
    int64_t value_count;
    char *planning_advice; /* for a worker that has no room for the job; or NULL */
    bool is_audited;
    bool is_driven; /* by a client, so a round that fails leaves the job as it was */
} nb_job_offer;

/* Offers the job to the workers. It takes ownership of what the offer points to. */
void nb_exchange_open(nb_exchange *exchange, nb_job_offer offer);
bool nb_exchange_await_workers(nb_exchange *exchange, nb_error *err);

/* One way to send the adapter. */
typedef struct {
    const void *bytes; /* NULL if it is not on offer */
    size_t size_bytes;
    nb_hash hash;
} nb_encoded_adapter;

/* One round of a step: its gradient, a part of the evaluation that follows it, the reference losses
 * for either, or a client's call. What it points to is borrowed until its last contribution is
 * counted, or it fails. By then each micro-batch has the losses or draws that it asks for. */
typedef struct {
    int32_t number; /* 0 for the evaluation before training */
    const nb_batch *batch;
    const nb_task *tasks;      /* one for each micro-batch */
    const nb_dataset *dataset; /* to name the rows of a micro-batch that fails; or NULL */
    nb_encoded_adapter fp32, bf16;
    nb_work_kind work;
    bool is_evaluation;
    nb_dpo_settings dpo; /* for micro-batches that have reference losses */
    nb_call_terms terms;
} nb_open_step;

bool nb_exchange_wants_bf16(nb_exchange *exchange);
/* A step may have no micro-batch. */
void nb_exchange_start_step(nb_exchange *exchange, const nb_open_step *step);
/* Sets *next to a counted contribution, which the caller frees, or to NULL once the step is to be
 * applied. */
bool nb_exchange_take_contribution(nb_exchange *exchange, nb_contribution **next, nb_error *err);
/* Fails the round, and with it the job unless that is driven. */
void nb_exchange_fail_step(nb_exchange *exchange, const char *error);
/* The workers that have contributed to the round. */
int nb_exchange_contributor_count(nb_exchange *exchange);
void nb_exchange_finish_step(nb_exchange *exchange, int32_t steps_finished);
