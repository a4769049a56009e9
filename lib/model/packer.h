/* Fills shards with weights, a piece of a tensor at a time, on all threads. */
#pragma once

#include "model/formats/safetensors.h"
#include "model/shard_format.h"

typedef struct {
    nb_slot slot;
    const nb_stored_tensor *tensor; /* already checked against the slot; NULL for random values */
    nb_weight_format source_format; /* F32, BF16 or F16 */
    nb_weight_format packed_format; /* the same, or NF4 */
} nb_weight_plan;

typedef struct {
    int32_t index;
    int weight_count;
    nb_weight_plan weights[NB_MAX_SHARD_WEIGHTS];
} nb_shard_plan;

size_t nb_planned_size_bytes(const nb_shard_plan *plan);

/* Sets shards[shard_count], and shows progress. The caller frees their bytes, after a failure too.
 */
bool nb_pack_shards(nb_shard *shards, const nb_shard_plan *plans, int32_t shard_count,
                    int thread_count, nb_error *err);
