/* The roll of a fleet's workers. Not thread-safe: the fleet's lock guards it. */
#pragma once

#include "rpc/messages/lease.h"
#include "rpc/messages/worker_description.h"

typedef struct nb_member {
    struct nb_member *next;
    uint64_t id;
    nb_identity identity;
    bool ready; /* it has asked for work, so it holds the base */
    bool wants_bf16;
    nb_worker_figures figures;
    uint32_t counted_count; /* micro-batches */

    uint64_t request_count; /* for work; only the latest request gets the grant */
    nb_grant grant;         /* until that request picks it up */

    /* What its Join stream has yet to say. */
    int32_t told_shard_count;
    bool welcomed;
    uint64_t cancelled_lease;
    uint64_t next_job;
    enum { NB_STAYING, NB_DRAINING, NB_DRAINED, NB_DROPPED } standing;
} nb_member;

enum { NB_MAX_REMEMBERED_PROCESSES = 4 * NB_MAX_WORKERS };

/* Process ids. When it is full, it takes no more. */
typedef struct {
    uint64_t ids[NB_MAX_REMEMBERED_PROCESSES];
    size_t count;
} nb_process_set;

/* The devices that have joined a job, in this run or an earlier one. */
typedef struct {
    char first_kind[NB_MAX_KIND_BYTES + 1]; /* empty before any has */
    bool mixed;                             /* another kind has too */
} nb_device_history;

/* Returns whether this is the worker that makes it mixed. */
bool nb_device_history_add(nb_device_history *history, const nb_identity *identity);

/* A zeroed struct is an empty roll. */
typedef struct {
    nb_member *members; /* in the order of joining */
    int member_count;
    nb_process_set uninformed; /* those that have joined, and not had a last word */
    nb_process_set dropped;
} nb_roll;

/* NULL if the roll is full. */
nb_member *nb_roll_add(nb_roll *roll, const nb_identity *identity);
nb_member *nb_roll_find(const nb_roll *roll, uint64_t id); /* or NULL */
/* `informed`: it has been told to exit, and need not be waited for at the end. */
void nb_roll_remove(nb_roll *roll, nb_member *member, bool informed);

void nb_roll_drop(nb_roll *roll, nb_member *member);
bool nb_roll_has_dropped(const nb_roll *roll, uint64_t process_id);

int nb_roll_ready_count(const nb_roll *roll);
