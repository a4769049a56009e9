/* A connection to a server. Thread-safe.
 *
 * It answers the server's pings only while some thread waits in one of its calls, so a client that
 * computes for long must keep a stream open and a thread receiving on it. */
#pragma once

#include <stdint.h>

#include "rpc/access/access.h"
#include "rpc/transport/call.h"

typedef struct nb_client nb_client;

enum { NB_NO_TIMEOUT = -1 };

/* Connects on first use, through the HTTP proxy at that URL unless it is NULL. A call fails at
 * once, with the reason, while there is no connection. NULL for a malformed URL. */
nb_client *nb_client_new(const nb_access *access, const char *proxy, nb_error *err);
void nb_client_free(nb_client *client); /* accepts NULL; its calls must be finished */
/* Cancels every call, open or yet to come, but for `spared`, which may be NULL. */
void nb_client_cancel_others(nb_client *client, const nb_call *spared);

/* Starts a call, which nb_call_finish ends. A request, unless NULL, is the only message that the
 * call sends. `method` must be a static string. */
nb_call *nb_client_start(nb_client *client, const char *method, const ProtobufCMessage *request,
                         int64_t timeout_ms);

/* On one connection, a message waits behind all that was sent before it, which on a slow link may
 * take seconds. So a client that makes other calls during bulk transfers separates the lanes, and
 * then each has a connection. Other calls are in the main one. */
typedef enum { NB_LANE_MAIN, NB_LANE_DOWN, NB_LANE_UP, NB_LANE_COUNT } nb_lane;

void nb_client_separate_lanes(nb_client *client);
nb_call *nb_client_start_in(nb_client *client, nb_lane lane, const char *method,
                            const ProtobufCMessage *request, int64_t timeout_ms);

/* Ends the messages of a call that was started without a request, and waits for its one reply.
 * Otherwise like nb_call_finish. *reply is set only with NB_RPC_OK. */
nb_rpc_code nb_call_finish_with_reply(nb_call *call, void **reply,
                                      const ProtobufCMessageDescriptor *reply_type, nb_error *err);
/* Frees the call and returns its status; err is set unless that is NB_RPC_OK. Every message must
 * have been received first, or the call cancelled. */
nb_rpc_code nb_call_finish(nb_call *call, nb_error *err);
/* Cancels and frees a call. */
void nb_call_discard(nb_call *call);

/* A whole unary call. */
nb_rpc_code nb_client_ask(nb_client *client, const char *method, const ProtobufCMessage *request,
                          void **reply, const ProtobufCMessageDescriptor *reply_type,
                          int64_t timeout_ms, nb_error *err);
