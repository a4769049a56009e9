/* Private to the service: a handler for each method, and what they share. */
#pragma once

#include "grpc/health/v1/health.pb-c.h"
#include "server/service/service.h"

nb_handler nb_handle_join, nb_handle_leave, nb_handle_give_up, nb_handle_get_shard;
nb_handler nb_handle_lease, nb_handle_extend_lease, nb_handle_get_job, nb_handle_get_adapter;
nb_handler nb_handle_report_progress, nb_handle_contribute, nb_handle_report_failure;
nb_handler nb_handle_get_status, nb_handle_watch_status, nb_handle_fetch;
nb_handler nb_handle_check_health, nb_handle_watch_health;
nb_handler nb_handle_pause, nb_handle_resume, nb_handle_save, nb_handle_stop, nb_handle_drain;
nb_handler nb_handle_submit, nb_handle_open_learner;
nb_handler nb_handle_learn, nb_handle_encode, nb_handle_decode;

nb_rpc_code nb_reply(nb_call *call, const ProtobufCMessage *reply, nb_error *err);
nb_rpc_code nb_reply_empty(nb_call *call, nb_error *err);
nb_rpc_code nb_reply_chunk(nb_call *call, const uint8_t *bytes, size_t size_bytes, nb_error *err);
/* For a watch: waits until it is time to look for a change again. False if the call is over. */
bool nb_await_next_look(nb_call *call);

/* -- The job that a request names -- */

typedef struct {
    const nb_live_job *live; /* NULL if it is not running */
    nb_job_loan loan;
    const nb_log_listener *listener; /* the thread's own; meanwhile it logs for the job */
} nb_named_job;

/* Fails for a name that is not that of a server's only job. */
nb_rpc_code nb_check_only_job(const nb_service *service, const char *name, nb_error *err);
nb_rpc_code nb_check_takes_jobs(const nb_service *service, nb_error *err);
/* With NB_RPC_OK it must be given back. */
nb_rpc_code nb_borrow_job(const nb_service *service, nb_named_job *job, const char *name,
                          nb_call *call, nb_reach reach, nb_error *err);
void nb_give_back_job(const nb_service *service, nb_named_job *job);
/* The same for a learner, which is then running. */
nb_rpc_code nb_borrow_learner(const nb_service *service, nb_named_job *job, const char *name,
                              nb_call *call, nb_error *err);
