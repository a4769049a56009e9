/* Private to the fleet and its exchanges: their state, and what is called with the lock held. */
#pragma once

#include <pthread.h>

#include "server/coordinator/scheduler.h"
#include "server/fleet/exchange.h"

struct nb_fleet {
    pthread_mutex_t lock;
    /* Several, since hundreds of threads may be waiting, and most changes concern few of them. */
    pthread_cond_t for_leases;
    pthread_cond_t for_streams; /* those of Join */
    pthread_cond_t for_farewells;

    nb_shelf *shelf;
    bool takes_jobs;
    bool is_open;
    nb_ending ending;
    nb_error error;

    nb_roll roll;
    nb_error giving_up;   /* of the last worker that did, unless one has become ready since */
    int lost_lease_count; /* since the last contribution */
    nb_scheduler *scheduler;
    nb_exchange *exchanges;
};

struct nb_exchange {
    nb_fleet *fleet;
    nb_exchange *next;
    const nb_log_listener *listener;
    pthread_cond_t changed; /* for the job's thread, and whoever waits on that */

    nb_job_offer offer;
    uint64_t id; /* 0 until it is open */
    bool paused;
    nb_ending ending;
    nb_error error; /* of the job, or of a round that has failed */
    nb_error obstacle;
    nb_error giving_up; /* of the last worker that gave up just this job */
    int expected_workers;
    nb_device_history history;
    bool warned_of_unaudited;

    nb_open_step step;
    int64_t wanted_loss_count; /* in all of the step's micro-batches */
    enum {
        NB_BETWEEN_STEPS,
        NB_STEP_OPEN,
        NB_STEP_COUNTED,
        NB_STEP_APPLYING,
        NB_STEP_FAILED
    } phase;
    bool must_abandon;      /* the scheduler still has a step that is over */
    nb_buffer counted;      /* nb_contribution pointers that the job's thread has yet to take */
    nb_buffer contributors; /* the ids of those to this round */
    int64_t round_count;
    int64_t ticked_ms;

    int32_t micro_batch_count; /* of the latest training step */
    int32_t steps_finished;
};

static inline void nb_fleet_lock(nb_fleet *f)
{
    pthread_mutex_lock(&f->lock);
}

static inline void nb_fleet_unlock(nb_fleet *f)
{
    pthread_mutex_unlock(&f->lock);
}

/* Whether the step's batch and adapter may be read. */
static inline bool nb_exchange_step_is_open(const nb_exchange *x)
{
    return x->phase == NB_STEP_OPEN && x->ending == NB_RUNNING;
}

/* -- state.c -- */

nb_exchange *nb_fleet_find_exchange(const nb_fleet *f, uint64_t job); /* or NULL */
/* Waits a little for a change, with the lock released. False if the call is over. */
bool nb_fleet_wait_in_call(nb_fleet *f, pthread_cond_t *change, nb_call *call);
void nb_fleet_wake_jobs(nb_fleet *f);

/* The scheduler hears of these two at the next dispatch. */
void nb_exchange_mark_end(nb_exchange *x, nb_ending ending, const char *error);
void nb_exchange_mark_failure(nb_exchange *x, const char *error);
/* The caller frees it. NULL if there is none. */
nb_contribution *nb_exchange_pop_counted(nb_exchange *x);
void nb_exchange_note_kind(nb_exchange *x, const nb_identity *identity);
nb_adapter_offer nb_exchange_adapter_offer(const nb_exchange *x);
/* Of the job, and to its listener. */
void nb_exchange_warn(const nb_exchange *x, const char *format, ...) NB_PRINTF(2);

/* -- actions.c -- */

/* Gives the scheduler an event, unless that is NULL, and carries out its decisions. `report` is the
 * worker's, for a failure. Returns whether the event's contribution counts. */
bool nb_fleet_dispatch(nb_fleet *f, const nb_fleet_event *event,
                       const Nibble__V1__FailureReport *report);
/* Dismisses a draining member if it holds no lease. */
void nb_fleet_try_to_dismiss(nb_fleet *f, nb_member *member);
