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
    Nibble__V1__Lora *message = nb_alloc(1, sizeof *message);
    nibble__v1__lora__init(message);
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

nb_adapter *nb_adapter_from_message(nb_model_config *config, ProtobufCBinaryData config_json,
                                    const Nibble__V1__Lora *lora, nb_error *err)
{
    const char *text = config_json.len ? (const char *)config_json.data : "";
    if (!nb_model_config_parse(config, text, config_json.len, "the server's config.json", err))
        return NULL;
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

void nb_welcome_message_make(nb_welcome_message *message, const nb_job_description *job,
                             const nb_buffer *config_json)
{
    Nibble__V1__Welcome *welcome = &message->welcome;
    nibble__v1__welcome__init(welcome);
    welcome->model_config = (ProtobufCBinaryData){config_json->size, (uint8_t *)config_json->data};
    welcome->lora = nb_lora_message(job->adapter, &job->config);
    welcome->seed = job->seed;
    welcome->max_micro_batch_tokens = (uint32_t)job->limits.token_count;
    welcome->max_example_tokens = (uint32_t)job->limits.example_length;
    welcome->max_forks = (uint32_t)job->limits.fork_count;
    welcome->n_shards = (size_t)nb_shard_count(&job->config);
    welcome->shards = message->shard_list;
    for (size_t i = 0; i < welcome->n_shards; i++) {
        message->shards[i] = nb_shard_message(&job->shards[i]);
        message->shard_list[i] = &message->shards[i];
    }
}

void nb_welcome_message_free(nb_welcome_message *message)
{
    nb_message_free(message->welcome.lora);
}

static bool read_limits(nb_micro_batch_limits *limits, const Nibble__V1__Welcome *welcome)
{
    uint32_t token_count = welcome->max_micro_batch_tokens, length = welcome->max_example_tokens;
    if (length < 1 || length > token_count || token_count > NB_MAX_MICRO_BATCH_TOKENS ||
        welcome->max_forks > NB_MAX_FORKS)
        return false;
    *limits =
        (nb_micro_batch_limits){(int32_t)token_count, (int32_t)length, (int32_t)welcome->max_forks};
    return true;
}

static bool read_shards(nb_job_description *job, const Nibble__V1__Welcome *welcome)
{
    if (welcome->n_shards != (size_t)nb_shard_count(&job->config))
        return false;
    for (size_t i = 0; i < welcome->n_shards; i++)
        if (!nb_shard_from_message(&job->shards[i], welcome->shards[i]))
            return false;
    return true;
}

bool nb_job_from_welcome(nb_job_description *job, const Nibble__V1__Welcome *welcome, nb_error *err)
{
    *job = (nb_job_description){.seed = welcome->seed};
    job->adapter = nb_adapter_from_message(&job->config, welcome->model_config, welcome->lora, err);
    if (!job->adapter)
        return false;
    if (read_limits(&job->limits, welcome) && read_shards(job, welcome))
        return true;
    nb_adapter_free(job->adapter);
    return fail_as_impossible(err);
}
