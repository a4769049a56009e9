/* What a node's devices share during a run: the micro-batches that wait for one of them, how far
 * each has come, and the result. It touches no device. Thread-safe. */
#pragma once

#include "engine/backend/backend.h"
#include "engine/node/step.h"

/* Gives the node a micro-batch and that one's index in the step; or NULL, after which it is not
 * asked again. The node borrows the batch until the run ends. One call at a time, from any of the
 * devices' threads.
 *
 * A device asks when it has nothing to do, and as each backward pass starts. What it gets then goes
 * to whichever device is free first. So NULL comes while the last micro-batches are still at work.
 */
typedef const nb_micro_batch *nb_micro_batch_source(void *context, int32_t *index);

typedef struct {
    int64_t loss_sum;  /* in units of 1 / NB_LOSS_SCALE */
    const char *fault; /* static text if a micro-batch's numbers went wrong, else NULL */
    int32_t faulty_index;
    bool cancelled; /* by the pulse or the feed; then all the rest is zero */
} nb_run_result;

typedef struct nb_dispatcher nb_dispatcher;

nb_dispatcher *nb_dispatcher_new(int device_count, int32_t stage_count);
void nb_dispatcher_free(nb_dispatcher *d); /* accepts NULL */

/* Borrows the pulse and the context until the end. */
void nb_dispatcher_begin(nb_dispatcher *d, const nb_pulse *pulse, nb_micro_batch_source *source,
                         void *context);
/* Once every device has stopped. False if one of them failed. */
bool nb_dispatcher_end(nb_dispatcher *d, nb_run_result *result, nb_error *err);

/* -- For the devices -- */

/* The device has finished all that it was given, and its sum is settled. Returns its next
 * micro-batch, or NULL if there will be no more. */
const nb_micro_batch *nb_dispatcher_take(nb_dispatcher *d, int device, int32_t *index);
/* Gets a micro-batch from the source before any device is free for it. */
void nb_dispatcher_ask_ahead(nb_dispatcher *d);
/* The device's present micro-batch needs no more work enqueued for this stage or those above. */
void nb_dispatcher_note_stage(nb_dispatcher *d, int device, int32_t stage);
/* A micro-batch's outcome. `fault` is static text or NULL. */
void nb_dispatcher_note_loss(nb_dispatcher *d, int32_t index, int64_t loss_sum, const char *fault);
void nb_dispatcher_note_failure(nb_dispatcher *d, const nb_error *err);

/* -- For whoever reads the sum -- */

/* Blocks until no device will be given more work for this stage or those above. `is_over` says
 * whether the run has ended. Fails once it is cancelled, faulty or failed. */
bool nb_dispatcher_await_stage(nb_dispatcher *d, int32_t stage, bool *is_over, nb_error *err);
