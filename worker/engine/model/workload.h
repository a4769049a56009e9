/* What a device is prepared for. It decides all the memory that the device will ever need. */
#pragma once

#include "kernels/kernels.h"
#include "model/adapter/adapter.h"
#include "model/shards/shard.h"
#include "tensor/prompts.h"

typedef enum { NB_TRAIN, NB_EVALUATE, NB_GENERATE } nb_purpose;

typedef struct {
    size_t of_shard[NB_MAX_STAGES];
} nb_base_sizes;

typedef struct {
    nb_purpose purpose;
    nb_model_config config;
    /* Both zeroed for no adapter. The table is that of these settings, and is borrowed. */
    nb_lora lora;
    nb_parameters parameters;
    /* For generating: the tokens fed in one pass, and the length of a whole text. */
    nb_micro_batch_limits limits;
    int32_t text_count; /* for generating: the texts that have a cache at once */
    uint64_t seed;      /* keys dropout */
    nb_base_sizes base_bytes;
    bool base_is_loaded; /* into this process's memory, which is then no longer counted as free */
} nb_workload;

/* Sets the purpose to NB_GENERATE, and the limits. */
void nb_workload_for_sampling(nb_workload *workload, nb_sampling_limits limits);
/* About how often a pulse beats for a micro-batch of prompts: less often if all end early, and a
 * little more often if some begin alike. */
int64_t nb_sampling_beat_count(const nb_model_config *config, const nb_micro_batch *batch,
                               const nb_sampling *sampling);

/* For base_bytes. It reads only the shards' sizes. */
static inline nb_base_sizes nb_base_bytes(const nb_model_config *config, const nb_shard *shards)
{
    nb_base_sizes sizes = {0};
    for (int32_t i = 0; i < nb_shard_count(config); i++)
        sizes.of_shard[i] = shards[i].size_bytes;
    return sizes;
}

/* The stage's part of the adapter's values. */
static inline nb_span nb_span_of(const nb_workload *workload, int32_t stage)
{
    return nb_stage_span(&workload->parameters, stage);
}

/* With the tokens that the adapter adds. */
static inline int32_t nb_vocab_size(const nb_workload *workload)
{
    return nb_lora_vocab_size(&workload->lora, &workload->config);
}

static inline bool nb_trains_head(const nb_workload *workload)
{
    return nb_lora_changes_head(&workload->lora, &workload->config);
}

/* Of all that decides its memory and the shapes of its kernels, among workloads on one base. */
nb_hash nb_workload_shape(const nb_workload *workload);

/* The most predictions that reach the head at a time. */
int64_t nb_loss_chunk_rows(const nb_workload *workload, const nb_kernels *kernels);

static inline bool nb_is_adapted(const nb_workload *workload, int32_t layer, nb_module_id module)
{
    return nb_find_parameter(&workload->parameters, nb_layer_stage(layer), module, NB_LORA_A);
}

/* Zeros if the layer lacks that linear. */
nb_linear_sizes nb_linear_sizes_of(const nb_workload *workload, int32_t layer,
                                   nb_layer_linear linear);
