#include "server/api/learn_call.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "rpc/messages/message.h"

void nb_frame_append(nb_buffer *frames, const ProtobufCMessage *message)
{
    uint32_t size_bytes = (uint32_t)protobuf_c_message_get_packed_size(message);
    nb_buffer_append(frames, &size_bytes, sizeof size_bytes);
    protobuf_c_message_pack(message, nb_buffer_extend(frames, size_bytes));
}

void *nb_frame_next(const nb_buffer *frames, size_t *offset, const ProtobufCMessageDescriptor *type)
{
    uint32_t size_bytes;
    if (frames->size - *offset < sizeof size_bytes)
        return NULL;
    memcpy(&size_bytes, frames->data + *offset, sizeof size_bytes);
    size_t start = *offset + sizeof size_bytes;
    void *message = size_bytes <= frames->size - start
                        ? nb_message_parse(type, (const uint8_t *)frames->data + start, size_bytes)
                        : NULL;
    if (message)
        *offset = start + size_bytes;
    return message;
}

bool nb_learn_call_add(nb_learn_call *call, const Nibble__V1__LearnPart *part, nb_error *err)
{
    if (part->part_case !=
        (call->header ? NIBBLE__V1__LEARN_PART__PART_DATUM : NIBBLE__V1__LEARN_PART__PART_HEADER))
        return nb_fail(err, "a call is a header, then any data, and then its end");
    nb_frame_append(&call->frames, &part->base);
    if (!call->header) {
        call->header = nb_message_copy(&part->header->base);
        return true;
    }
    call->token_count += (int64_t)part->datum->n_tokens;
    if (call->datum_count == NB_MAX_CALL_DATA || call->token_count > NB_MAX_CALL_TOKENS ||
        call->frames.size > NB_MAX_CALL_BYTES)
        return nb_fail(err,
                       "a call has at most %d data, of %d tokens in all; split it into several",
                       NB_MAX_CALL_DATA, NB_MAX_CALL_TOKENS);
    call->data = nb_realloc(call->data, (size_t)call->datum_count + 1, sizeof(Nibble__V1__Datum *));
    call->data[call->datum_count++] = nb_message_copy(&part->datum->base);
    return true;
}

bool nb_learn_call_parse(nb_learn_call *call, const nb_buffer *frames, nb_error *err)
{
    size_t offset = 0;
    bool ok = true;
    for (Nibble__V1__LearnPart *part;
         ok && (part = nb_frame_next(frames, &offset, &nibble__v1__learn_part__descriptor));) {
        ok = nb_learn_call_add(call, part, err);
        nb_message_free(part);
    }
    return ok && ((call->header && offset == frames->size) || nb_fail(err, "it is cut short"));
}

void nb_learn_call_free(nb_learn_call *call)
{
    for (int32_t i = 0; i < call->datum_count; i++)
        nb_message_free(call->data[i]);
    free(call->data);
    nb_message_free(call->header);
    nb_buffer_free(&call->frames);
    *call = (nb_learn_call){0};
}

const char *nb_learn_call_state(const nb_learn_call *call)
{
    const Nibble__V1__LearnHeader *header = call->header;
    const Nibble__V1__Weights *weights = NULL;
    if (header->call_case == NIBBLE__V1__LEARN_HEADER__CALL_LOAD_STATE)
        return header->load_state->state;
    if (header->call_case == NIBBLE__V1__LEARN_HEADER__CALL_FORWARD)
        weights = header->forward->weights;
    if (header->call_case == NIBBLE__V1__LEARN_HEADER__CALL_SAMPLE)
        weights = header->sample->weights;
    return weights && *weights->state ? weights->state : NULL;
}

void nb_answer_add_sequence(nb_buffer *answer, Nibble__V1__Sequence *sequence)
{
    Nibble__V1__LearnReply reply = NIBBLE__V1__LEARN_REPLY__INIT;
    reply.part_case = NIBBLE__V1__LEARN_REPLY__PART_SEQUENCE;
    reply.sequence = sequence;
    nb_frame_append(answer, &reply.base);
}

void nb_answer_add_result(nb_buffer *answer, int32_t step, double loss, double gradient_norm)
{
    Nibble__V1__LearnResult result = NIBBLE__V1__LEARN_RESULT__INIT;
    result.step = (uint32_t)step;
    result.loss = loss;
    result.gradient_norm = gradient_norm;
    Nibble__V1__LearnReply reply = NIBBLE__V1__LEARN_REPLY__INIT;
    reply.part_case = NIBBLE__V1__LEARN_REPLY__PART_RESULT;
    reply.result = &result;
    nb_frame_append(answer, &reply.base);
}
