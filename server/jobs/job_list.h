/* The jobs of a server that takes them: a queue that outlives a kill, and a thread for each one
 * that is running. They start in the order in which they came, as far as there is room.
 * Thread-safe. */
#pragma once

#include "rpc/access/credentials.h"
#include "server/jobs/hosted_job.h"

enum { NB_MAX_LISTED_JOBS = 1024 };

typedef struct nb_job_list nb_job_list;

/* Reads the queue. Nothing runs until it is started, which sets the memory of `hosting`. */
nb_job_list *nb_job_list_open(nb_hosting *hosting, int most_running, nb_error *err);
/* Once the base is packed. Refuses a base that is not that of the unfinished jobs. */
bool nb_job_list_start(nb_job_list *list, nb_error *err);
/* For a process that is about to die: saves the running jobs, and starts no other. */
void nb_job_list_suspend(nb_job_list *list);
/* Ends the running jobs, which stay in the queue, and lets in no other. */
void nb_job_list_close(nb_job_list *list);
/* The same, unless a job with data is running or queued. */
nb_rpc_code nb_job_list_close_if_idle(nb_job_list *list, nb_call *call, nb_error *err);
void nb_job_list_free(nb_job_list *list); /* accepts NULL; no call may be open */

/* -- Looking -- */

/* For nb_message_free. */
nb_rpc_code nb_job_list_status(nb_job_list *list, const char *name, Nibble__V1__Status **status,
                               nb_error *err);
/* Sets the jobs of the server's own status. */
void nb_job_list_summarize(nb_job_list *list, Nibble__V1__Status *status);
void nb_job_list_count(nb_job_list *list, int *running_count, int *queued_count);
/* The status of each job, for nb_message_free, in a list that the caller frees. */
Nibble__V1__Status **nb_job_list_statuses(nb_job_list *list, size_t *count);

/* -- Reaching one. A user may reach only its own. -- */

typedef enum {
    NB_IF_RUNNING,
    NB_TO_FETCH, /* one that is not running is opened for it */
    NB_TO_DRIVE, /* a learner: waits for its turn in the queue, until the call is over */
} nb_reach;

typedef struct {
    nb_hosted_job *hosted; /* NULL if the job is not running */
    nb_job_state state;    /* then: why not, and where it stands */
    uint32_t step;
    struct nb_listed_job *entry;
    bool was_opened;
} nb_job_loan;

/* With NB_RPC_OK the loan must be given back. */
nb_rpc_code nb_job_list_borrow(nb_job_list *list, nb_job_loan *loan, const char *name,
                               nb_call *call, nb_reach reach, nb_error *err);
void nb_job_list_give_back(nb_job_list *list, nb_job_loan *loan);
/* For a learner that the call may reach: a copy of its settings, which the caller releases. */
nb_rpc_code nb_job_list_learner_settings(nb_job_list *list, json_t **settings, const char *name,
                                         const nb_call *call, nb_error *err);

/* For one that is not running, or has just been ended: takes it out of the queue, or puts it back.
 * That is on disk when these return. *step is where it stands. */
nb_rpc_code nb_job_list_set_queued(nb_job_list *list, const char *name, nb_call *call,
                                   bool is_queued, uint32_t *step, nb_error *err);

/* -- Adding one -- */

/* Reserves the name, waits for the base, and sets the record's name and user. *is_repeated says
 * that the learner of the record's nonce is there already, and then nothing is reserved. */
nb_rpc_code nb_job_list_reserve(nb_job_list *list, nb_job_record *record, const char *name,
                                nb_call *call, bool *is_repeated, nb_error *err);
/* One of these two must follow. The first takes ownership of both, with the job loaded. */
bool nb_job_list_add(nb_job_list *list, nb_job_record *record, nb_hosted_job *hosted,
                     nb_error *err);
void nb_job_list_release(nb_job_list *list, const char *name);
