/* All the devices of one process, working as one: they share out micro-batches and give one sum. */
#pragma once

#include "engine/backend.h"
#include "engine/memory_budget.h"
#include "engine/workload.h"
#include "model/shard.h"

typedef struct nb_node nb_node;

/* Allocates for the workload's worst micro-batch, so that nothing runs out later. GPUs must
 * then pass the self-check at the workload's widths. */
nb_node *nb_node_open(const nb_backend *backend, const nb_workload *workload, nb_error *err);
void nb_node_free(nb_node *node); /* accepts NULL */

/* Of the device that holds the most. */
nb_memory_use nb_node_memory_use(const nb_node *node);

/* Once, before any run. Borrows the bytes of shards[nb_shard_count] until the node is freed. */
bool nb_node_place_base(nb_node *node, const nb_shard *shards, nb_error *err);
bool nb_node_set_adapter(nb_node *node, const float *values, nb_error *err);

/* Gives a free device its next micro-batch and that one's index in the step; or NULL, after which
 * it is not asked again. The node borrows the batch until the run ends. One call at a time. */
typedef const nb_micro_batch *nb_micro_batch_source(void *context, int32_t *index);

typedef struct {
    int64_t loss_sum;  /* in units of 1 / NB_LOSS_SCALE */
    const char *fault; /* static text if a micro-batch's numbers went wrong, else NULL */
    int32_t faulty_index;
} nb_run_result;

/* Starts a new sum, and computes micro-batches until the source has no more or one is faulty.
 * False means that a device failed. */
bool nb_node_run(nb_node *node, nb_run_result *result, const nb_step *step,
                 nb_micro_batch_source *source, void *context, nb_error *err);

/* values[span.count] = part of the last run's gradient sum, over all devices. If summing
 * between them fails, so does every later run and read. */
bool nb_node_read_sum(nb_node *node, int64_t *values, nb_span span, nb_error *err);

/* When generating, on the first device: feeds the tokens from position `first` on, the earlier ones
 * being in the KV cache, and gives logits[vocab_size] for the next. */
bool nb_node_predict(nb_node *node, float *logits, const int32_t *tokens, int32_t first,
                     int32_t count, nb_error *err);
