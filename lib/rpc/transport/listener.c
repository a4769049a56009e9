#include "rpc/transport/listener.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/thread.h"
#include "rpc/transport/connection_guard.h"
#include "rpc/transport/runtime.h"

enum { SHUTDOWN_GRACE_MS = 1000, GUARD_INTERVAL_MS = 100, SILENT_CONNECTION_MS = 10000 };

/* A call and the thread that serves it. */
typedef struct served_call {
    struct served_call *next;
    nb_listener *listener;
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
    _Atomic int call_counts[NB_ROLE_STRANGER + 1]; /* of the roles that have a limit */

    /* The accept thread's own. */
    served_call *running;
    int running_count;
    nb_connection_guard *guard;
    int64_t guarded_ms;
};

bool nb_call_is_over(nb_call *call)
{
    return nb_call_await_background(call, 0);
}

const nb_caller *nb_call_caller(const nb_call *call)
{
    return &call->caller;
}

static nb_caller identify(const nb_call *call, const nb_credentials *credentials)
{
    static const char scheme[] = "Bearer ";
    const size_t scheme_bytes = sizeof scheme - 1;
    if (!credentials)
        return (nb_caller){.role = NB_ROLE_ADMIN};
    for (size_t i = 0; i < call->peer_metadata.count; i++) {
        const grpc_metadata *entry = &call->peer_metadata.metadata[i];
        const char *value = (const char *)GRPC_SLICE_START_PTR(entry->value);
        size_t size = GRPC_SLICE_LENGTH(entry->value);
        if (grpc_slice_str_cmp(entry->key, "authorization") == 0 && size > scheme_bytes &&
            strncasecmp(value, scheme, scheme_bytes) == 0)
            return nb_credentials_identify(credentials, value + scheme_bytes, size - scheme_bytes);
    }
    return (nb_caller){.role = NB_ROLE_STRANGER};
}

static const nb_method *find_method(const nb_listener_options *options, grpc_slice path)
{
    for (size_t i = 0; i < options->method_count; i++)
        if (grpc_slice_str_cmp(path, options->methods[i].path) == 0)
            return &options->methods[i];
    return NULL;
}

static nb_rpc_code authorize(nb_role role, const nb_method *method, nb_error *err)
{
    if (method && method->roles & 1U << role)
        return NB_RPC_OK;
    if (role == NB_ROLE_STRANGER) {
        nb_fail(
            err,
            "the token is missing or wrong; use this server's join.json, admin.json or view.json");
        return NB_RPC_UNAUTHENTICATED;
    }
    if (!method) {
        nb_fail(err, "the server has no such method; run one version of nibble everywhere");
        return NB_RPC_UNIMPLEMENTED;
    }
    static const char *const limits[] = {
        [NB_ROLE_VIEWER] = "this token can only see the status",
        [NB_ROLE_WORKER] = "a worker's token cannot control the job",
        [NB_ROLE_USER] = "a user's token can only submit jobs and control its own",
    };
    nb_fail(err, "%s; use %s", limits[role],
            method->roles & 1U << NB_ROLE_WORKER ? NB_JOIN_FILE : NB_ADMIN_FILE);
    return NB_RPC_PERMISSION_DENIED;
}

static nb_rpc_code handle(const served_call *served, const nb_method *method, nb_error *err)
{
    void *request = nb_call_receive(served->call, method->request_type);
    if (!request) {
        nb_fail(err, "expected a %s", method->request_type->name);
        return NB_RPC_INVALID_ARGUMENT;
    }
    nb_rpc_code code =
        method->handler(served->listener->options.context, served->call, request, err);
    nb_message_free(request);
    return code;
}

static nb_rpc_code handle_within(const served_call *served, const nb_method *method, int most_calls,
                                 const char *refusal, nb_error *err)
{
    _Atomic int *call_count = &served->listener->call_counts[served->call->caller.role];
    nb_rpc_code code = NB_RPC_RESOURCE_EXHAUSTED;
    if (++*call_count <= most_calls)
        code = handle(served, method, err);
    else
        nb_fail(err, "%s; try again later", refusal);
    --*call_count;
    return code;
}

