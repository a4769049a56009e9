#include "rpc/transport/client.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/trace.h"
#include "rpc/access/certificate.h"
#include "rpc/transport/runtime.h"
#include "rpc/transport/unavailable.h"

struct nb_client {
    grpc_channel *channels[NB_LANE_COUNT]; /* each connects on first use */
    _Atomic bool has_separate_lanes;
    char *authorization; /* or NULL */
    char *certificate;   /* the one to trust, or NULL */
    bool has_proxy;

    pthread_mutex_t lock;
    nb_call *open_calls;
    bool cancelled;
};

/* gRPC passes over a URL that it cannot use, and connects directly. */
static bool is_proxy_url(const char *url)
{
    static const char scheme[] = "http://";
    if (strncmp(url, scheme, strlen(scheme)) != 0)
        return false;
    const char *authority = url + strlen(scheme), *at = strchr(authority, '@');
    int length = (int)strcspn(authority, "/?# ");
    const char *host = at ? at + 1 : authority, *end = authority + length;
    if (host > end || (*end && strcmp(end, "/") != 0))
        return false;
    char *address = nb_format("%.*s", (int)(end - host), host);
    bool is_valid = nb_address_host_length(address) > 0;
    free(address);
    return is_valid;
}

nb_client *nb_client_new(const nb_access *access, const char *proxy, nb_error *err)
{
    if (proxy && !is_proxy_url(proxy)) { /* not quoted, as it may hold a password */
        nb_fail(err, "--proxy must be http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT");
        return NULL;
    }
    const grpc_arg own[] = {
        /* Never by https_proxy, which is meant for the hub and would divert even 127.0.0.1. */
        nb_grpc_integer("grpc.enable_http_proxy", proxy != NULL),
        nb_grpc_string("grpc.http_proxy", proxy ? proxy : ""),
        nb_grpc_integer("grpc.initial_reconnect_backoff_ms", 100),
        nb_grpc_integer("grpc.max_reconnect_backoff_ms", 1000),
        nb_grpc_integer("grpc.dns_min_time_between_resolutions_ms", 1000),
        nb_grpc_integer("grpc.service_config_disable_resolution", 1),
        /* Our own code repeats calls; gRPC's would keep a copy of what is sent. */
        nb_grpc_integer("grpc.enable_retries", 0),
        /* Otherwise the channels would share one connection. */
        nb_grpc_integer("grpc.use_local_subchannel_pool", 1),
        nb_grpc_string("grpc.ssl_target_name_override",
                       access->server_name ? access->server_name : NB_CERTIFICATE_NAME),
    };
    grpc_arg storage[NB_MAX_CHANNEL_ARGUMENTS];
    grpc_channel_args arguments = nb_grpc_arguments(storage, own, NB_COUNT(own));

    nb_grpc_start();
    grpc_channel_credentials *security =
        access->certificate ? grpc_ssl_credentials_create(access->certificate, NULL, NULL, NULL)
                            : grpc_insecure_credentials_create();
    char *target = nb_format("dns:///%s", access->address);
    nb_client *client = nb_alloc(1, sizeof *client);
    pthread_mutex_init(&client->lock, NULL);
    for (nb_lane lane = 0; lane < NB_LANE_COUNT; lane++)
        client->channels[lane] = grpc_channel_create(target, security, &arguments);
    client->authorization = access->token ? nb_format("Bearer %s", access->token) : NULL;
    client->certificate = access->certificate ? nb_strdup(access->certificate) : NULL;
    client->has_proxy = proxy != NULL;
    free(target);
    grpc_channel_credentials_release(security);
    return client;
}

void nb_client_free(nb_client *client)
{
    if (!client)
        return;
    for (nb_lane lane = 0; lane < NB_LANE_COUNT; lane++)
        grpc_channel_destroy(client->channels[lane]);
    free(client->authorization);
    free(client->certificate);
    free(client);
    nb_grpc_stop();
}

void nb_client_cancel_others(nb_client *client, const nb_call *spared)
{
    pthread_mutex_lock(&client->lock);
    client->cancelled = true;
    for (nb_call *call = client->open_calls; call; call = call->next)
        if (call != spared)
            nb_call_cancel(call);
    pthread_mutex_unlock(&client->lock);
}

static void track(nb_client *client, nb_call *call)
{
    pthread_mutex_lock(&client->lock);
    call->client = client;
    call->next = client->open_calls;
    client->open_calls = call;
    if (client->cancelled)
        nb_call_cancel(call);
    pthread_mutex_unlock(&client->lock);
}

static void untrack(nb_call *call)
{
    pthread_mutex_lock(&call->client->lock);
    nb_call **link = &call->client->open_calls;
    while (*link != call)
        link = &(*link)->next;
    *link = call->next;
    pthread_mutex_unlock(&call->client->lock);
}

