/* The ParameterServer service of nibble.proto: messages in, calls on the exchange, messages out. */
#pragma once

#include "rpc/listener.h"
#include "server/exchange.h"
#include "server/job.h"

typedef struct {
    const nb_job *job; /* its base may be read once the exchange says so */
    nb_exchange *exchange;
} nb_service;

/* Options with the methods and their context set. Borrows the service. */
nb_listener_options nb_service_listener_options(nb_service *service);
