/* Starts the queue's jobs, and sees each to its end. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/thread.h"
#include "rpc/messages/message.h"
#include "server/jobs/state.h"

/* A learner whose client has been silent for this long makes room for a job that waits. */
enum { PARKING_MS = 60000 };

/* The first one always has room, so the queue never stands still. */
static bool has_room(const nb_job_list *list, int64_t value_count)
{
    int count = list->running_count - list->stranded_count;
    return list->is_started && !list->is_closed &&
           (count == 0 ||
            (count < list->most_running && nb_job_memory_bytes(value_count) <= list->free_bytes));
}

static nb_listed_job *first_waiting(const nb_job_list *list)
{
    nb_listed_job *first = NULL;
    for (nb_listed_job *e = list->entries; e; e = e->next)
        if (nb_is_waiting(e) && !e->is_taken && (!first || e->record.number < first->record.number))
            first = e;
    return first;
}

bool nb_job_list_would_start(const nb_job_list *list, int64_t value_count)
{
    return !first_waiting(list) && has_room(list, value_count);
}

/* -- A job's thread -- */

static bool should_park(void *context, int64_t idle_ms)
{
    nb_listed_job *e = context;
    pthread_mutex_lock(&e->list->lock);
    e->is_parked = idle_ms >= PARKING_MS && e->loan_count == 0 && e->waiter_count == 0 &&
                   first_waiting(e->list);
    if (e->is_parked)
        e->hosted = NULL;
    bool is_parked = e->is_parked;
    pthread_mutex_unlock(&e->list->lock);
    return is_parked;
}

/* While its output cannot be written. */
static bool rest(void *context, int64_t duration_ms)
{
    nb_listed_job *e = context;
    nb_job_list *list = e->list;
    pthread_mutex_lock(&list->lock);
    if (!e->is_stranded && nb_exchange_ending(e->hosted->live->exchange) == NB_FAILED) {
        e->is_stranded = true;
        list->stranded_count++;
        nb_job_list_start_waiting(list);
    }
    bool is_given_up = e->is_given_up;
    pthread_mutex_unlock(&list->lock);
    return !is_given_up && list->hosting->host.rest(list->hosting->host.context, duration_ms);
}

static char *name_access(void *context, const nb_live_job *live)
{
    const nb_listed_job *e = context;
    const nb_job_host *server = &e->list->hosting->host;
    return server->name_access(server->context, live);
}

static void publish(nb_listed_job *e, nb_hosted_job *hosted)
{
    pthread_mutex_lock(&e->list->lock);
    e->hosted = hosted;
    if (e->list->is_closed)
        nb_exchange_end(hosted->live->exchange, NB_STOPPED, NULL);
    pthread_cond_broadcast(&e->list->changed);
    pthread_mutex_unlock(&e->list->lock);
}

/* Returns its last status, or NULL with an error if it could not even be opened. */
static Nibble__V1__Status *run(nb_listed_job *e, nb_hosted_job *hosted, nb_error *err)
{
    bool is_loaded = hosted->live != NULL;
    if (!is_loaded && !nb_hosted_job_open(hosted, e->record.nonce != 0, err)) {
        nb_hide_upload_paths(hosted->inputs, err->message);
        return NULL;
    }
    publish(e, hosted);
    if (!is_loaded && !nb_hosted_job_load(hosted, err))
        nb_exchange_end(hosted->live->exchange, NB_FAILED, err->message);
    else if (hosted->driver)
        nb_hosted_job_serve_calls(hosted, should_park, e);
    else
        nb_job_run(hosted->live, &(nb_job_host){rest, name_access, e}, err);
    Nibble__V1__Status *status = nb_hosted_job_status(hosted);
    if (nb_job_state_of(status->state) == NB_JOB_FAILED)
        nb_log_error("%s", status->error);
    return status;
}

static Nibble__V1__Status *failed_status(const nb_listed_job *e, const nb_error *err)
{
    Nibble__V1__Status *status = nb_message_copy(&e->status->base);
    nb_message_set_text(&status->state, nb_job_state_name(NB_JOB_FAILED).text);
    char *printable = nb_printable_copy(err->message);
    nb_message_set_text(&status->error, printable);
    nb_log_error("%s: %s", e->name, printable);
    free(printable);
    return status;
}

/* A job that the server's closing has ended stays in the queue. Returns the state to record. */
static nb_job_state withdraw(nb_listed_job *e, Nibble__V1__Status *status)
{
    nb_job_list *list = e->list;
    nb_job_state state = nb_job_state_of(status->state);
    nb_status_drop_workers(status);
    pthread_mutex_lock(&list->lock);
    if (!nb_job_state_is_final(state) || (list->is_closed && state != NB_JOB_FINISHED))
        state = NB_JOB_QUEUED;
    nb_message_free(e->status);
    e->status = status;
    e->record.state = state;
    e->hosted = NULL;
    while (e->loan_count > 0)
        pthread_cond_wait(&list->changed, &list->lock);
    pthread_mutex_unlock(&list->lock);
    return state;
}

static void *run_to_its_end(void *argument)
{
    nb_listed_job *e = argument;
    nb_job_list *list = e->list;
    const nb_queue_folder *queue = list->hosting->queue;
    const nb_log_listener *of_server = list->listener;
    nb_log_set_listener(of_server);
    nb_error err;
    nb_hosted_job *hosted =
        e->loaded ? e->loaded : nb_hosted_job_new(list->hosting, &e->record, &err);
    e->loaded = NULL;
    Nibble__V1__Status *status = NULL;
    if (hosted) {
        nb_log_set_listener(nb_activity_listener(hosted->activity));
        status = run(e, hosted, &err);
        nb_log_set_listener(of_server);
    }
    nb_job_state state = withdraw(e, status ? status : failed_status(e, &err));
    nb_hosted_job_free(hosted);

    nb_queue_folder_write_status(queue, e->status);
    if (state != NB_JOB_QUEUED) {
        nb_log("the job %s has %s", e->name,
               state == NB_JOB_STOPPED ? "been stopped" : nb_job_state_name(state).text);
        if (nb_queue_folder_write(queue, &e->record, &err))
            nb_queue_folder_tidy(queue, e->name, &e->record);
        else
            nb_warn("%s; a restarted server would run %s again", err.message, e->name);
    }
    pthread_mutex_lock(&list->lock);
    list->running_count--;
    list->stranded_count -= e->is_stranded;
    e->is_running = e->is_stranded = e->is_given_up = false;
    list->free_bytes += nb_job_memory_bytes(e->record.value_count);
    nb_job_list_let_go(list, e);
    pthread_mutex_unlock(&list->lock);
    return NULL;
}

/* A job that does not fit holds up those behind it, or small ones could keep it out for ever. */
void nb_job_list_start_waiting(nb_job_list *list)
{
    for (nb_listed_job *e; (e = first_waiting(list)) && has_room(list, e->record.value_count);) {
        e->is_taken = e->is_running = true;
        list->running_count++;
        list->free_bytes -= nb_job_memory_bytes(e->record.value_count);
        pthread_t thread;
        bool is_started = nb_thread_start(&thread, run_to_its_end, e);
        NB_ASSERT(is_started);
        pthread_detach(thread);
    }
}

void nb_job_list_let_go(nb_job_list *list, nb_listed_job *e)
{
    e->is_taken = false;
    nb_job_list_start_waiting(list);
    pthread_cond_broadcast(&list->changed);
}
