/* The streams between a worker and its server. Whatever comes in is checked against its hash. */
#pragma once

#include "base/file.h"
#include "engine/node.h"
#include "rpc/client.h"
#include "rpc/protocol.h"
#include "worker/outcome.h"

/* Maps each of shards[count], of which only the hash and the size need to be set, from the cache.
 * Downloads those that the cache lacks. */
nb_outcome nb_fetch_shards(nb_client *client, nb_mapping *mappings, const nb_shard *shards,
                           int32_t count, const char *cache_dir, nb_error *err);

nb_outcome nb_fetch_adapter(nb_client *client, float *values, int64_t value_count, nb_hash hash,
                            nb_error *err);

/* Streams the node's sum of `value_count` values. Completes the trailer's length and checksum. */
nb_outcome nb_send_contribution(nb_client *client, nb_node *node, int64_t value_count,
                                Nibble__V1__ContributionHeader *header,
                                Nibble__V1__ContributionTrailer trailer, nb_error *err);
