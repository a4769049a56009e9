#include "rpc/listener.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "rpc/runtime.h"

enum { SHUTDOWN_GRACE_MS = 1000 };

/* A call and the thread that serves it. */
typedef struct served_call {
    struct served_call *next;
    const nb_listener_options *options;
    nb_call *call;
    grpc_call_details details;
    pthread_t thread;
} served_call;

struct nb_listener {
    nb_listener_options options;
    grpc_server *server;
    grpc_completion_queue *queue; /* announces new calls, and the end of the shutdown */
    int port;
    pthread_t accept_thread;
};

bool nb_call_is_over(nb_call *call)
{
    return nb_call_await_background(call, 0);
}

static bool has_valid_token(const nb_call *call, const nb_credentials *credentials)
{
    static const char scheme[] = "Bearer ";
    const size_t scheme_bytes = sizeof scheme - 1;
    for (size_t i = 0; i < call->peer_metadata.count; i++) {
        const grpc_metadata *entry = &call->peer_metadata.metadata[i];
        const char *value = (const char *)GRPC_SLICE_START_PTR(entry->value);
        size_t size = GRPC_SLICE_LENGTH(entry->value);
        if (grpc_slice_str_cmp(entry->key, "authorization") == 0)
            return size > scheme_bytes && strncasecmp(value, scheme, scheme_bytes) == 0 &&
                   nb_credentials_role(credentials, value + scheme_bytes, size - scheme_bytes) !=
                       NB_ROLE_COUNT;
    }
    return false;
}

static const nb_method *find_method(const nb_listener_options *options, grpc_slice path)
{
    for (size_t i = 0; i < options->method_count; i++)
        if (grpc_slice_str_cmp(path, options->methods[i].path) == 0)
            return &options->methods[i];
    return NULL;
}

static nb_rpc_code dispatch(const served_call *served, nb_error *err)
{
    const nb_listener_options *options = served->options;
    /* Before any parsing, which costs memory that a stranger must not be able to spend. */
    if (options->credentials && !has_valid_token(served->call, options->credentials)) {
        nb_fail(err, "the token is missing or wrong; use this server's join.json or admin.json");
        return NB_RPC_UNAUTHENTICATED;
    }
    const nb_method *method = find_method(options, served->details.method);
    if (!method) {
        nb_fail(err, "the server has no such method; run one version of nibble everywhere");
        return NB_RPC_UNIMPLEMENTED;
    }
    void *request = nb_call_receive(served->call, method->request_type);
    if (!request) {
        nb_fail(err, "expected a %s", method->request_type->name);
        return NB_RPC_INVALID_ARGUMENT;
    }
    nb_rpc_code code = method->handler(options->context, served->call, request, err);
    nb_message_free(request);
    return code;
}

static void *serve(void *argument)
{
    served_call *served = argument;
    nb_call *call = served->call;
    grpc_op watch = {.op = GRPC_OP_RECV_CLOSE_ON_SERVER};
    watch.data.recv_close_on_server.cancelled = &call->cancelled;
    nb_call_start_background(call, &watch);

    nb_error err = {0};
    nb_rpc_code code = dispatch(served, &err);

    grpc_slice detail = grpc_slice_from_copied_string(code == NB_RPC_OK ? "" : err.message);
    grpc_op ops[] = {{.op = GRPC_OP_SEND_STATUS_FROM_SERVER},
                     {.op = GRPC_OP_SEND_INITIAL_METADATA}};
    ops[0].data.send_status_from_server.status = (grpc_status_code)code;
    ops[0].data.send_status_from_server.status_details = &detail;
    nb_call_run(call, ops, call->metadata_sent ? 1 : 2);
    grpc_slice_unref(detail);
    grpc_call_details_destroy(&served->details);
    nb_call_free(call);
    return NULL;
}

