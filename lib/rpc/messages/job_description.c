#include "rpc/messages/job_description.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "model/config_reader.h"
#include "rpc/messages/message.h"
#include "tensor/forest.h"

static bool fail_as_impossible(nb_error *err)
{
    return nb_fail(err,
                   "the server described an impossible job; run one version of nibble everywhere");
}

/* -- The adapter -- */

static uint32_t *copy_tokens(size_t *count, const nb_trained_tokens *tokens)
{
    *count = (size_t)tokens->count;
    return *count
               ? memcpy(nb_alloc(*count, sizeof(uint32_t)), tokens->ids, *count * sizeof(uint32_t))
               : NULL;
}

static bool read_tokens(nb_trained_tokens *tokens, const uint32_t *ids, size_t count,
                        const nb_model_config *config)
{
    for (size_t i = 0; i < count; i++)
        if (ids[i] >= (uint32_t)config->vocab_size + NB_MAX_TRAINED_TOKENS ||
            !nb_add_trained_token(tokens, (int32_t)ids[i]))
            return false;
    return (size_t)tokens->count == count;
}

Nibble__V1__Lora *nb_lora_message(const nb_adapter *adapter, const nb_model_config *config)
{
    const nb_lora *lora = &adapter->lora;
    Nibble__V1__Lora *message = nb_message_alloc(&nibble__v1__lora__descriptor);
    message->rank = (uint32_t)lora->rank;
    message->alpha = lora->alpha;
    message->use_rslora = lora->use_rslora;
    message->dropout = lora->dropout;
    message->use_dora = lora->use_dora;
    message->embedding_tokens = copy_tokens(&message->n_embedding_tokens, &lora->embedding_tokens);
    message->head_tokens = copy_tokens(&message->n_head_tokens, &lora->head_tokens);

    json_t *targets = nb_lora_list_targets(lora, config);
    message->n_modules = json_array_size(targets);
    message->modules = nb_alloc(message->n_modules, sizeof(char *));
    for (size_t i = 0; i < message->n_modules; i++)
        message->modules[i] = nb_strdup(json_string_value(json_array_get(targets, i)));
    json_decref(targets);

    nb_hash *hash = nb_alloc(1, sizeof *hash);
    *hash = nb_parameters_hash(&adapter->parameters);
    message->parameters_hash = nb_hash_field(hash);
    return message;
}

static bool read_lora(nb_lora *lora, const Nibble__V1__Lora *message, const nb_model_config *config)
{
    if (!message || message->rank < 1 || message->rank > NB_MAX_RANK || !isfinite(message->alpha) ||
        !(message->dropout >= 0 && message->dropout < 1) || message->n_modules < 1 ||
        message->n_modules > (size_t)config->layer_count * NB_MODULE_COUNT)
        return false;
    *lora = (nb_lora){
        .rank = (int32_t)message->rank,
        .alpha = message->alpha,
        .use_rslora = message->use_rslora,
        .use_dora = message->use_dora,
        .dropout = message->dropout,
    };
    for (size_t i = 0; i < message->n_modules; i++)
        if (!nb_lora_add_target(lora, config, message->modules[i]))
            return false;
    return read_tokens(&lora->embedding_tokens, message->embedding_tokens,
                       message->n_embedding_tokens, config) &&
           read_tokens(&lora->head_tokens, message->head_tokens, message->n_head_tokens, config);
}

bool nb_config_from_message(nb_model_config *config, ProtobufCBinaryData config_json, nb_error *err)
{
    const char *text = config_json.len ? (const char *)config_json.data : "";
    return nb_model_config_parse(config, text, config_json.len, "the server's config.json", err);
}

nb_adapter *nb_adapter_from_message(const nb_model_config *config, const Nibble__V1__Lora *lora,
                                    nb_error *err)
{
    nb_lora settings;
    if (!read_lora(&settings, lora, config)) {
        fail_as_impossible(err);
        return NULL;
    }
    nb_adapter *adapter = nb_adapter_zeroed(&settings, config, err);
    if (!adapter ||
        nb_field_is_hash(lora->parameters_hash, nb_parameters_hash(&adapter->parameters)))
        return adapter;
    nb_fail(err,
            "the server lays the adapter out in another way; run one version of nibble everywhere");
    nb_adapter_free(adapter);
    return NULL;
}

/* -- Shards -- */

Nibble__V1__Shard nb_shard_message(const nb_shard *shard)
{
    Nibble__V1__Shard message = NIBBLE__V1__SHARD__INIT;
    message.hash = nb_hash_field(&shard->hash);
    message.size_bytes = shard->size_bytes;
    return message;
}

bool nb_shard_from_message(nb_shard *shard, const Nibble__V1__Shard *message)
{
    *shard = (nb_shard){.size_bytes = message->size_bytes};
    return nb_hash_from_field(&shard->hash, message->hash);
}

/* -- The welcome -- */

void nb_welcome_message_make(nb_welcome_message *message, const nb_shard *shards,
                             int32_t shard_count, const nb_buffer *config_json)
{
    Nibble__V1__Welcome *welcome = &message->welcome;
    nibble__v1__welcome__init(welcome);
    welcome->model_config = (ProtobufCBinaryData){config_json->size, (uint8_t *)config_json->data};
    welcome->n_shards = (size_t)shard_count;
    welcome->shards = message->shard_list;
    for (size_t i = 0; i < welcome->n_shards; i++) {
        message->shards[i] = nb_shard_message(&shards[i]);
        message->shard_list[i] = &message->shards[i];
    }
}

bool nb_base_from_welcome(nb_model_config *config, nb_shard *shards,
                          const Nibble__V1__Welcome *welcome, nb_error *err)
{
    if (!nb_config_from_message(config, welcome->model_config, err))
        return false;
    bool ok = welcome->n_shards == (size_t)nb_shard_count(config);
    for (size_t i = 0; ok && i < welcome->n_shards; i++)
        ok = nb_shard_from_message(&shards[i], welcome->shards[i]);
    return ok || fail_as_impossible(err);
}

/* -- A job -- */

Nibble__V1__Job *nb_job_message(const nb_job_description *job, const nb_model_config *config)
{
    Nibble__V1__Job *message = nb_message_alloc(&nibble__v1__job__descriptor);
    message->id = job->id;
    message->lora = nb_lora_message(job->adapter, config);
    message->seed = job->seed;
    message->max_micro_batch_tokens = (uint32_t)job->limits.token_count;
    message->max_example_tokens = (uint32_t)job->limits.example_length;
    message->max_forks = (uint32_t)job->limits.fork_count;
    return message;
}

bool nb_job_from_message(nb_job_description *job, const Nibble__V1__Job *message,
                         const nb_model_config *config, nb_error *err)
{
    uint32_t token_count = message->max_micro_batch_tokens, length = message->max_example_tokens;
    if (!message->id || length < 1 || length > token_count ||
        token_count > NB_MAX_MICRO_BATCH_TOKENS || message->max_forks > NB_MAX_FORKS)
        return fail_as_impossible(err);
    *job = (nb_job_description){
        .id = message->id,
        .adapter = nb_adapter_from_message(config, message->lora, err),
        .seed = message->seed,
        .limits = {(int32_t)token_count, (int32_t)length, (int32_t)message->max_forks},
    };
    return job->adapter != NULL;
}
