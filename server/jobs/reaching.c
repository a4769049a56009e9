/* Calls reach the listed jobs. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "rpc/messages/job_summary.h"
#include "rpc/messages/message.h"
#include "server/jobs/state.h"

/* -- Looking -- */

/* A running job's status takes its locks, some of which wait for the disk. So the list's is
 * released meanwhile, and the loan keeps the entry. */
static Nibble__V1__Status *status_of(nb_job_list *list, nb_listed_job *e)
{
    const nb_hosted_job *hosted = e->hosted;
    if (!hosted) {
        Nibble__V1__Status *status = nb_message_copy(&e->status->base);
        nb_job_state state = nb_listed_job_state(e);
        nb_message_set_text(&status->state, nb_job_state_name(state).text);
        if (state != NB_JOB_FAILED)
            nb_message_set_text(&status->error, "");
        return status;
    }
    e->loan_count++;
    pthread_mutex_unlock(&list->lock);
    Nibble__V1__Status *status = nb_hosted_job_status(hosted);
    pthread_mutex_lock(&list->lock);
    e->loan_count--;
    pthread_cond_broadcast(&list->changed);
    /* One that the server's closing has ended is still in the queue. */
    if (list->is_closed && nb_job_state_of(status->state) == NB_JOB_STOPPED)
        nb_message_set_text(&status->state, nb_job_state_name(NB_JOB_QUEUED).text);
    return status;
}

nb_rpc_code nb_job_list_status(nb_job_list *list, const char *name, Nibble__V1__Status **status,
                               nb_error *err)
{
    nb_listed_job *e;
    pthread_mutex_lock(&list->lock);
    nb_rpc_code code = nb_job_list_reach(list, &e, name, NULL, err);
    *status = code == NB_RPC_OK ? status_of(list, e) : NULL;
    pthread_mutex_unlock(&list->lock);
    return code;
}

static void add_settings(nb_buffer *text, json_t *settings)
{
    const char *name;
    json_t *values;
    json_object_foreach (settings, name, values) {
        if (strcmp(name, "model") == 0)
            continue;
        bool is_folder = strcmp(name, "init-adapter") == 0;
        nb_buffer_printf(text, "%s%s", text->size ? " " : "", name);
        for (size_t i = 0; !is_folder && i < json_array_size(values); i++)
            nb_buffer_printf(text, "%c%s", i ? ',' : '=',
                             json_string_value(json_array_get(values, i)));
    }
}

/* "lora-r=8 target-modules=q_proj,v_proj data=chats.jsonl", for the caller to free. */
static char *describe_settings(const nb_job_record *record)
{
    nb_buffer text = {0};
    nb_buffer_append_text(&text, "");
    add_settings(&text, record->settings);
    add_settings(&text, record->files);
    char *cut = nb_format("%.400s", text.data);
    nb_make_printable(cut);
    nb_buffer_free(&text);
    return cut;
}

void nb_job_list_summarize(nb_job_list *list, Nibble__V1__Status *status)
{
    enum { SWEEP_INTERVAL_MS = 1000 };
    pthread_mutex_lock(&list->lock);
    if (nb_now_ms() - list->swept_ms >= SWEEP_INTERVAL_MS) {
        nb_job_list_forget_removed(list, NULL);
        list->swept_ms = nb_now_ms();
    }
    for (nb_listed_job *e = list->entries; e; e = e->next) {
        if (!nb_is_listed(e))
            continue;
        Nibble__V1__Status *own = status_of(list, e);
        Nibble__V1__JobSummary *summary = nb_job_summary_of(own);
        nb_message_free(own);
        summary->user = nb_strdup(e->record.user);
        summary->submitted_unix_seconds = e->record.submitted_unix_seconds;
        summary->settings = describe_settings(&e->record);
        status->jobs =
            nb_realloc(status->jobs, status->n_jobs + 1, sizeof(Nibble__V1__JobSummary *));
        status->jobs[status->n_jobs++] = summary;
    }
    pthread_mutex_unlock(&list->lock);
}

