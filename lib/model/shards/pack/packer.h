/* Carries out a plan, a piece of a tensor at a time, on all threads. The bytes do not depend on the
 * thread count. A value that is not finite is refused by its tensor's name. */
#pragma once

#include "model/shards/pack/plan.h"

/* Makes shard `index` on the heap, and shows the whole model's progress. The caller frees its data,
 * and clears the progress bar. */
bool nb_pack_shard(nb_shard *shard, const nb_model_plan *plan, int32_t index, int thread_count,
                   nb_error *err);
/* Takes a shard's bytes in order. */
typedef bool nb_shard_sink(void *context, const void *bytes, size_t size_bytes, nb_error *err);
/* Gives the bytes of the embedding's shard a piece at a time, and never holds them all. */
bool nb_stream_embedding_shard(const nb_model_plan *plan, nb_shard_sink *sink, void *context,
                               nb_error *err);

/* Packs one weight alone. Returns the memory that *weight views, which the caller frees. */
void *nb_pack_weight(nb_weight *weight, const nb_weight_plan *plan, int thread_count,
                     nb_error *err);
