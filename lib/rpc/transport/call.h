/* One gRPC call, on either side, with blocking operations. It belongs to one thread. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "rpc/messages/message.h"

typedef struct nb_call nb_call;

/* gRPC's status codes, by their standard numbers. A peer may send others. */
typedef enum {
    NB_RPC_OK = 0,
    NB_RPC_CANCELLED = 1,
    NB_RPC_INVALID_ARGUMENT = 3,
    NB_RPC_DEADLINE_EXCEEDED = 4,
    NB_RPC_NOT_FOUND = 5,
    NB_RPC_ALREADY_EXISTS = 6,
    NB_RPC_PERMISSION_DENIED = 7,
    NB_RPC_RESOURCE_EXHAUSTED = 8,
    NB_RPC_FAILED_PRECONDITION = 9,
    NB_RPC_ABORTED = 10,
    NB_RPC_UNIMPLEMENTED = 12,
    NB_RPC_INTERNAL = 13,
    NB_RPC_UNAVAILABLE = 14,
    NB_RPC_DATA_LOSS = 15,
    NB_RPC_UNAUTHENTICATED = 16,
} nb_rpc_code;

/* Sets the error and returns the code, for a handler to return in turn. */
static inline nb_rpc_code nb_refuse(nb_error *err, nb_rpc_code code, const char *reason)
{
    nb_fail(err, "%s", reason);
    return code;
}

/* False if the call is over; only its status says why. True does not mean delivered. */
bool nb_call_send(nb_call *call, const ProtobufCMessage *message);

/* The next message, for nb_message_free. NULL if the stream has ended or broken, or if what came is
 * not of this type. Its strings may be any bytes, and its submessages may be NULL. */
void *nb_call_receive(nb_call *call, const ProtobufCMessageDescriptor *type);

/* Wakes whoever waits on the call. Any thread may do this, as long as the call is not finished. */
void nb_call_cancel(nb_call *call);