void nb_job_list_count(nb_job_list *list, int *running_count, int *queued_count)
{
    pthread_mutex_lock(&list->lock);
    *running_count = list->running_count - list->stranded_count;
    *queued_count = 0;
    for (const nb_listed_job *e = list->entries; e; e = e->next)
        *queued_count += nb_is_waiting(e);
    pthread_mutex_unlock(&list->lock);
}

Nibble__V1__Status **nb_job_list_statuses(nb_job_list *list, size_t *count)
{
    Nibble__V1__Status **all = NULL;
    *count = 0;
    pthread_mutex_lock(&list->lock);
    for (nb_listed_job *e = list->entries; e; e = e->next) {
        if (!nb_is_listed(e))
            continue;
        all = nb_realloc(all, *count + 1, sizeof(Nibble__V1__Status *));
        all[(*count)++] = status_of(list, e);
    }
    pthread_mutex_unlock(&list->lock);
    return all;
}

/* -- Loans -- */

static nb_rpc_code refuse_as_no_learner(const nb_listed_job *e, nb_error *err)
{
    nb_fail(err, "the job %s trains on its own data, and takes no calls; choose another name",
            e->name);
    return NB_RPC_FAILED_PRECONDITION;
}

static bool is_ready(const nb_listed_job *e, nb_reach reach)
{
    if (e->hosted) /* one that has been ended takes no call, and will soon say why */
        return reach != NB_TO_DRIVE || nb_exchange_ending(e->hosted->live->exchange) == NB_RUNNING;
    if (reach == NB_TO_DRIVE)
        return e->record.state != NB_JOB_QUEUED;
    return reach == NB_TO_FETCH ? !e->is_taken : !e->is_running;
}

static nb_rpc_code await_job(nb_job_list *list, nb_listed_job *e, nb_call *call, nb_reach reach,
                             nb_error *err)
{
    nb_rpc_code code = NB_RPC_OK;
    e->waiter_count++;
    while (code == NB_RPC_OK && !is_ready(e, reach)) {
        if (reach == NB_TO_DRIVE && e->is_parked && !e->is_taken) {
            e->is_parked = false;
            e->record.number = ++list->last_number;
            nb_job_list_start_waiting(list);
        }
        code = nb_job_list_wait(list, call, err);
    }
    e->waiter_count--;
    return code;
}

/* With the job taken, and without the lock. */
static nb_rpc_code open_at_rest(nb_job_list *list, nb_job_loan *loan, nb_error *err)
{
    const nb_job_record *record = &loan->entry->record;
    loan->hosted = nb_hosted_job_new(list->hosting, record, err);
    if (!loan->hosted)
        return NB_RPC_FAILED_PRECONDITION;
    const nb_log_listener *own = nb_log_listener_of_thread();
    nb_log_set_listener(nb_activity_listener(loan->hosted->activity));
    bool ok = nb_hosted_job_open(loan->hosted, record->nonce != 0, err);
    nb_log_set_listener(own);
    if (ok)
        loan->hosted->live->job->total_steps = (int32_t)loan->entry->status->total_steps;
    /* Its checkpoints may have been removed, and an untrained adapter must not pass for its own. */
    ok = ok && (loan->hosted->live->resumed.step > 0 ||
                nb_fail(err, "the job is not running, and has no checkpoint to fetch"));
    return ok ? NB_RPC_OK : NB_RPC_FAILED_PRECONDITION;
}

nb_rpc_code nb_job_list_borrow(nb_job_list *list, nb_job_loan *loan, const char *name,
                               nb_call *call, nb_reach reach, nb_error *err)
{
    nb_listed_job *e;
    pthread_mutex_lock(&list->lock);
    nb_rpc_code code = nb_job_list_reach(list, &e, name, call, err);
    if (code == NB_RPC_OK && reach == NB_TO_DRIVE && !e->record.nonce)
        code = refuse_as_no_learner(e, err);
    if (code == NB_RPC_OK)
        code = await_job(list, e, call, reach, err);
    if (code == NB_RPC_OK) {
        *loan = (nb_job_loan){.hosted = e->hosted,
                              .state = nb_listed_job_state(e),
                              .step = e->status->step,
                              .entry = e,
                              .was_opened = reach == NB_TO_FETCH && !e->hosted};
        e->is_taken |= loan->was_opened;
        e->loan_count++;
    }
    pthread_mutex_unlock(&list->lock);
    if (code != NB_RPC_OK || !loan->was_opened)
        return code;
    code = open_at_rest(list, loan, err);
    if (code != NB_RPC_OK)
        nb_job_list_give_back(list, loan);
    return code;
}

