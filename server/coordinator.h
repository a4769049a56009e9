/* Decides who computes what, so that each micro-batch of a step counts exactly once.
 *
 * It is a state machine with no socket, clock, lock or thread: an event and the time go in, and
 * actions come out for the caller to carry out. A worker holds at most one lease, the set of
 * micro-batches that it is adding into one sum. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    /* A step of `micro_batch_count` begins. The one before must have been applied. */
    NB_EVENT_STEP_STARTED,
    /* `worker` gives up any lease and wants a new one. The grant may come with a later event. */
    NB_EVENT_LEASE_WANTED,
    /* `worker` would add to `lease`. It gets a grant or a refusal at once. */
    NB_EVENT_EXTENSION_WANTED,
    /* The sum of `micro_batches` under `lease` has arrived whole, taking `upload_ms`. */
    NB_EVENT_CONTRIBUTION_ARRIVED,
    /* `worker` could not compute micro_batches[0] of `lease`. */
    NB_EVENT_MICRO_BATCH_FAILED,
    /* `worker` is gone, or has stopped waiting. */
    NB_EVENT_WORKER_LEFT,
} nb_event_kind;

/* Apart from the kind, its fields may come straight from a peer. */
typedef struct {
    nb_event_kind kind;
    uint64_t worker;
    uint64_t lease;
    const uint32_t *micro_batches;
    size_t micro_batch_count;
    int64_t upload_ms;
} nb_event;

typedef enum {
    NB_ACTION_GRANT,      /* give `micro_batch` to `worker`, under `lease` */
    NB_ACTION_REFUSE,     /* tell `worker` to hand in what it has */
    NB_ACTION_ADD_TO_SUM, /* count this event's contribution; without this action, discard it */
    NB_ACTION_APPLY_STEP, /* every micro-batch is counted */
    NB_ACTION_STOP_JOB,   /* because of `micro_batch`, which failed on `worker` */
} nb_action_kind;

typedef struct {
    nb_action_kind kind;
    uint64_t worker;
    uint64_t lease;
    uint32_t micro_batch;
} nb_action;

/* Valid until the next event. */
typedef struct {
    const nb_action *items;
    size_t count;
} nb_actions;

typedef struct nb_coordinator nb_coordinator;

nb_coordinator *nb_coordinator_new(void);
void nb_coordinator_free(nb_coordinator *coordinator); /* accepts NULL */

nb_actions nb_coordinator_handle(nb_coordinator *coordinator, const nb_event *event,
                                 int64_t now_ms);

bool nb_coordinator_has_lease(const nb_coordinator *coordinator, uint64_t worker_id);
