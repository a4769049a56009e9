/* .queue/ in the folder of a server that takes jobs: all that it must know of them after a kill. It
 * is apart from their outputs, which people publish.
 *
 *     .base.json, .lock    the server's, under names that no job can have
 *     NAME/job.json        a job's record
 *     NAME/status.pb       its Status when it last stopped running
 *     NAME/inputs-XXXX/    the files that were uploaded with it
 *     NAME/calls/, frozen/ a learner's */
#pragma once

#include "base/json.h"
#include "base/list.h"
#include "rpc/messages/protocol.h"
#include "rpc/messages/states.h"

#define NB_QUEUE_FOLDER ".queue"

typedef struct nb_queue_folder nb_queue_folder;

/* Creates and locks it. Refuses a root that another server holds, or that is one job's output. */
nb_queue_folder *nb_queue_folder_open(const char *root, nb_error *err);
void nb_queue_folder_free(nb_queue_folder *queue); /* accepts NULL */

/* The commit that the jobs have used of this hub model, or NULL. Borrowed. */
const char *nb_queue_folder_commit(const nb_queue_folder *queue, const char *model);
/* Records the base. If `must_match`, it refuses other weights than those recorded before. */
bool nb_queue_folder_set_base(nb_queue_folder *queue, const char *model, const char *commit,
                              nb_hash weights, bool must_match, nb_error *err);

/* Owns its JSON. A zeroed struct is none. */
typedef struct {
    char name[NB_MAX_NAME_BYTES + 1];
    char user[NB_MAX_NAME_BYTES + 1]; /* empty for the admin */
    int64_t number;                   /* its place in the queue */
    double submitted_unix_seconds;
    json_t *settings;    /* {NAME: [VALUE]} */
    json_t *files;       /* {SETTING: [NAME]} */
    char inputs[32];     /* the folder of those; or empty */
    uint64_t nonce;      /* of a learner; else 0 */
    int64_t value_count; /* the adapter's */
    nb_job_state state;  /* NB_JOB_QUEUED until it has ended */
} nb_job_record;

void nb_job_record_free(nb_job_record *record);

/* The caller frees these. `inner` may be NULL. */
char *nb_queue_folder_path(const nb_queue_folder *queue, const char *job, const char *inner);
char *nb_queue_folder_output(const nb_queue_folder *queue, const char *job);
const char *nb_queue_folder_root(const nb_queue_folder *queue);

/* In doubt it has one. */
bool nb_queue_folder_has_output(const nb_queue_folder *queue, const char *job);
/* Removes a job's output if it was only claimed, as a kill leaves it while the job is checked. */
void nb_queue_folder_clear_claim(const nb_queue_folder *queue, const char *job);

/* Adds the name of each job that has a record, and removes what is left of those that have none. */
bool nb_queue_folder_list(const nb_queue_folder *queue, nb_list *names, nb_error *err);
bool nb_queue_folder_read(const nb_queue_folder *queue, nb_job_record *record, const char *job,
                          nb_error *err);
bool nb_queue_folder_write(const nb_queue_folder *queue, const nb_job_record *record,
                           nb_error *err);
/* Removes the uploads that the record has no use for or, without one, all that is kept here. */
void nb_queue_folder_tidy(const nb_queue_folder *queue, const char *job,
                          const nb_job_record *record);

/* It only informs people, so NULL if it cannot be read, and a failure to write it is a warning. */
Nibble__V1__Status *nb_queue_folder_read_status(const nb_queue_folder *queue, const char *job);
void nb_queue_folder_write_status(const nb_queue_folder *queue, const Nibble__V1__Status *status);
