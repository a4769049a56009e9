/* A gRPC server that gives each call a thread, so that handlers read as straight-line code. */
#pragma once

#include "rpc/access/credentials.h"
#include "rpc/transport/call.h"

typedef struct nb_listener nb_listener;

/* Past any of these a client is refused at once. */
enum {
    NB_MAX_REQUEST_BYTES = 1 << 20,
    NB_MAX_CONNECTIONS = 2048, /* a worker has up to three */
    NB_MAX_CALLS = 4096,
    NB_MAX_CALLS_A_CONNECTION = 16, /* a well-behaved client holds further calls back */
    /* Strangers get this many, and viewers as many again, so that neither crowds out workers. */
    NB_MAX_ONLOOKER_CALLS = 128,
    NB_MAX_USER_CALLS = 512, /* of all users together */
    NB_MAX_ONLOOKER_REQUEST_BYTES = 1 << 10,
};

/* Borrows `request`, the call's first message, and sends any replies. It sets err unless it returns
 * NB_RPC_OK. One that waits must end soon after nb_call_is_over. */
typedef nb_rpc_code nb_handler(void *context, nb_call *call, const void *request, nb_error *err);

/* Who may call a method, as a bit for each role. */
enum {
    NB_FOR_ADMIN = 1 << NB_ROLE_ADMIN,
    NB_FOR_WORKERS = NB_FOR_ADMIN | 1 << NB_ROLE_WORKER,
    NB_FOR_USERS = NB_FOR_ADMIN | 1 << NB_ROLE_USER,
    NB_FOR_VIEWERS = NB_FOR_WORKERS | NB_FOR_USERS | 1 << NB_ROLE_VIEWER,
    NB_FOR_ANYONE = NB_FOR_VIEWERS | 1 << NB_ROLE_STRANGER,
};

typedef struct {
    const char *path; /* "/package.Service/Method" */
    const ProtobufCMessageDescriptor *request_type;
    nb_handler *handler;
    unsigned roles;
} nb_method;

/* Borrowed until the listener is freed. */
typedef struct {
    const char *address;               /* HOST:PORT; port 0 picks a free one */
    const nb_credentials *credentials; /* NULL for plain text without tokens */
    const nb_method *methods;
    size_t method_count;
    void *context;
} nb_listener_options;

nb_listener *nb_listener_start(const nb_listener_options *options, nb_error *err);
int nb_listener_port(const nb_listener *listener);
/* Gives open calls a moment to end, cancels the rest and waits for their handlers. Accepts NULL. */
void nb_listener_free(nb_listener *listener);

/* For a handler: whether the client has cancelled or gone. It does not wait. */
bool nb_call_is_over(nb_call *call);
/* For a handler. Without credentials, everyone is the admin. */
const nb_caller *nb_call_caller(const nb_call *call);
