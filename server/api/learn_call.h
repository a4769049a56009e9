/* A call of the training API, and its answer, each as a run of messages in one buffer. That is also
 * how the journal stores a call. */
#pragma once

#include "base/buffer.h"
#include "rpc/messages/protocol.h"

enum {
    NB_MAX_CALL_DATA = 1 << 16,
    NB_MAX_CALL_TOKENS = 1 << 22, /* in its data, and also in its samples */
    NB_MAX_CALL_BYTES = 96 << 20,
};

/* Adds a message, after its size as a little-endian uint32. */
void nb_frame_append(nb_buffer *frames, const ProtobufCMessage *message);
/* The message at *offset, for nb_message_free, and moves past it. NULL at the end, or at damage. */
void *nb_frame_next(const nb_buffer *frames, size_t *offset,
                    const ProtobufCMessageDescriptor *type);

/* A zeroed struct is empty. */
typedef struct {
    Nibble__V1__LearnHeader *header;
    Nibble__V1__Datum **data;
    int32_t datum_count;
    int64_t token_count;
    nb_buffer frames;
} nb_learn_call;

/* Copies the header, which comes first, or a datum. */
bool nb_learn_call_add(nb_learn_call *call, const Nibble__V1__LearnPart *part, nb_error *err);
/* Fills an empty call. */
bool nb_learn_call_parse(nb_learn_call *call, const nb_buffer *frames, nb_error *err);
void nb_learn_call_free(nb_learn_call *call);

/* The state that it reads, as "STATE" or "JOB/STATE"; or NULL. */
const char *nb_learn_call_state(const nb_learn_call *call);

void nb_answer_add_sequence(nb_buffer *answer, Nibble__V1__Sequence *sequence);
void nb_answer_add_result(nb_buffer *answer, int32_t step, double loss, double gradient_norm);
