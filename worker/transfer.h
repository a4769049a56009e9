/* The streams between a worker and its server. Whatever comes in is checked against its hash. */
#pragma once

#include "engine/node.h"
#include "model/shard_cache.h"
#include "worker/session.h"

/* Maps each of shards[count], of which only the hash and the size need to be set, from the cache.
 * Downloads those that the cache lacks. */
nb_outcome nb_fetch_shards(nb_session *session, nb_mapping *mappings, const nb_shard *shards,
                           int32_t count, const nb_shard_cache *cache, nb_error *err);

/* Sets *is_current to false if the step has ended meanwhile, which is no failure. */
nb_outcome nb_fetch_adapter(nb_session *session, float *values, int64_t value_count, nb_hash hash,
                            bool *is_current, nb_error *err);

/* Streams the node's sum of `value_count` values. Completes the trailer's length and checksum. */
nb_outcome nb_send_contribution(nb_session *session, nb_node *node, int64_t value_count,
                                Nibble__V1__ContributionHeader *header,
                                Nibble__V1__ContributionTrailer trailer, nb_error *err);
