/* Private to the exchange: its state, and what its files call with the lock held. */
#pragma once

#include <pthread.h>

#include "server/fleet/exchange.h"

struct nb_exchange {
    pthread_mutex_t lock;
    /* Three, since hundreds of threads may be waiting, and most changes concern few of them. */
    pthread_cond_t for_trainer; /* and for whoever waits on the trainer */
    pthread_cond_t for_leases;
    pthread_cond_t for_streams; /* those of Join */

    nb_shelf *shelf;
    bool base_ready;
    bool paused;
    nb_ending ending;
    nb_error error;
    nb_error obstacle;

    nb_roll roll;
    nb_error giving_up; /* of the last worker that did, unless one has become ready since */
    int expected_workers;
    nb_coordinator *coordinator;
    int lost_lease_count; /* since the last contribution */
    bool warned_of_unaudited;

    nb_open_step step;
    int64_t wanted_loss_count; /* in all of the step's micro-batches */
    enum { NB_BETWEEN_STEPS, NB_STEP_OPEN, NB_STEP_COUNTED, NB_STEP_APPLYING } phase;
    nb_buffer counted; /* nb_contribution pointers that the trainer has yet to take */
    int64_t round_count;
    int contributor_count; /* to this round */
    int64_t ticked_ms;

    int32_t micro_batch_count; /* of the latest training step */
    int32_t steps_finished;
};

static inline void nb_exchange_lock(nb_exchange *x)
{
    pthread_mutex_lock(&x->lock);
}

static inline void nb_exchange_unlock(nb_exchange *x)
{
    pthread_mutex_unlock(&x->lock);
}

/* Whether the step's batch and adapter may be read. */
static inline bool nb_exchange_step_is_open(const nb_exchange *x)
{
    return x->phase == NB_STEP_OPEN && x->ending == NB_RUNNING;
}

void nb_exchange_end_locked(nb_exchange *x, nb_ending ending, const char *error);
/* Waits a little for a change, with the lock released. False if the call is over. */
bool nb_exchange_wait_in_call(nb_exchange *x, pthread_cond_t *change, nb_call *call);

/* Gives the coordinator an event and carries out its decisions. `report` is the worker's, for a
 * failure. Returns whether the event's contribution counts. */
bool nb_exchange_dispatch(nb_exchange *x, const nb_fleet_event *event,
                          const Nibble__V1__FailureReport *report);
/* Dismisses a draining member if it holds no lease. */
void nb_exchange_try_to_dismiss(nb_exchange *x, nb_member *member);
