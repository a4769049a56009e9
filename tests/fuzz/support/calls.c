#include "support/calls.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "rpc/messages/protocol.h"

bool nb_call_send(nb_call *call, const ProtobufCMessage *message)
{
    uint8_t *bytes = nb_alloc(protobuf_c_message_get_packed_size(message), 1);
    protobuf_c_message_pack(message, bytes);
    free(bytes);
    if (message->descriptor == &nibble__v1__contribution_reply__descriptor)
        call->counted = ((const Nibble__V1__ContributionReply *)message)->counted;
    return true;
}

void *nb_call_receive(nb_call *call, const ProtobufCMessageDescriptor *type)
{
    uint16_t length;
    nb_fuzz_bytes *input = call->input;
    if (input->size < sizeof length)
        return NULL;
    memcpy(&length, input->data, sizeof length);
    size_t size = NB_MIN(length, input->size - sizeof length);
    uint8_t *bytes = memcpy(nb_alloc(size, 1), input->data + sizeof length, size);
    *input =
        (nb_fuzz_bytes){input->data + sizeof length + size, input->size - sizeof length - size};
    if (call->patch)
        call->patch(bytes, size);
    void *message = nb_message_parse(type, bytes, size);
    free(bytes);
    return message;
}

bool nb_call_is_over(nb_call *call)
{
    return call->is_over;
}

const nb_caller *nb_call_caller(const nb_call *call)
{
    return &call->caller;
}

void nb_call_cancel(nb_call *call)
{
    (void)call;
}

void nb_fuzz_append_message(nb_buffer *out, const void *message)
{
    size_t size_bytes = protobuf_c_message_get_packed_size(message);
    NB_ASSERT(size_bytes <= UINT16_MAX);
    nb_buffer_append(out, &(uint16_t){(uint16_t)size_bytes}, sizeof(uint16_t));
    protobuf_c_message_pack(message, nb_buffer_extend(out, size_bytes));
}

nb_rpc_code nb_fuzz_call(const nb_method *method, void *context, nb_call *call, nb_error *err)
{
    void *request = nb_call_receive(call, method->request_type);
    if (!request) {
        nb_fail(err, "expected a %s", method->request_type->name);
        return NB_RPC_INVALID_ARGUMENT;
    }
    *err = (nb_error){0};
    nb_rpc_code code = method->handler(context, call, request, err);
    NB_ASSERT(code == NB_RPC_OK || err->message[0]);
    nb_message_free(request);
    return code;
}
