#include <grpc/byte_buffer_reader.h>
#include <stdlib.h>

#include "base/memory.h"
#include "rpc/transport/runtime.h"

nb_call *nb_call_new(void)
{
    nb_call *call = nb_alloc(1, sizeof *call);
    call->queue = grpc_completion_queue_create_for_pluck(NULL);
    grpc_metadata_array_init(&call->peer_metadata);
    return call;
}

static void start_batch(nb_call *call, const grpc_op *ops, size_t op_count, void *tag)
{
    grpc_call_error result = grpc_call_start_batch(call->handle, ops, op_count, tag, NULL);
    NB_ASSERT(result == GRPC_CALL_OK);
}

bool nb_call_run(nb_call *call, const grpc_op *ops, size_t op_count)
{
    start_batch(call, ops, op_count, call);
    return grpc_completion_queue_pluck(call->queue, call, nb_grpc_deadline(-1), NULL).success;
}

void nb_call_start_background(nb_call *call, const grpc_op *op)
{
    start_batch(call, op, 1, &call->background_done);
}

bool nb_call_await_background(nb_call *call, int64_t timeout_ms)
{
    if (!call->background_done) {
        grpc_event event = grpc_completion_queue_pluck(call->queue, &call->background_done,
                                                       nb_grpc_deadline(timeout_ms), NULL);
        call->background_done = event.type == GRPC_OP_COMPLETE;
    }
    return call->background_done;
}

void nb_call_free(nb_call *call)
{
    if (call->handle) {
        nb_call_await_background(call, -1);
        grpc_call_unref(call->handle);
    }
    grpc_metadata_array_destroy(&call->peer_metadata);
    nb_grpc_queue_free(call->queue);
    free(call);
}

bool nb_call_send(nb_call *call, const ProtobufCMessage *message)
{
    grpc_slice slice = grpc_slice_malloc(protobuf_c_message_get_packed_size(message));
    protobuf_c_message_pack(message, GRPC_SLICE_START_PTR(slice));
    grpc_byte_buffer *buffer = grpc_raw_byte_buffer_create(&slice, 1);
    grpc_slice_unref(slice);

    grpc_op ops[] = {
        {.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = buffer},
        {.op = GRPC_OP_SEND_INITIAL_METADATA},
    };
    bool sent = nb_call_run(call, ops, call->metadata_sent ? 1 : 2);
    call->metadata_sent = true;
    grpc_byte_buffer_destroy(buffer);
    return sent;
}

static void *parse(grpc_byte_buffer *buffer, const ProtobufCMessageDescriptor *type)
{
    grpc_byte_buffer_reader reader;
    if (!grpc_byte_buffer_reader_init(&reader, buffer))
        return NULL;
    grpc_slice slice = grpc_byte_buffer_reader_readall(&reader);
    void *message = nb_message_parse(type, GRPC_SLICE_START_PTR(slice), GRPC_SLICE_LENGTH(slice));
    grpc_slice_unref(slice);
    grpc_byte_buffer_reader_destroy(&reader);
    return message;
}

void *nb_call_receive(nb_call *call, const ProtobufCMessageDescriptor *type)
{
    grpc_byte_buffer *buffer = NULL;
    grpc_op op = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &buffer};
    nb_call_run(call, &op, 1);
    if (!buffer)
        return NULL;
    bool fits =
        !call->max_received_bytes || grpc_byte_buffer_length(buffer) <= call->max_received_bytes;
    void *message = fits ? parse(buffer, type) : NULL;
    call->malformed |= !message;
    grpc_byte_buffer_destroy(buffer);
    return message;
}

void nb_call_cancel(nb_call *call)
{
    grpc_call_cancel(call->handle, NULL);
}
