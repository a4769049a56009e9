/* The list's life, and what its other files share. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/host_memory.h"
#include "base/memory.h"
#include "base/wording.h"
#include "rpc/messages/message.h"
#include "rpc/transport/listener.h"
#include "server/job/fingerprint.h"
#include "server/jobs/state.h"

nb_listed_job *nb_job_list_find(const nb_job_list *list, const char *name)
{
    nb_listed_job *e = list->entries;
    while (e && strcmp(e->name, name) != 0)
        e = e->next;
    return e;
}

nb_rpc_code nb_job_list_reach(const nb_job_list *list, nb_listed_job **entry, const char *name,
                              const nb_call *call, nb_error *err)
{
    if (!*name) {
        nb_fail(err, "this server takes jobs, so name one with --job; nibble jobs lists them");
        return NB_RPC_INVALID_ARGUMENT;
    }
    nb_listed_job *e = *entry = nb_job_list_find(list, name);
    if (!e || !nb_is_listed(e)) {
        nb_fail(err, "there is no job named \"%.64s\"; nibble jobs lists them", name);
        nb_make_printable(err->message);
        return NB_RPC_NOT_FOUND;
    }
    const nb_caller *caller = call ? nb_call_caller(call) : NULL;
    if (!caller || caller->role != NB_ROLE_USER || strcmp(caller->user, e->record.user) == 0)
        return NB_RPC_OK;
    nb_fail(err, "the job %s is %s's; choose one of your own, or use " NB_ADMIN_FILE, name,
            *e->record.user ? e->record.user : "the admin");
    return NB_RPC_PERMISSION_DENIED;
}

nb_rpc_code nb_job_list_wait(nb_job_list *list, nb_call *call, nb_error *err)
{
    enum { CHECK_MS = 100 };
    nb_wait_ms(&list->changed, &list->lock, CHECK_MS);
    if (!list->is_closed && !nb_call_is_over(call))
        return NB_RPC_OK;
    nb_fail(err, "the server is stopping; try again once it is back");
    return NB_RPC_UNAVAILABLE;
}

nb_job_state nb_listed_job_state(const nb_listed_job *e)
{
    if (e->record.state != NB_JOB_QUEUED)
        return e->record.state;
    if (e->is_parked)
        return NB_JOB_IDLE;
    return e->is_running ? NB_JOB_LOADING : NB_JOB_QUEUED;
}

int nb_job_list_forget_removed(nb_job_list *list, const char *only_name)
{
    const nb_queue_folder *queue = list->hosting->queue;
    int count = 0;
    for (nb_listed_job **link = &list->entries, *e; (e = *link);) {
        bool is_in_use = e->is_taken || e->waiter_count > 0 || e->loan_count > 0;
        bool is_gone = !is_in_use && !nb_is_listed(e);
        if (!is_in_use && !is_gone && (!only_name || strcmp(e->name, only_name) == 0))
            is_gone =
                e->record.state != NB_JOB_QUEUED && !nb_queue_folder_has_output(queue, e->name);
        if (is_gone) {
            nb_queue_folder_tidy(queue, e->name, NULL);
            *link = e->next;
            nb_listed_job_free(e);
        } else {
            link = &e->next;
            count++;
        }
    }
    return count;
}

/* -- Opening -- */

static void insert_by_number(nb_job_list *list, nb_listed_job *e)
{
    nb_listed_job **link = &list->entries;
    while (*link && (*link)->record.number < e->record.number)
        link = &(*link)->next;
    e->next = *link;
    *link = e;
    list->last_number = NB_MAX(list->last_number, e->record.number);
}

static bool read_entry(nb_job_list *list, const char *name, nb_error *err)
{
    const nb_queue_folder *queue = list->hosting->queue;
    nb_job_record record;
    if (!nb_queue_folder_read(queue, &record, name, err))
        return nb_fail(err, "%s; or else move its folder away, and submit the job again",
                       err->message);
    nb_queue_folder_tidy(queue, name, &record);
    nb_listed_job *e = nb_alloc(1, sizeof *e);
    *e = (nb_listed_job){
        .list = list, .record = record, .status = nb_queue_folder_read_status(queue, name)};
    snprintf(e->name, sizeof e->name, "%s", name);
    if (!e->status)
        e->status = nb_message_alloc(&nibble__v1__status__descriptor);
    nb_message_set_text(&e->status->name, name);
    insert_by_number(list, e);
    return true;
}