void nb_job_list_give_back(nb_job_list *list, nb_job_loan *loan)
{
    if (loan->was_opened)
        nb_hosted_job_free(loan->hosted);
    pthread_mutex_lock(&list->lock);
    loan->entry->loan_count--;
    if (loan->was_opened)
        nb_job_list_let_go(list, loan->entry);
    pthread_cond_broadcast(&list->changed);
    pthread_mutex_unlock(&list->lock);
}

nb_rpc_code nb_job_list_learner_settings(nb_job_list *list, json_t **settings, const char *name,
                                         const nb_call *call, nb_error *err)
{
    nb_listed_job *e;
    pthread_mutex_lock(&list->lock);
    nb_rpc_code code = nb_job_list_reach(list, &e, name, call, err);
    if (code == NB_RPC_OK && !e->record.nonce)
        code = refuse_as_no_learner(e, err);
    *settings = code == NB_RPC_OK ? json_deep_copy(e->record.settings) : NULL;
    pthread_mutex_unlock(&list->lock);
    return code;
}

/* -- In and out of the queue -- */

/* With the job taken. The lock is released while the record is written. */
static nb_rpc_code record_state(nb_job_list *list, nb_listed_job *e, nb_job_state state,
                                nb_error *err)
{
    nb_job_record changed = e->record;
    changed.state = state;
    changed.number = state == NB_JOB_QUEUED ? ++list->last_number : changed.number;
    pthread_mutex_unlock(&list->lock);
    bool ok = nb_queue_folder_write(list->hosting->queue, &changed, err);
    pthread_mutex_lock(&list->lock);
    if (!ok)
        return NB_RPC_INTERNAL;
    e->record = changed;
    e->is_parked = false;
    return NB_RPC_OK;
}

static nb_rpc_code set_queued(nb_job_list *list, nb_listed_job *e, nb_call *call, bool is_queued,
                              nb_error *err)
{
    nb_rpc_code code = NB_RPC_OK;
    bool was_stranded = false;
    e->waiter_count++;
    while (code == NB_RPC_OK && e->is_taken) {
        if (e->is_stranded && is_queued) {
            nb_fail(err, "the job could not be saved, and is only in the server's memory; take its "
                         "adapter with nibble fetch, and then give it up with nibble stop");
            code = NB_RPC_FAILED_PRECONDITION;
            break;
        }
        was_stranded |= e->is_stranded;
        e->is_given_up = e->is_stranded;
        bool is_under_way =
            e->hosted && nb_exchange_ending(e->hosted->live->exchange) == NB_RUNNING;
        if (is_under_way && is_queued)
            break;
        if (is_under_way) /* it has just begun */
            nb_exchange_end(e->hosted->live->exchange, NB_STOPPED, NULL);
        code = nb_job_list_wait(list, call, err);
    }
    e->waiter_count--;
    if (code != NB_RPC_OK || e->is_taken || was_stranded)
        return code;
    nb_job_state state = e->record.state;
    if (state == NB_JOB_FINISHED || (state == NB_JOB_FAILED && !is_queued)) {
        nb_fail(err, "the job is over");
        return NB_RPC_FAILED_PRECONDITION;
    }
    e->is_taken = true;
    if ((state == NB_JOB_QUEUED) != is_queued)
        code = record_state(list, e, is_queued ? NB_JOB_QUEUED : NB_JOB_STOPPED, err);
    nb_job_list_let_go(list, e);
    return code;
}

nb_rpc_code nb_job_list_set_queued(nb_job_list *list, const char *name, nb_call *call,
                                   bool is_queued, uint32_t *step, nb_error *err)
{
    nb_listed_job *e;
    pthread_mutex_lock(&list->lock);
    nb_rpc_code code = nb_job_list_reach(list, &e, name, call, err);
    if (code == NB_RPC_OK) {
        code = set_queued(list, e, call, is_queued, err);
        *step = e->status->step;
    }
    pthread_mutex_unlock(&list->lock);
    return code;
}
