/* Jobs join the list. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "rpc/messages/message.h"
#include "rpc/transport/listener.h"
#include "server/jobs/state.h"

static nb_rpc_code refuse_as_taken(const char *name, const char *remedy, nb_error *err)
{
    nb_fail(err, "the name %s is taken; %s", name, remedy);
    return NB_RPC_ALREADY_EXISTS;
}

/* A job with data that has ended may be sent again, which resumes it. */
static nb_rpc_code check_name_is_free(const nb_job_list *list, const char *name, bool is_learner,
                                      const nb_call *call, nb_error *err)
{
    nb_listed_job *e = nb_job_list_find(list, name);
    if (!e || !nb_is_listed(e)) {
        bool may_resume = !is_learner && nb_call_caller(call)->role == NB_ROLE_ADMIN;
        nb_queue_folder_clear_claim(list->hosting->queue, name);
        return may_resume || !nb_queue_folder_has_output(list->hosting->queue, name)
                   ? NB_RPC_OK
                   : refuse_as_taken(
                         name, "the server has a folder of that name, so choose another", err);
    }
    if (nb_job_list_reach(list, &e, name, call, err) != NB_RPC_OK)
        return refuse_as_taken(name, "choose another", err);
    if (e->record.nonce)
        return refuse_as_taken(name, "choose another, or open that learner to go on with it", err);
    if (is_learner || e->record.state == NB_JOB_QUEUED)
        return refuse_as_taken(name, "choose another, or see that job with nibble status --job",
                               err);
    return NB_RPC_OK;
}

static nb_listed_job *append_entry(nb_job_list *list, const char *name)
{
    nb_listed_job **end = &list->entries;
    while (*end)
        end = &(*end)->next;
    *end = nb_alloc(1, sizeof **end);
    (*end)->list = list;
    snprintf((*end)->name, sizeof(*end)->name, "%s", name);
    return *end;
}

/* Whether its name is free will be known in a moment. */
static bool is_in_flux(const nb_listed_job *e)
{
    return e && ((e->is_taken && !e->is_running) || nb_is_ending(e));
}

static nb_rpc_code reserve(nb_job_list *list, nb_job_record *record, const char *name,
                           nb_call *call, bool *is_repeated, nb_error *err)
{
    nb_rpc_code code = NB_RPC_OK;
    while (code == NB_RPC_OK &&
           (!list->is_started || list->is_closed || is_in_flux(nb_job_list_find(list, name))))
        code = nb_job_list_wait(list, call, err);
    if (code != NB_RPC_OK)
        return code;
    bool is_full = nb_job_list_forget_removed(list, name) >= NB_MAX_LISTED_JOBS &&
                   nb_job_list_forget_removed(list, NULL) >= NB_MAX_LISTED_JOBS;
    nb_listed_job *e = nb_job_list_find(list, name);
    *is_repeated = e && record->nonce && e->record.nonce == record->nonce;
    code = *is_repeated ? NB_RPC_OK : check_name_is_free(list, name, record->nonce != 0, call, err);
    if (code != NB_RPC_OK || *is_repeated)
        return code;
    if (!e && is_full) {
        nb_fail(err,
                "the server lists %d jobs, the most that it can; remove the folders of some that "
                "have ended",
                NB_MAX_LISTED_JOBS);
        return NB_RPC_FAILED_PRECONDITION;
    }
    e = e ? e : append_entry(list, name);
    e->is_taken = true;
    snprintf(record->name, sizeof record->name, "%s", name);
    snprintf(record->user, sizeof record->user, "%s",
             nb_is_listed(e) ? e->record.user : nb_call_caller(call)->user);
    return NB_RPC_OK;
}

nb_rpc_code nb_job_list_reserve(nb_job_list *list, nb_job_record *record, const char *name,
                                nb_call *call, bool *is_repeated, nb_error *err)
{
    *is_repeated = false;
    if (!nb_check_name(name, "a job", err))
        return NB_RPC_INVALID_ARGUMENT;
    pthread_mutex_lock(&list->lock);
    nb_rpc_code code = reserve(list, record, name, call, is_repeated, err);
    pthread_mutex_unlock(&list->lock);
    return code;
}

static nb_listed_job *find_reserved(nb_job_list *list, const char *name)
{
    pthread_mutex_lock(&list->lock);
    nb_listed_job *e = nb_job_list_find(list, name);
    pthread_mutex_unlock(&list->lock);
    return e;
}

void nb_job_list_release(nb_job_list *list, const char *name)
{
    nb_listed_job *e = find_reserved(list, name);
    if (!nb_is_listed(e))
        nb_queue_folder_clear_claim(list->hosting->queue, name);
    nb_queue_folder_tidy(list->hosting->queue, name, nb_is_listed(e) ? &e->record : NULL);
    pthread_mutex_lock(&list->lock);
    nb_job_list_let_go(list, e);
    pthread_mutex_unlock(&list->lock);
}

bool nb_job_list_add(nb_job_list *list, nb_job_record *record, nb_hosted_job *hosted, nb_error *err)
{
    const nb_queue_folder *queue = list->hosting->queue;
    nb_listed_job *e = find_reserved(list, record->name);
    pthread_mutex_lock(&list->lock);
    record->number = ++list->last_number;
    pthread_mutex_unlock(&list->lock);
    record->submitted_unix_seconds = nb_unix_seconds();
    record->value_count = hosted->live->job->adapter->value_count;
    record->state = NB_JOB_QUEUED;
    if (!nb_queue_folder_write(queue, record, err)) {
        nb_hosted_job_free(hosted);
        nb_job_list_release(list, e->name);
        nb_job_record_free(record);
        return false;
    }
    Nibble__V1__Status *status = nb_hosted_job_status(hosted);
    nb_status_drop_workers(status);
    nb_queue_folder_write_status(queue, status);
    nb_queue_folder_tidy(queue, e->name, record);
    nb_log("the job %s has come%s%s", e->name, *record->user ? " from " : "", record->user);

    pthread_mutex_lock(&list->lock);
    if (!nb_job_list_would_start(list, record->value_count)) {
        /* It is loaded again at its turn, so that the queue takes no memory. */
        pthread_mutex_unlock(&list->lock);
        nb_hosted_job_free(hosted);
        hosted = NULL;
        pthread_mutex_lock(&list->lock);
    }
    nb_job_record_free(&e->record);
    nb_message_free(e->status);
    e->record = *record;
    *record = (nb_job_record){0};
    e->status = status;
    e->loaded = hosted;
    nb_job_list_let_go(list, e);
    pthread_mutex_unlock(&list->lock);
    return true;
}