static nb_rpc_code dispatch(const served_call *served, nb_error *err)
{
    nb_listener *listener = served->listener;
    served->call->caller = identify(served->call, listener->options.credentials);
    nb_role role = served->call->caller.role;
    const nb_method *method = find_method(&listener->options, served->details.method);
    /* Before any parsing, which costs memory that a stranger must not be able to spend. */
    nb_rpc_code code = authorize(role, method, err);
    if (code != NB_RPC_OK)
        return code;
    if (role == NB_ROLE_USER)
        return handle_within(served, method, NB_MAX_USER_CALLS, "users have too many calls open",
                             err);
    if (role != NB_ROLE_STRANGER && role != NB_ROLE_VIEWER)
        return handle(served, method, err);
    served->call->max_received_bytes = NB_MAX_ONLOOKER_REQUEST_BYTES;
    return handle_within(served, method, NB_MAX_ONLOOKER_CALLS, "too many others are watching",
                         err);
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

static void join_threads(nb_listener *listener, int (*join)(pthread_t, void **))
{
    for (served_call **link = &listener->running; *link;) {
        served_call *served = *link;
        if (join(served->thread, NULL) == 0) {
            *link = served->next;
            listener->running_count--;
            free(served);
        } else {
            link = &served->next;
        }
    }
}

/* The accept thread does its chores while it waits. */
static bool await_call(nb_listener *listener, served_call *served)
{
    grpc_event event;
    do {
        if (nb_now_ms() - listener->guarded_ms >= GUARD_INTERVAL_MS) {
            nb_connection_guard_sweep(listener->guard);
            listener->guarded_ms = nb_now_ms();
        }
        event = grpc_completion_queue_pluck(listener->queue, served,
                                            nb_grpc_deadline(GUARD_INTERVAL_MS), NULL);
        join_threads(listener, pthread_tryjoin_np);
    } while (event.type == GRPC_QUEUE_TIMEOUT);
    return event.success;
}

/* NULL once the server shuts down. */
static served_call *accept_call(nb_listener *listener)
{
    served_call *served = nb_alloc(1, sizeof *served);
    nb_call *call = served->call = nb_call_new();
    served->listener = listener;
    grpc_call_details_init(&served->details);
    if (grpc_server_request_call(listener->server, &call->handle, &served->details,
                                 &call->peer_metadata, call->queue, listener->queue,
                                 served) == GRPC_CALL_OK &&
        await_call(listener, served))
        return served;
    grpc_call_details_destroy(&served->details);
    nb_call_free(call);
    free(served);
    return NULL;
}

static void *accept_calls(void *argument)
{
    nb_listener *listener = argument;
    for (served_call *served; (served = accept_call(listener));) {
        if (listener->running_count < NB_MAX_CALLS &&
            nb_thread_start(&served->thread, serve, served)) {
            served->next = listener->running;
            listener->running = served;
            listener->running_count++;
        } else {
            /* Once cancelled, a call fails at its first read, so this does not block. */
            grpc_call_cancel_with_status(served->call->handle, GRPC_STATUS_RESOURCE_EXHAUSTED,
                                         "too many calls are open; try again later", NULL);
            serve(served);
            free(served);
        }
    }
    join_threads(listener, pthread_join);
    return NULL;
}

static int bind_port(grpc_server *server, const nb_listener_options *options)
{
    grpc_server_credentials *security;
    if (options->credentials) {
        grpc_ssl_pem_key_cert_pair pair = {.private_key =
                                               options->credentials->certificate.private_key,
                                           .cert_chain = options->credentials->certificate.chain};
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
    nb_connection_guard_free(listener->guard);
    free(listener);
    nb_grpc_stop();
}

nb_listener *nb_listener_start(const nb_listener_options *options, nb_error *err)
{
    const grpc_arg own[] = {
        /* Otherwise two servers share a port without a word. */
        nb_grpc_integer("grpc.so_reuseport", 0),
        nb_grpc_integer("grpc.http2.min_ping_interval_without_data_ms", 1000),
        nb_grpc_integer("grpc.max_receive_message_length", NB_MAX_REQUEST_BYTES),
        nb_grpc_integer("grpc.max_concurrent_streams", NB_MAX_CALLS_A_CONNECTION),
        /* A compressed request could hide any size, so only the identity is allowed. */
        nb_grpc_integer("grpc.compression_enabled_algorithms_bitset", 1),
        nb_grpc_integer("grpc.server_handshake_timeout_ms", SILENT_CONNECTION_MS),
        nb_grpc_integer("grpc.max_connection_idle_ms", SILENT_CONNECTION_MS),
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
        err->is_transient = true; /* at boot, an address can come late */
        destroy(listener);
        return NULL;
    }
    listener->guard = nb_connection_guard_new(listener->port, NB_MAX_CONNECTIONS);
    grpc_server_start(listener->server);
    bool is_started = nb_thread_start(&listener->accept_thread, accept_calls, listener);
    NB_ASSERT(is_started);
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