static void end_messages(nb_call *call)
{
    nb_call_run(call, &(grpc_op){.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT}, 1);
}

void nb_client_separate_lanes(nb_client *client)
{
    client->has_separate_lanes = true;
}

nb_call *nb_client_start(nb_client *client, const char *method, const ProtobufCMessage *request,
                         int64_t timeout_ms)
{
    return nb_client_start_in(client, NB_LANE_MAIN, method, request, timeout_ms);
}

nb_call *nb_client_start_in(nb_client *client, nb_lane lane, const char *method,
                            const ProtobufCMessage *request, int64_t timeout_ms)
{
    grpc_channel *channel = client->channels[client->has_separate_lanes ? lane : NB_LANE_MAIN];
    nb_call *call = nb_call_new();
    call->method_name = strrchr(method, '/') + 1;
    call->start_seconds = nb_now_seconds();
    call->handle = grpc_channel_create_call(channel, NULL, 0, call->queue,
                                            grpc_slice_from_static_string(method), NULL,
                                            nb_grpc_deadline(timeout_ms), NULL);
    grpc_op receive = {.op = GRPC_OP_RECV_INITIAL_METADATA};
    receive.data.recv_initial_metadata.recv_initial_metadata = &call->peer_metadata;
    nb_call_start_background(call, &receive);
    track(client, call);

    grpc_op send = {.op = GRPC_OP_SEND_INITIAL_METADATA};
    grpc_metadata token = {.key = grpc_slice_from_static_string("authorization")};
    if (client->authorization) {
        token.value = grpc_slice_from_static_string(client->authorization);
        send.data.send_initial_metadata.count = 1;
        send.data.send_initial_metadata.metadata = &token;
    }
    nb_call_run(call, &send, 1);
    call->metadata_sent = true;

    if (request) {
        nb_call_send(call, request);
        end_messages(call);
    }
    return call;
}

nb_rpc_code nb_call_finish(nb_call *call, nb_error *err)
{
    if (call->malformed) /* the status would wait behind the messages that follow */
        grpc_call_cancel_with_status(call->handle, GRPC_STATUS_INTERNAL,
                                     "the server sent a malformed message", NULL);
    grpc_status_code status = GRPC_STATUS_UNKNOWN;
    grpc_slice detail = grpc_empty_slice();
    grpc_metadata_array trailers;
    grpc_metadata_array_init(&trailers);
    grpc_op op = {.op = GRPC_OP_RECV_STATUS_ON_CLIENT};
    op.data.recv_status_on_client.trailing_metadata = &trailers;
    op.data.recv_status_on_client.status = &status;
    op.data.recv_status_on_client.status_details = &detail;
    nb_call_run(call, &op, 1);

    if (status != GRPC_STATUS_OK) {
        char *text = nb_grpc_text(detail);
        nb_fail(err, "%s", text);
        if (status == GRPC_STATUS_UNAVAILABLE)
            nb_explain_unavailable(text, call->client->certificate, call->client->has_proxy, err);
        free(text);
    }
    grpc_slice_unref(detail);
    grpc_metadata_array_destroy(&trailers);
    /* A track for each method, since a worker makes one call of each at a time. */
    nb_trace_span(call->method_name, call->method_name, call->start_seconds);
    untrack(call);
    nb_call_free(call);
    return (nb_rpc_code)status;
}

void nb_call_discard(nb_call *call)
{
    nb_error ignored;
    nb_call_cancel(call);
    nb_call_finish(call, &ignored);
}

nb_rpc_code nb_call_finish_with_reply(nb_call *call, void **reply,
                                      const ProtobufCMessageDescriptor *reply_type, nb_error *err)
{
    end_messages(call);
    void *first = nb_call_receive(call, reply_type);
    void *second = first ? nb_call_receive(call, reply_type) : NULL;
    call->malformed |= second != NULL;
    nb_rpc_code code = nb_call_finish(call, err);
    if (code == NB_RPC_OK && (!first || second)) {
        nb_fail(err, "the server did not send exactly one reply");
        code = NB_RPC_INTERNAL;
    }
    nb_message_free(second);
    if (code == NB_RPC_OK)
        *reply = first;
    else
        nb_message_free(first);
    return code;
}

nb_rpc_code nb_client_ask(nb_client *client, const char *method, const ProtobufCMessage *request,
                          void **reply, const ProtobufCMessageDescriptor *reply_type,
                          int64_t timeout_ms, nb_error *err)
{
    nb_call *call = nb_client_start(client, method, NULL, timeout_ms);
    nb_call_send(call, request);
    return nb_call_finish_with_reply(call, reply, reply_type, err);
}
