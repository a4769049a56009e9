/* New jobs and learners. Each is loaded before it is let in, so its client hears what is wrong. */
#include <stdlib.h>

#include "base/clock.h"
#include "server/api/named_states.h"
#include "server/jobs/upload.h"
#include "server/service/handlers.h"

/* Each check holds a job's data and adapter in memory, so further ones wait. An upload takes no
 * place, as its client may be slow. */
enum { MAX_CHECKS = 4 };

static bool await_place(nb_service *service, nb_call *call)
{
    while (++service->check_count > MAX_CHECKS) {
        service->check_count--;
        if (!nb_await_next_look(call))
            return false;
    }
    return true;
}

static void send_events(nb_call *call, const nb_hosted_job *hosted)
{
    nb_activity_view said = nb_activity_read(hosted->activity);
    for (size_t i = 0; i < said.event_count; i++) {
        nb_hide_upload_paths(hosted->inputs, said.events[i].text);
        Nibble__V1__Event event = NIBBLE__V1__EVENT__INIT;
        event.unix_seconds = said.events[i].unix_seconds;
        event.text = said.events[i].text;
        nb_call_send(call, &event.base);
    }
}

static nb_rpc_code code_of(nb_error *err)
{
    nb_make_printable(err->message);
    return err->is_transient ? NB_RPC_INTERNAL : NB_RPC_INVALID_ARGUMENT;
}

/* The client of a job with data hears what is logged meanwhile. */
static nb_hosted_job *load(const nb_service *service, nb_call *call, const nb_job_record *record,
                           nb_error *err)
{
    nb_hosted_job *hosted = nb_hosted_job_new(&service->hosting, record, err);
    if (!hosted)
        return NULL;
    bool is_learner = record->nonce != 0;
    const nb_log_listener *own = nb_log_listener_of_thread();
    nb_log_set_listener(nb_activity_listener(hosted->activity));
    bool ok = nb_hosted_job_open(hosted, is_learner, err) && nb_hosted_job_load(hosted, err);
    nb_log_set_listener(own);
    if (!is_learner)
        send_events(call, hosted);
    if (ok)
        return hosted;
    nb_hide_upload_paths(hosted->inputs, err->message);
    nb_hosted_job_free(hosted);
    return NULL;
}

/* For a name that is reserved, which it then no longer is. */
static nb_rpc_code check_and_add(nb_service *service, nb_call *call, nb_job_record *record,
                                 nb_error *err)
{
    if (!await_place(service, call)) {
        nb_job_list_release(service->jobs, record->name);
        return nb_refuse(err, NB_RPC_CANCELLED, "cancelled");
    }
    nb_hosted_job *hosted = load(service, call, record, err);
    nb_rpc_code code = hosted ? NB_RPC_OK : code_of(err);
    if (!hosted)
        nb_job_list_release(service->jobs, record->name);
    else if (!nb_job_list_add(service->jobs, record, hosted, err))
        code = NB_RPC_INTERNAL;
    service->check_count--;
    return code;
}

/* -- Submit -- */

/* Before the upload, which may be long. Held-out data is taken to be on its way. */
static bool check_settings(const nb_service *service, const nb_job_record *record, nb_error *err)
{
    nb_job_record expected = *record;
    expected.files = json_object_get(record->settings, "eval-fraction")
                         ? json_object()
                         : json_pack("{s[s]}", "eval-data", "held-out");
    nb_hosted_job *hosted = nb_hosted_job_new(&service->hosting, &expected, err);
    json_decref(expected.files);
    nb_hosted_job_free(hosted);
    return hosted != NULL;
}

static bool receive_files(const nb_service *service, nb_call *call, nb_job_record *record,
                          nb_error *err)
{
    nb_job_upload *upload =
        nb_job_upload_start(service->hosting.queue, record, service->max_upload_bytes);
    bool ok = true;
    for (bool has_ended = false; ok && !has_ended;) {
        Nibble__V1__SubmitPart *part = nb_call_receive(call, &nibble__v1__submit_part__descriptor);
        ok =
            part ? nb_job_upload_take(upload, part, err) : nb_fail(err, "the upload was cut short");
        has_ended = part && part->part_case == NIBBLE__V1__SUBMIT_PART__PART_END;
        nb_message_free(part);
    }
    nb_job_upload_free(upload);
    return ok;
}

