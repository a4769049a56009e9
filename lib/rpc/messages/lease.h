/* A LeaseReply, as the server writes it and as a worker reads it. The readers trust nothing. */
#pragma once

#include "rpc/messages/protocol.h"
#include "tensor/dpo.h"
#include "tensor/policy_loss.h"
#include "tensor/prompts.h"
#include "tensor/work.h"

/* The hashes by which a step's adapter can be fetched. */
typedef struct {
    nb_hash hash;
    bool has_bf16;
    nb_hash bf16_hash;
} nb_adapter_offer;

/* What a client's call adds to a step. All zeros for a job's own steps. */
typedef struct {
    bool is_summed;
    nb_policy_loss policy; /* counts only if a micro-batch has the sampler's log-probabilities */
    nb_sampling sampling;
    int32_t max_examples, max_prompt_tokens; /* in a micro-batch to sample */
} nb_call_terms;

nb_sampling_limits nb_sampling_limits_of(const nb_call_terms *terms);

/* The losses or draws that a micro-batch asks for, as they travel. Borrowed. */
typedef struct {
    void *bytes;
    size_t size_bytes;
} nb_results;

nb_results nb_results_of(const nb_micro_batch *batch);
/* The tokens by which its work and its progress are measured. */
int32_t nb_work_token_count(const nb_micro_batch *batch);

/* These two are false for what is out of range. */
bool nb_policy_loss_from_message(nb_policy_loss *policy, const Nibble__V1__PolicyLoss *message);
bool nb_sampling_from_message(nb_sampling *sampling, const Nibble__V1__Sampling *message);

/* A micro-batch on its way to a worker, with all that the worker must know of its step. */
typedef struct {
    uint64_t job, lease;
    uint32_t index;
    nb_micro_batch micro_batch; /* owned; zeroed for no grant */
    int32_t step;
    nb_work_kind work;
    nb_adapter_offer adapter;
    int64_t target_count;
    int32_t micro_batch_count;
    nb_dpo_step dpo; /* counts only if the micro-batch has reference losses */
    nb_call_terms terms;
    int32_t prediction_count; /* of the micro-batch; only the reader sets it */
} nb_grant;

/* A reply and what it points to. */
typedef struct {
    Nibble__V1__LeaseReply reply;
    Nibble__V1__MicroBatch micro_batch;
    Nibble__V1__Step step;
    Nibble__V1__Dpo dpo;
    Nibble__V1__PolicyLoss policy;
    Nibble__V1__Sampling sampling;
} nb_grant_message;

/* Borrows the grant. Without a micro-batch, it makes a refusal. */
void nb_grant_message_make(nb_grant_message *message, const nb_grant *grant);
/* For a reply that is no refusal. It copies the micro-batch, having checked its numbers and
 * everything that a kernel will use as an index. */
bool nb_grant_from_message(nb_grant *grant, const Nibble__V1__LeaseReply *reply,
                           nb_micro_batch_limits limits, int32_t vocab_size, nb_error *err);

/* Borrows the offer. */
Nibble__V1__NextTurn nb_next_turn_message(uint64_t job, const nb_adapter_offer *adapter);
bool nb_adapter_offer_from_fields(nb_adapter_offer *adapter, ProtobufCBinaryData hash,
                                  ProtobufCBinaryData bf16_hash);

/* Returns false. */
bool nb_fail_as_malformed_lease(nb_error *err);
