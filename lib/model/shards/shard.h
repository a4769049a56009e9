/* A shard is a run of packed weights that travels, is cached and is placed on a device as one block
 * of bytes. A model has one for each stage, and a shard's index is its stage. */
#pragma once

#include "base/hash.h"
#include "model/shards/slots.h"
#include "tensor/weight.h"

typedef struct nb_shard_file nb_shard_file;

/* A view; whoever made it owns the bytes, which are aligned to at least 16. */
typedef struct {
    const uint8_t *data;
    size_t size_bytes;
    nb_hash hash;        /* of all the bytes: the shard's name */
    nb_shard_file *file; /* in the cache, that they are mapped from; NULL if they are on the heap */
} nb_shard;

/* For its owner: frees or unmaps its bytes, if it has any. */
void nb_shard_release(nb_shard *shard);

/* Fails if the file of any shard has been written to, so that what was computed from them must not
 * count. Until then, reading them gives wrong bytes but does not crash. From one thread. */
bool nb_shards_check(const nb_shard *shards, int32_t count, nb_error *err);

/* Says that some of its bytes will not be read again soon. If they are a file's, they leave this
 * process's resident memory, and stay readable. */
void nb_shard_let_go(const nb_shard *shard, size_t offset, size_t size_bytes);

static inline int32_t nb_shard_count(const nb_model_config *config)
{
    return nb_head_stage(config) + 1;
}

/* By nb_norm_id, nb_constant_id and nb_module_id. Weights that the layer lacks are absent. */
typedef struct {
    nb_weight norms[NB_NORM_COUNT];
    nb_weight constants[NB_CONSTANT_COUNT];
    float output_scale; /* the value of NB_OUTPUT_SCALE, for the host to read; or 1 */
    nb_weight modules[NB_MODULE_COUNT];
    nb_weight biases[NB_MODULE_COUNT];
} nb_layer_weights;

typedef struct {
    nb_weight embedding;
    /* [V, layers * P], or absent. It can outweigh all the layers, so no device gets it: it ends the
     * embedding's shard, and points into the shard's own bytes. */
    nb_weight layer_input_table;
    nb_layer_weights layers[NB_MAX_LAYERS];
    nb_weight final_norm;
    nb_weight head; /* the embedding again if the two are tied */
} nb_model_weights;

/* How many bytes at the end of the embedding's shard are layer_input_table's, with its padding; 0
 * if there is none. What is left is a multiple of NB_SHARD_ALIGNMENT. The table's values are as
 * wide as the embedding's, so the shard's size tells whether that is 16 bits or 32. */
size_t nb_layer_input_table_bytes(const nb_model_config *config, size_t shard_bytes);

nb_weight *nb_weight_of_slot(nb_model_weights *weights, const nb_model_config *config,
                             const nb_slot *slot);

/* Sets the views of the weights in shard `index`, pointing into `placed`: the shard's own bytes or
 * a device's copy of them. Call it for each index in order. It trusts nothing in the shard: the
 * version, formats, shapes and extents are all checked against the config. */
bool nb_shard_view(nb_model_weights *weights, const nb_model_config *config, int32_t index,
                   const nb_shard *shard, const void *placed, nb_error *err);