static nb_rpc_code submit(nb_service *service, nb_call *call,
                          const Nibble__V1__SubmitHeader *header, nb_job_record *record,
                          nb_error *err)
{
    record->settings = nb_settings_from_message(header->settings, header->n_settings, err);
    if (!record->settings)
        return code_of(err);
    bool is_repeated;
    nb_rpc_code code =
        nb_job_list_reserve(service->jobs, record, header->name, call, &is_repeated, err);
    if (code != NB_RPC_OK)
        return code;
    if (check_settings(service, record, err) && receive_files(service, call, record, err))
        return check_and_add(service, call, record, err);
    nb_job_list_release(service->jobs, record->name);
    return code_of(err);
}

nb_rpc_code nb_handle_submit(void *context, nb_call *call, const void *message, nb_error *err)
{
    nb_service *service = context;
    const Nibble__V1__SubmitPart *first = message;
    nb_rpc_code code = nb_check_takes_jobs(service, err);
    if (code != NB_RPC_OK)
        return code;
    if (first->part_case != NIBBLE__V1__SUBMIT_PART__PART_HEADER)
        return nb_refuse(err, NB_RPC_INVALID_ARGUMENT, "a job starts with its header");
    nb_job_record record = {.files = json_object()};
    code = submit(service, call, first->header, &record, err);
    nb_job_record_free(&record);
    return code;
}

/* -- OpenLearner -- */

static nb_rpc_code read_learner_settings(const nb_service *service, const nb_call *call,
                                         const Nibble__V1__OpenLearnerRequest *request,
                                         json_t **settings, nb_error *err)
{
    if (!*request->like_state) {
        *settings = nb_settings_from_message(request->settings, request->n_settings, err);
        return *settings ? NB_RPC_OK : code_of(err);
    }
    nb_state_name state;
    if (request->n_settings > 0)
        return nb_refuse(err, NB_RPC_INVALID_ARGUMENT,
                         "a state brings its own settings; leave the others out");
    if (!nb_state_name_parse(&state, request->like_state, "", err))
        return nb_refuse(err, NB_RPC_INVALID_ARGUMENT, "name the state as JOB/STATE");
    nb_rpc_code code = nb_job_list_learner_settings(service->jobs, settings, state.job, call, err);
    return code == NB_RPC_OK
               ? nb_state_find(nb_queue_folder_root(service->hosting.queue), &state, err)
               : code;
}

static nb_rpc_code make_learner(nb_service *service, nb_call *call,
                                const Nibble__V1__OpenLearnerRequest *request, nb_error *err)
{
    nb_job_record record = {.files = json_object(), .nonce = request->nonce};
    bool is_repeated = false;
    nb_rpc_code code = read_learner_settings(service, call, request, &record.settings, err);
    if (code == NB_RPC_OK)
        code = nb_job_list_reserve(service->jobs, &record, request->name, call, &is_repeated, err);
    if (code == NB_RPC_OK && !is_repeated)
        code = check_and_add(service, call, &record, err);
    nb_job_record_free(&record);
    return code;
}

static nb_rpc_code describe_learner(const nb_named_job *job, nb_call *call, nb_error *err)
{
    nb_job *own = job->live->job;
    Nibble__V1__Learner reply = NIBBLE__V1__LEARNER__INIT;
    nb_rpc_code code =
        nb_driver_count_calls(job->loan.hosted->driver, call, &reply.call_count, err);
    if (code != NB_RPC_OK)
        return code;
    reply.step = (uint32_t)nb_job_steps_done(own);
    reply.model = nb_printable_copy(own->settings.model);
    reply.vocab_size = (uint32_t)nb_lora_vocab_size(&own->adapter->lora, &own->config);
    reply.max_length = (uint32_t)own->settings.rows.max_length;
    reply.rank = (uint32_t)own->adapter->lora.rank;
    code = nb_reply(call, &reply.base, err);
    free(reply.model);
    return code;
}

nb_rpc_code nb_handle_open_learner(void *context, nb_call *call, const void *message, nb_error *err)
{
    nb_service *service = context;
    const Nibble__V1__OpenLearnerRequest *request = message;
    nb_rpc_code code = nb_check_takes_jobs(service, err);
    if (code == NB_RPC_OK && request->nonce)
        code = make_learner(service, call, request, err);
    nb_named_job job;
    if (code == NB_RPC_OK)
        code = nb_borrow_learner(service, &job, request->name, call, err);
    if (code != NB_RPC_OK)
        return code;
    code = describe_learner(&job, call, err);
    nb_give_back_job(service, &job);
    return code;
}
