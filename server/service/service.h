/* The ParameterServer service of nibble.proto: messages in, calls on the fleet and the jobs,
 * messages out. */
#pragma once

#include "rpc/transport/listener.h"
#include "server/jobs/job_list.h"

enum { NB_MAX_FETCHES = 4 };

/* Whoever made the parts owns them. */
typedef struct {
    nb_base *base; /* its shards may be read once the fleet says so */
    nb_fleet *fleet;
    nb_traffic *traffic;
    nb_activity *activity;
    nb_live_job *only; /* the job that the server was started with, or else NULL */

    /* These are for a server that takes jobs. */
    nb_job_list *jobs;
    nb_hosting hosting;
    size_t max_upload_bytes;

    _Atomic int fetch_count, check_count;
    _Atomic size_t call_bytes; /* that the open calls of the training API hold */
} nb_service;

/* Options with the methods and their context set. Borrows the service. */
nb_listener_options nb_service_listener_options(nb_service *service);

/* Of the server as a whole, which is that of its job if it has only one. For nb_message_free. */
Nibble__V1__Status *nb_service_status(const nb_service *service);
