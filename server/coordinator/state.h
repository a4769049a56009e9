/* Private to the coordinator: its state, and the rules that its files give each other. */
#pragma once

#include "base/buffer.h"
#include "server/coordinator/coordinator.h"

#define NB_NO_TASK UINT32_MAX

/* The sum that one worker gave for an audited micro-batch. */
typedef struct {
    uint64_t worker, process;
    nb_hash digest;
} nb_vote;

/* Micro-batches that are summed together. Sets are equal or disjoint, since a sum cannot be taken
 * apart: a set may have several holders, but once it has had a second, it never grows. */
typedef struct {
    uint32_t last, size;
    int64_t token_count;
    int holder_count;
    bool sealed;
} nb_set;

/* What is known against a micro-batch that workers have died on. */
typedef struct {
    uint32_t death_count;
    uint64_t youngest_elder; /* the rank of the last worker that is to try it in its turn */
    int64_t died_ms;         /* the latest death */
    int64_t longest_held_ms; /* by a worker that then died */
    bool is_on_trial;
    int telling_count;              /* deaths in its trial, in a row */
    uint32_t next_trial_from_count; /* of deaths */
} nb_suspicion;

typedef struct {
    nb_task task;
    enum { NB_QUEUED, NB_LEASED, NB_COUNTED } state;

    /* While it is leased. A set is named by its first micro-batch, and kept there. */
    uint32_t first, next;
    nb_set set;

    uint64_t failed_on; /* a worker, or 0 */
    nb_suspicion suspicion;
    nb_vote votes[2]; /* two means that they differ */
    int vote_count;
    uint64_t vote_kind;
    bool disputed;
} nb_task_state;

typedef struct {
    uint64_t id, process;
    uint64_t device_kind;
    uint32_t device_count;
    uint64_t rank;  /* in the order of joining, from 1 */
    bool loading;   /* it has not asked for work yet */
    bool waiting;   /* for a lease */
    bool elsewhere; /* its devices work for another job */
    int64_t ready_ms, active_ms;

    uint64_t lease;         /* 0 without one */
    uint32_t first, cursor; /* its set, and the micro-batch that it was last given */
    uint32_t granted_count;
    int64_t granted_tokens, done_tokens;
    int64_t opened_ms, due_ms; /* the latter: when its arithmetic should be done */

    double ms_per_token; /* on one of its devices, transfers included; 0 while unknown */
    int64_t measured_ms;
} nb_worker_state;

struct nb_coordinator {
    int64_t now_ms;
    nb_buffer actions;

    nb_task_state *tasks;
    uint32_t task_count, counted_count, queued_count;
    uint32_t first_queued; /* no micro-batch before this one is queued */
    int64_t queued_tokens;
    nb_work_kind work;

    nb_worker_state *workers;
    size_t worker_count;
    uint64_t last_rank, last_lease;
    double upload_ms; /* a running mean, for one contribution */

    uint64_t counted_total, death_total; /* over the whole job */
};

/* -- pace.c: who is quick, and who has stalled -- */

/* One that is loading counts as stalled, and as hung. */
bool nb_pace_is_stalled(const nb_coordinator *c, const nb_worker_state *w);
/* Stalled for so long that nothing waits for it: it may stay connected for ever. */
bool nb_pace_is_hung(const nb_coordinator *c, const nb_worker_state *w);
/* Whether the sum that `w` is making has become too much to lose. */
bool nb_pace_sum_is_old(const nb_coordinator *c, const nb_worker_state *w);
/* Whether clearly quicker workers would finish all that is left before `w` finished this
 * micro-batch. */
bool nb_pace_others_are_sooner(const nb_coordinator *c, const nb_worker_state *w, uint32_t task);
/* How long the holder still needs for its set; infinite if it has stalled. */
double nb_pace_remaining_ms(const nb_coordinator *c, const nb_worker_state *w);
/* Whether `w`, starting now, would finish the set clearly before `remaining_ms` have passed. */
bool nb_pace_copy_is_sooner(const nb_coordinator *c, const nb_worker_state *w, const nb_set *set,
                            double remaining_ms);

void nb_pace_note_grant(const nb_coordinator *c, nb_worker_state *w, uint32_t task);
void nb_pace_note_progress(const nb_coordinator *c, nb_worker_state *w, uint64_t done_tokens);
void nb_pace_note_upload(nb_coordinator *c, int64_t upload_ms);
/* Learns the worker's speed from a lease that it has finished, or that is being cancelled. */
void nb_pace_note_end(const nb_coordinator *c, nb_worker_state *w, bool finished);

/* -- deaths.c: whether a micro-batch is what kills its workers -- */

bool nb_deaths_suspect(const nb_task_state *task);
/* Whether it must go to the longest-lived worker. */
bool nb_deaths_need_eldest(const nb_coordinator *c, const nb_task_state *task);
/* Whether `w` has lived long enough without it. */
bool nb_deaths_allow(const nb_coordinator *c, const nb_worker_state *w, const nb_task_state *task);

typedef enum { NB_DEATH_ORDINARY, NB_DEATH_OPENS_TRIAL, NB_DEATH_CONVICTS } nb_death;

/* Of a worker that is still listed. The result concerns the last micro-batch that it was given. */
nb_death nb_deaths_note(nb_coordinator *c, const nb_worker_state *w);

/* -- trust.c: failures and audits, and who may take what -- */

/* Whether a retry or an audit lets only some workers take it. */
bool nb_trust_restricts(const nb_task_state *task);
bool nb_trust_allows(const nb_coordinator *c, const nb_worker_state *w, const nb_task_state *task);
/* The longest-lived of those who could take it now, or NULL. */
const nb_worker_state *nb_trust_eldest(const nb_coordinator *c, const nb_task_state *task);

typedef enum {
    NB_VERDICT_CONFIRMED, /* and *outvoted is the worker that disagreed, or 0 */
    NB_VERDICT_UNCHECKED,
    NB_VERDICT_PENDING,
    NB_VERDICT_DISPUTED,
} nb_verdict;

nb_verdict nb_trust_judge(const nb_coordinator *c, const nb_worker_state *w, nb_task_state *task,
                          nb_hash digest, uint64_t *outvoted);
