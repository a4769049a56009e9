/* How a server describes its base and its jobs, and how that is read. The readers trust nothing. */
#pragma once

#include "base/buffer.h"
#include "model/adapter/adapter.h"
#include "model/shards/shard.h"
#include "rpc/messages/protocol.h"
#include "tensor/micro_batch.h"

/* Free it with nb_message_free. */
Nibble__V1__Lora *nb_lora_message(const nb_adapter *adapter, const nb_model_config *config);
bool nb_config_from_message(nb_model_config *config, ProtobufCBinaryData config_json,
                            nb_error *err);
/* A zeroed adapter with the server's table of parameters. */
nb_adapter *nb_adapter_from_message(const nb_model_config *config, const Nibble__V1__Lora *lora,
                                    nb_error *err);

/* Borrows the shard's hash. */
Nibble__V1__Shard nb_shard_message(const nb_shard *shard);
/* Sets only the size and the hash. False if it is malformed. */
bool nb_shard_from_message(nb_shard *shard, const Nibble__V1__Shard *message);

/* A Welcome and what it points to. */
typedef struct {
    Nibble__V1__Welcome welcome;
    Nibble__V1__Shard shards[NB_MAX_STAGES], *shard_list[NB_MAX_STAGES];
} nb_welcome_message;

/* Describes the base. Borrows the shards and the config's text. The caller sets the rest. */
void nb_welcome_message_make(nb_welcome_message *message, const nb_shard *shards,
                             int32_t shard_count, const nb_buffer *config_json);
/* Sets the size and the hash of each of shards[nb_shard_count]. */
bool nb_base_from_welcome(nb_model_config *config, nb_shard *shards,
                          const Nibble__V1__Welcome *welcome, nb_error *err);

typedef struct {
    uint64_t id;
    nb_adapter *adapter;
    uint64_t seed;
    nb_micro_batch_limits limits;
} nb_job_description;

/* Free it with nb_message_free. */
Nibble__V1__Job *nb_job_message(const nb_job_description *job, const nb_model_config *config);
/* On success the caller owns job->adapter, which is zeroed. */
bool nb_job_from_message(nb_job_description *job, const Nibble__V1__Job *message,
                         const nb_model_config *config, nb_error *err);