/* Waits for a call. NULL once the server shuts down. */
static served_call *accept_call(nb_listener *listener)
{
    served_call *served = nb_alloc(1, sizeof *served);
    nb_call *call = served->call = nb_call_new();
    served->options = &listener->options;
    grpc_call_details_init(&served->details);
    if (grpc_server_request_call(listener->server, &call->handle, &served->details,
                                 &call->peer_metadata, call->queue, listener->queue,
                                 served) == GRPC_CALL_OK &&
        grpc_completion_queue_pluck(listener->queue, served, nb_grpc_deadline(-1), NULL).success)
        return served;
    grpc_call_details_destroy(&served->details);
    nb_call_free(call);
    free(served);
    return NULL;
}

static void join_threads(served_call **list, int (*join)(pthread_t, void **))
{
    while (*list) {
        served_call *served = *list;
        if (join(served->thread, NULL) == 0) {
            *list = served->next;
            free(served);
        } else {
            list = &served->next;
        }
    }
}

static void *accept_calls(void *argument)
{
    served_call *running = NULL;
    for (served_call *served; (served = accept_call(argument));) {
        join_threads(&running, pthread_tryjoin_np);
        if (pthread_create(&served->thread, NULL, serve, served) == 0) {
            served->next = running;
            running = served;
        } else {
            grpc_call_cancel_with_status(served->call->handle, GRPC_STATUS_UNAVAILABLE,
                                         "the server is out of threads", NULL);
            serve(served);
            free(served);
        }
    }
    join_threads(&running, pthread_join);
    return NULL;
}

static int bind_port(grpc_server *server, const nb_listener_options *options)
{
    grpc_server_credentials *security;
    if (options->credentials) {
        grpc_ssl_pem_key_cert_pair pair = {.private_key = options->credentials->private_key,
                                           .cert_chain = options->credentials->certificate};
        security = grpc_ssl_server_credentials_create(NULL, &pair, 1, 0, NULL);
    } else {
        security = grpc_insecure_server_credentials_create();
    }
    int port = grpc_server_add_http2_port(server, options->address, security);
    grpc_server_credentials_release(security);
    return port;
}

static void destroy(nb_listener *listener)
{
    grpc_server_destroy(listener->server);
    nb_grpc_queue_free(listener->queue);
    free(listener);
    nb_grpc_stop();
}

nb_listener *nb_listener_start(const nb_listener_options *options, nb_error *err)
{
    const grpc_arg own[] = {
        /* Otherwise two servers share a port without a word. */
        nb_grpc_integer("grpc.so_reuseport", 0),
        nb_grpc_integer("grpc.http2.min_ping_interval_without_data_ms", 1000),
    };
    grpc_arg storage[NB_MAX_CHANNEL_ARGUMENTS];
    grpc_channel_args arguments = nb_grpc_arguments(storage, own, NB_COUNT(own));

    nb_grpc_start();
    nb_listener *listener = nb_alloc(1, sizeof *listener);
    listener->options = *options;
    listener->server = grpc_server_create(&arguments, NULL);
    listener->queue = grpc_completion_queue_create_for_pluck(NULL);
    grpc_server_register_completion_queue(listener->server, listener->queue, NULL);
    listener->port = bind_port(listener->server, options);
    if (listener->port == 0) {
        nb_fail(err,
                "cannot listen on %s: the port is taken, or the host is not this machine; "
                "change --listen",
                options->address);
        destroy(listener);
        return NULL;
    }
    grpc_server_start(listener->server);
    int failure = pthread_create(&listener->accept_thread, NULL, accept_calls, listener);
    NB_ASSERT(!failure);
    return listener;
}

int nb_listener_port(const nb_listener *listener)
{
    return listener->port;
}

void nb_listener_free(nb_listener *listener)
{
    if (!listener)
        return;
    grpc_server_shutdown_and_notify(listener->server, listener->queue, listener);
    gpr_timespec grace = nb_grpc_deadline(SHUTDOWN_GRACE_MS);
    if (grpc_completion_queue_pluck(listener->queue, listener, grace, NULL).type !=
        GRPC_OP_COMPLETE) {
        grpc_server_cancel_all_calls(listener->server);
        grpc_completion_queue_pluck(listener->queue, listener, nb_grpc_deadline(-1), NULL);
    }
    pthread_join(listener->accept_thread, NULL);
    destroy(listener);
}
