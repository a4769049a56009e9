/* A LeaseReply, as the server writes it and as a worker reads it. The readers trust nothing. */
#pragma once

#include "rpc/messages/protocol.h"
#include "tensor/dpo.h"
#include "tensor/work.h"

/* A micro-batch on its way to a worker, with all that the worker must know of its step. */
typedef struct {
    uint64_t lease;
    uint32_t index;
    nb_micro_batch micro_batch; /* owned; zeroed for no grant */
    int32_t step;
    nb_work_kind work;
    nb_hash adapter_hash;
    bool has_bf16;
    nb_hash bf16_hash;
    int64_t target_count;
    int32_t micro_batch_count;
    nb_dpo_step dpo;          /* counts only if the micro-batch has reference losses */
    int32_t prediction_count; /* of the micro-batch; only the reader sets it */
} nb_grant;

/* A reply and what it points to. */
typedef struct {
    Nibble__V1__LeaseReply reply;
    Nibble__V1__MicroBatch micro_batch;
    Nibble__V1__Step step;
    Nibble__V1__Dpo dpo;
} nb_grant_message;

/* Borrows the grant. Without a micro-batch, it makes a refusal. */
void nb_grant_message_make(nb_grant_message *message, const nb_grant *grant);
/* For a reply that is no refusal. It copies the micro-batch, having checked its numbers and
 * everything that a kernel will use as an index. */
bool nb_grant_from_message(nb_grant *grant, const Nibble__V1__LeaseReply *reply,
                           nb_micro_batch_limits limits, int32_t vocab_size, nb_error *err);

/* Returns false. */
bool nb_fail_as_malformed_lease(nb_error *err);
