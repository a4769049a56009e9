#include "rpc/messages/message.h"

#include <stdlib.h>

#include "base/memory.h"

/* Our own messages grow at most eightfold, where one byte stands for an int64. protobuf-c keeps
 * unknown fields, and a message made of those grows over fortyfold. */
enum { GROWTH_LIMIT = 12, BASE_BYTES = 256 << 10, MALLOC_OVERHEAD_BYTES = 16 };

static void *allocate(void *context, size_t size_bytes)
{
    size_t *budget_bytes = context;
    if (size_bytes + MALLOC_OVERHEAD_BYTES > *budget_bytes)
        return NULL;
    *budget_bytes -= size_bytes + MALLOC_OVERHEAD_BYTES;
    return malloc(size_bytes);
}

static void release(void *context, void *memory)
{
    (void)context;
    free(memory);
}

void *nb_message_parse(const ProtobufCMessageDescriptor *type, const uint8_t *bytes,
                       size_t size_bytes)
{
    size_t budget_bytes = BASE_BYTES + GROWTH_LIMIT * size_bytes;
    ProtobufCAllocator bounded = {
        .alloc = allocate, .free = release, .allocator_data = &budget_bytes};
    return protobuf_c_message_unpack(type, &bounded, size_bytes, bytes);
}

void *nb_message_alloc(const ProtobufCMessageDescriptor *type)
{
    void *message = nb_alloc(1, type->sizeof_message);
    protobuf_c_message_init(type, message);
    return message;
}

void *nb_message_copy(const ProtobufCMessage *message)
{
    uint8_t *bytes = nb_alloc(protobuf_c_message_get_packed_size(message), 1);
    void *copy = protobuf_c_message_unpack(message->descriptor, NULL,
                                           protobuf_c_message_pack(message, bytes), bytes);
    NB_ASSERT(copy);
    free(bytes);
    return copy;
}

void nb_message_set_text(char **field, const char *text)
{
    if (*field != protobuf_c_empty_string)
        free(*field);
    *field = nb_strdup(text);
}

void nb_message_free(void *message)
{
    if (message)
        protobuf_c_message_free_unpacked(message, NULL);
}
