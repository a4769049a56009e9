/* Private to the job list: its state, and what its files call with the lock held. */
#pragma once

#include <pthread.h>

#include "rpc/messages/job_summary.h"
#include "server/jobs/job_list.h"

typedef struct nb_listed_job {
    struct nb_listed_job *next;
    nb_job_list *list;
    char name[NB_MAX_NAME_BYTES + 1];
    nb_job_record record;       /* zeroed while a new name is only reserved */
    Nibble__V1__Status *status; /* from when it last ran, or was checked */
    bool is_parked;             /* a learner that gave up its place, and queues again when called */

    /* One thread at a time has taken the job, and alone may open it or write its record. */
    bool is_taken;
    bool is_running; /* that thread is its own */
    /* It has failed, and its thread only keeps for a fetch the adapter that cannot be saved. It
     * takes no other job's place meanwhile. A stop gives the adapter up. */
    bool is_stranded, is_given_up;
    nb_hosted_job *hosted; /* NULL unless it may be borrowed */
    nb_hosted_job *loaded; /* handed to its thread, which then need not load it */
    int loan_count;
    int waiter_count; /* calls that keep this entry in the list */
} nb_listed_job;

struct nb_job_list {
    nb_hosting *hosting;
    int most_running;
    const nb_log_listener *listener; /* the server's */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    nb_listed_job *entries; /* in the order of their first coming */
    int64_t last_number;
    bool is_started, is_closed;
    int running_count, stranded_count; /* the first includes the second */
    int64_t swept_ms;                  /* when it last looked for jobs that people have removed */
    double free_bytes;                 /* of the memory that the server had for jobs */
};

static inline bool nb_is_listed(const nb_listed_job *e)
{
    return e->record.settings != NULL;
}

static inline bool nb_is_waiting(const nb_listed_job *e)
{
    return nb_is_listed(e) && e->record.state == NB_JOB_QUEUED && !e->is_parked && !e->is_running;
}

/* Clients may have heard that it is over, but its thread has yet to record that. */
static inline bool nb_is_ending(const nb_listed_job *e)
{
    return e->is_running && !e->is_stranded &&
           (e->record.state != NB_JOB_QUEUED ||
            (e->hosted && nb_exchange_ending(e->hosted->live->exchange) != NB_RUNNING));
}

nb_listed_job *nb_job_list_find(const nb_job_list *list, const char *name); /* or NULL */
/* For one that is listed, and that the caller may reach. Without a call, anyone may. */
nb_rpc_code nb_job_list_reach(const nb_job_list *list, nb_listed_job **entry, const char *name,
                              const nb_call *call, nb_error *err);
/* Waits a little for a change. Not NB_RPC_OK once the call is over or the list is closed. */
nb_rpc_code nb_job_list_wait(nb_job_list *list, nb_call *call, nb_error *err);
/* What it is while it cannot be borrowed. */
nb_job_state nb_listed_job_state(const nb_listed_job *e);
void nb_listed_job_free(nb_listed_job *e);

/* Removing an ended job's folder is how people delete it. Looks for that of one name or, given
 * NULL, of all. Returns how many entries are left. */
int nb_job_list_forget_removed(nb_job_list *list, const char *only_name);

/* -- running.c -- */

void nb_job_list_start_waiting(nb_job_list *list);
/* Of a job that was taken. It starts whatever can now start. */
void nb_job_list_let_go(nb_job_list *list, nb_listed_job *e);
/* Whether it would be started at once if it joined the queue. */
bool nb_job_list_would_start(const nb_job_list *list, int64_t value_count);
