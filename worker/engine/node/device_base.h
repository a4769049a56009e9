/* The frozen weights as one device sees them: where each lies, and how those that it does not hold
 * get there in time. Each shard comes in one of three ways, in order, before any pass. */
#pragma once

#include "engine/memory/layer_window.h"
#include "engine/model/pass.h"

typedef struct nb_device_base nb_device_base;

/* Borrows the device, and the pass, which needs no micro-batch. */
nb_device_base *nb_device_base_new(const nb_pass *pass, nb_device *device);
void nb_device_base_free(nb_device_base *base); /* accepts NULL */

/* The views, which are filled in as the shards come. */
const nb_model_weights *nb_device_base_weights(const nb_device_base *base);

/* -- Placing it -- */

/* Borrows `placed`, this device's copy of the shard. A table of layer inputs is no part of that
 * copy, and is borrowed from the shard. */
bool nb_device_base_add_shard(nb_device_base *base, int32_t index, const nb_shard *shard,
                              const void *placed, nb_error *err);
/* For the first shard, whose bytes it borrows. Each pass uploads just its own tokens' rows. */
bool nb_device_base_embed_on_host(nb_device_base *base, const nb_shard *shard, nb_error *err);
/* For all the layers' shards, which each pass fetches from the borrowed store. */
bool nb_device_base_stream_layers(nb_device_base *base, const nb_layer_store *store,
                                  const nb_shard *layers, nb_error *err);
/* After that: fails unless a fetch of the layer brings every byte of its shard. */
bool nb_device_base_check_layer(nb_device_base *base, int32_t layer, const nb_shard *shard,
                                nb_error *err);
/* Once all shards have come, and before any adapter does; and again in a new plan of memory. It
 * waits for the device. */
bool nb_device_base_prepare(nb_device_base *base, nb_error *err);

/* The memory that depends on the pass's workload, before and after that changes. */
void nb_device_base_release(nb_device_base *base);
bool nb_device_base_allocate(nb_device_base *base, nb_error *err);

/* -- During a pass -- */

/* Gets the tokens' embeddings to the device, and returns the input that picks them from the table
 * there. */
nb_tensor nb_device_base_show_tokens(nb_device_base *base, const int32_t *tokens, int32_t count);
/* The work that is enqueued next may read the layer's weights. `next` is likely to follow. */
void nb_device_base_show_layer(nb_device_base *base, int32_t layer, int32_t next);
/* Waits for the fetches. If one failed, whatever was computed is nonsense. */
bool nb_device_base_synchronize(nb_device_base *base, nb_error *err);