nb_job_list *nb_job_list_open(nb_hosting *hosting, int most_running, nb_error *err)
{
    nb_job_list *list = nb_alloc(1, sizeof *list);
    *list = (nb_job_list){.hosting = hosting,
                          .most_running = most_running,
                          .listener = nb_log_listener_of_thread(),
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER};
    nb_list names = {0};
    bool ok = nb_queue_folder_list(hosting->queue, &names, err);
    for (size_t i = 0; ok && i < names.count; i++)
        ok = read_entry(list, names.items[i], err);
    nb_list_free(&names);
    if (ok)
        return list;
    nb_job_list_free(list);
    return NULL;
}

bool nb_job_list_start(nb_job_list *list, nb_error *err)
{
    const nb_base *base = list->hosting->base;
    pthread_mutex_lock(&list->lock);
    int unfinished_count = 0;
    for (const nb_listed_job *e = list->entries; e; e = e->next)
        unfinished_count += nb_is_waiting(e);
    list->is_started = nb_queue_folder_set_base(
        list->hosting->queue, base->model, nb_model_source_commit(base->source),
        nb_fingerprint_weights(base->packed), unfinished_count > 0, err);
    if (list->is_started && unfinished_count > 0)
        nb_log("going on with %d job%s", unfinished_count, nb_plural(unfinished_count));
    list->free_bytes = list->hosting->memory_bytes = (double)nb_available_memory_bytes();
    nb_job_list_start_waiting(list);
    pthread_cond_broadcast(&list->changed);
    bool is_started = list->is_started;
    pthread_mutex_unlock(&list->lock);
    return is_started;
}

/* -- Closing -- */

/* The lock is kept meanwhile, so no job is freed under us. */
void nb_job_list_suspend(nb_job_list *list)
{
    pthread_mutex_lock(&list->lock);
    list->is_started = false;
    const nb_log_listener *own = nb_log_listener_of_thread();
    for (const nb_listed_job *e = list->entries; e; e = e->next) {
        if (!e->hosted)
            continue;
        nb_log_set_listener(nb_activity_listener(e->hosted->activity));
        nb_live_job_suspend(e->hosted->live);
    }
    nb_log_set_listener(own);
    pthread_mutex_unlock(&list->lock);
}

static void close_locked(nb_job_list *list)
{
    list->is_closed = true;
    for (const nb_listed_job *e = list->entries; e; e = e->next)
        if (e->hosted)
            nb_exchange_end(e->hosted->live->exchange, NB_STOPPED, NULL);
    pthread_cond_broadcast(&list->changed);
}

void nb_job_list_close(nb_job_list *list)
{
    pthread_mutex_lock(&list->lock);
    close_locked(list);
    pthread_mutex_unlock(&list->lock);
}

/* A learner is work only while a call of its client is open. */
static const nb_listed_job *find_work(const nb_job_list *list)
{
    for (const nb_listed_job *e = list->entries; e; e = e->next) {
        bool is_wanted = !e->record.nonce || e->loan_count + e->waiter_count > 0;
        if (nb_is_ending(e) || (nb_is_listed(e) && e->record.state == NB_JOB_QUEUED && is_wanted))
            return e;
    }
    return NULL;
}

nb_rpc_code nb_job_list_close_if_idle(nb_job_list *list, nb_call *call, nb_error *err)
{
    nb_rpc_code code = NB_RPC_OK;
    pthread_mutex_lock(&list->lock);
    const nb_listed_job *e;
    while (code == NB_RPC_OK && (e = find_work(list)) && nb_is_ending(e))
        code = nb_job_list_wait(list, call, err);
    if (code == NB_RPC_OK && e) {
        nb_fail(err,
                "without --job this stops the whole server, which still has work, such as %s; "
                "name a job, or send the server SIGTERM, which saves them all",
                e->name);
        code = NB_RPC_FAILED_PRECONDITION;
    }
    if (code == NB_RPC_OK)
        close_locked(list);
    pthread_mutex_unlock(&list->lock);
    return code;
}

void nb_job_list_free(nb_job_list *list)
{
    if (!list)
        return;
    pthread_mutex_lock(&list->lock);
    close_locked(list);
    while (list->running_count > 0)
        pthread_cond_wait(&list->changed, &list->lock);
    pthread_mutex_unlock(&list->lock);
    for (nb_listed_job *e = list->entries, *next; e; e = next) {
        next = e->next;
        nb_hosted_job_free(e->loaded);
        nb_listed_job_free(e);
    }
    free(list);
}

void nb_listed_job_free(nb_listed_job *e)
{
    nb_job_record_free(&e->record);
    nb_message_free(e->status);
    free(e);
}
