/* Parses a peer's protobuf message in bounded memory. */
#pragma once

#include <protobuf-c/protobuf-c.h>

/* NULL if the bytes are not of this type, or would take far more memory than their size. Each of
 * the message's arrays and strings comes from malloc. */
void *nb_message_parse(const ProtobufCMessageDescriptor *type, const uint8_t *bytes,
                       size_t size_bytes);
/* With every field at its default. */
void *nb_message_alloc(const ProtobufCMessageDescriptor *type);
/* Of one of our own making, which the caller frees. */
void *nb_message_copy(const ProtobufCMessage *message);
/* Replaces a string field of such a message with a copy of the text. */
void nb_message_set_text(char **field, const char *text);
void nb_message_free(void *message); /* accepts NULL */
