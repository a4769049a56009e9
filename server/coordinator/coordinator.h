/* Decides who computes what, so that each micro-batch of a step counts exactly once, and soon.
 *
 * It is a state machine with no socket, clock, lock or thread: an event and the time go in, and
 * actions come out for the caller to carry out. The server and a seeded simulator drive the same
 * code. A worker holds at most one lease, on the set of micro-batches that it adds into one sum. */
#pragma once

#include "base/hash.h"
#include "rpc/messages/protocol.h"
#include "tensor/work.h"

/* A holder that shows no progress for this long has its set copied by an idle worker. */
enum { NB_STALL_MS = 2000 };
/* Bounds a contribution's trailer. */
enum { NB_MAX_LEASE_MICRO_BATCHES = 4096 };

typedef struct {
    int32_t token_count;
    bool audited; /* it counts only once two workers have given the same sum for it */
} nb_task;

/* Each with its member of nb_fleet_event's union, if it has one. */
typedef enum {
    NB_EVENT_STEP_STARTED,      /* step: the one before must have been applied */
    NB_EVENT_STEP_ABANDONED,    /* its leases are cancelled, and another step may start */
    NB_EVENT_WORKER_JOINED,     /* it will want work once it has loaded the base */
    NB_EVENT_LEASE_WANTED,      /* request: it gives up any lease; a later event may grant one */
    NB_EVENT_REQUEST_WITHDRAWN, /* it stops waiting, and gives up a lease that was just granted */
    NB_EVENT_BUSY_ELSEWHERE,    /* request: it stops waiting, as it has another job's work */
    NB_EVENT_EXTENSION_WANTED,  /* extension: for a device that is free or starting backward */
    NB_EVENT_PROGRESS,          /* progress */
    NB_EVENT_CONTRIBUTION_ARRIVED, /* contribution: a sum has arrived whole */
    NB_EVENT_MICRO_BATCH_FAILED,   /* failure */
    NB_EVENT_WORKER_LEFT,          /* departure */
    NB_EVENT_TICK,                 /* send one about every 100 ms while a step is open */
} nb_fleet_event_kind;

/* Apart from the kind and a step, its fields may come straight from a peer. */
typedef struct {
    nb_fleet_event_kind kind;
    uint64_t job;    /* only for the scheduler */
    uint64_t worker; /* 0 for a step and a tick, and for nothing else */
    union {
        struct {
            const nb_task *tasks;
            size_t task_count;
            nb_work_kind work; /* only a gradient's times say how long work takes */
        } step;
        struct {
            uint64_t process; /* the same when it joins again, so it cannot confirm its own sum */
            uint64_t device_kind;
            uint32_t device_count;
            uint64_t uploading[NB_MAX_UPLOADING_LEASES]; /* only for the scheduler: leases, or 0 */
        } request;
        struct { /* which is granted or refused at once */
            uint64_t lease;
            bool draining; /* it takes no new work, only the rest of a set */
        } extension;
        struct {
            uint64_t lease;
            uint64_t done_tokens; /* the worth of what it has computed */
        } progress;
        struct {
            uint64_t lease;
            const uint32_t *micro_batches;
            size_t count;
            int64_t upload_ms;
            nb_hash digest; /* of the exact sums; read only for an audited micro-batch */
        } contribution;
        struct {
            uint64_t lease;
            uint32_t micro_batch;
        } failure;
        struct {
            bool draining; /* or else it died */
        } departure;
    };
} nb_fleet_event;

typedef enum {
    NB_ACTION_GRANT,      /* give `micro_batch` to `worker`, under `lease` */
    NB_ACTION_REFUSE,     /* tell `worker` to hand in what it has */
    NB_ACTION_CANCEL,     /* tell `worker` to drop `lease`: another has finished its set */
    NB_ACTION_ADD_TO_SUM, /* count this event's contribution; without this action, discard it */
    NB_ACTION_APPLY_STEP, /* every micro-batch is counted */
    NB_ACTION_FORETELL,   /* only from the scheduler: `worker`'s next lease should be in `job` */

    /* Of `worker` and `micro_batch`. */
    NB_ACTION_NOTE_RETRY,     /* it failed, and will be tried once more */
    NB_ACTION_NOTE_TRIAL,     /* so many have died on it that it now waits for proven workers */
    NB_ACTION_NOTE_UNAUDITED, /* it was counted unchecked: no other worker is of its kind */
    NB_ACTION_DROP_WORKER,    /* two others agree against its sum; it has been forgotten */
    /* After these the step is to be abandoned. */
    NB_ACTION_STOP_FAILING,  /* it failed a second time */
    NB_ACTION_STOP_LETHAL,   /* workers that live on without it die on it, down to the last */
    NB_ACTION_STOP_DISPUTED, /* its sums differ, and no further worker can settle which is right */
} nb_action_kind;

typedef struct {
    nb_action_kind kind;
    uint64_t job; /* set by the scheduler */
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

/* Its leases are numbered from one above `last_lease`. */
nb_coordinator *nb_coordinator_new(uint64_t last_lease);
void nb_coordinator_free(nb_coordinator *coordinator); /* accepts NULL */

nb_actions nb_coordinator_handle(nb_coordinator *coordinator, const nb_fleet_event *event,
                                 int64_t now_ms);

/* The lease that a worker holds, or 0. Numbers are never used twice. */
uint64_t nb_coordinator_lease_of(const nb_coordinator *coordinator, uint64_t worker_id);
/* Whether it has joined, and has neither left nor been dropped. */
bool nb_coordinator_has_worker(const nb_coordinator *coordinator, uint64_t worker_id);
/* The step's micro-batches that nobody holds. */
uint32_t nb_coordinator_queued_count(const nb_coordinator *coordinator);
