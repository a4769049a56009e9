/* A learner's tokenizer and chat template, for its client. It gives the very tokens and masks that
 * a job with data would train on. Thread-safe. */
#pragma once

#include "rpc/messages/protocol.h"
#include "server/job/job.h"

typedef struct nb_codec nb_codec;

/* Borrows the job. For a model without a tokenizer it can tell only the end tokens. */
nb_codec *nb_codec_open(const nb_job *job, nb_error *err);
void nb_codec_free(nb_codec *codec); /* accepts NULL */

/* All at which the model stops. Borrowed. */
const nb_tokens *nb_codec_end_tokens(const nb_codec *codec);

/* Each gives a reply for nb_message_free, or NULL. */
Nibble__V1__EncodeReply *nb_codec_encode(const nb_codec *codec,
                                         const Nibble__V1__EncodeRequest *request, nb_error *err);
Nibble__V1__DecodeReply *nb_codec_decode(const nb_codec *codec,
                                         const Nibble__V1__DecodeRequest *request, nb_error *err);
