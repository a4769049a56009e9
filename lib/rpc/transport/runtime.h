/* Private to this library: the parts of the gRPC core that client and listener share. */
#pragma once

#include <grpc/grpc.h>
#include <grpc/grpc_security.h>
#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif

#include "rpc/access/credentials.h"
#include "rpc/transport/call.h"

/* Each call has a queue of its own, since a queue allows only six waiters. */
struct nb_call {
    grpc_call *handle;
    grpc_completion_queue *queue;
    bool metadata_sent;
    bool malformed;            /* a message could not be parsed */
    size_t max_received_bytes; /* a longer message counts as malformed; 0 for gRPC's own limit */
    grpc_metadata_array peer_metadata;

    /* The batch that starts with the call and completes in its own time: the peer's metadata on a
     * client, the end of the call on a server. */
    bool background_done;
    int cancelled;
    nb_caller caller; /* on a server */

    struct nb_client *client; /* whose list of open calls it is on; NULL on a server */
    nb_call *next;
    const char *method_name; /* these two are a client's, for the trace */
    double start_seconds;
};

/* Each start needs a stop. */
void nb_grpc_start(void);
void nb_grpc_stop(void);

/* Adds to the arguments that both sides use; the result is valid as long as `storage` is. */
enum { NB_MAX_CHANNEL_ARGUMENTS = 16 };
grpc_channel_args nb_grpc_arguments(grpc_arg *storage, const grpc_arg *own, size_t own_count);
grpc_arg nb_grpc_integer(const char *key, int value);
grpc_arg nb_grpc_string(const char *key, const char *value); /* borrows both */

gpr_timespec nb_grpc_deadline(int64_t timeout_ms); /* a negative timeout never expires */
void nb_grpc_queue_free(grpc_completion_queue *queue);
/* A copy with a final NUL, which the caller frees. */
char *nb_grpc_text(grpc_slice slice);

/* With a queue but no handle yet. */
nb_call *nb_call_new(void);
/* Runs a batch to its end, and says whether it succeeded. */
bool nb_call_run(nb_call *call, const grpc_op *ops, size_t op_count);
void nb_call_start_background(nb_call *call, const grpc_op *op);
/* Whether the background batch has completed within the timeout. */
bool nb_call_await_background(nb_call *call, int64_t timeout_ms);
void nb_call_free(nb_call *call);
