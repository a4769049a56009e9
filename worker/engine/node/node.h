/* All the devices of one process, working as one: they share out micro-batches and give one sum. */
#pragma once

#include "engine/backend/backend.h"
#include "engine/memory/memory_budget.h"
#include "engine/model/workload.h"
#include "engine/node/dispatcher.h"
#include "model/shards/shard.h"

typedef struct nb_node nb_node;

/* Settles the placement, and allocates for the workload's worst micro-batch, so that nothing runs
 * out later. GPUs must then pass the self-check at the workload's widths. Copies the workload,
 * whose table of parameters must last while the node is bound to it. Borrows the backend. */
nb_node *nb_node_open(const nb_backend *backend, const nb_workload *workload, nb_error *err);
/* The same, and says whether it failed for want of room, so that shorter examples might help. */
nb_node *nb_node_try_open(const nb_backend *backend, const nb_workload *workload, bool *lacks_room,
                          nb_error *err);
void nb_node_free(nb_node *node); /* accepts NULL */

/* Of the device that holds the most. */
nb_memory_use nb_node_memory_use(const nb_node *node);
/* Static text: "replicated", "sharded" or "offload". */
const char *nb_node_placement(const nb_node *node);

/* Once, before any run. Borrows the bytes of shards[nb_shard_count] until the node is freed. */
bool nb_node_place_base(nb_node *node, const nb_shard *shards, nb_error *err);
/* After that, between runs: turns the node to another workload on the same base, which stays where
 * it is. An adapter must then be set or fed. After a failure it can only be bound again or freed.
 */
bool nb_node_bind(nb_node *node, const nb_workload *workload, bool *lacks_room, nb_error *err);
bool nb_node_set_adapter(nb_node *node, const float *values, nb_error *err);

/* Starts a new sum, and computes micro-batches until the source has no more, one is faulty or the
 * run is cancelled. It fills the `losses` of those that have them. False means that a device
 * failed.
 *
 * NB_WORK_SAMPLE is for a workload of NB_GENERATE, and fills the `draws` that each micro-batch must
 * have. Its prompts must pass nb_check_prompts, but may outnumber the caches, and then take turns.
 *
 * With step->feed, each device uploads a stage's values just before it first uses them, and an idle
 * one does so too. So unless the run was cancelled, it leaves that adapter on every device, as
 * nb_node_set_adapter would. After a cancelled one the devices hold a mixture, and the next run
 * needs a feed, or nb_node_set_adapter before it. `await` is not called after this returns.
 *
 * A cancelled pulse stops the passes within a layer. It does not interrupt the source or `await`:
 * whoever cancels must make those return. */
bool nb_node_run(nb_node *node, nb_run_result *result, const nb_step *step,
                 nb_micro_batch_source *source, void *context, nb_error *err);

/* values[span.count] = part of the latest run's gradient sum, over all devices. Any span may be
 * read, in any order and again, by one thread at a time. No read may be under way when a run starts
 * or the node is freed.
 *
 * Reads may start during the run, on another thread, from the moment that the source decides to
 * return NULL. A read then blocks until every device has finished, in its last micro-batch, the
 * lowest stage that the span touches. It sums and copies on streams of its own while lower stages
 * are computed. So to send a sum as it is made, read nb_span_of each stage, whole or in
 * pieces, from the last stage to the first. The run does not wait for reads, nor they for its end.
 * A run that is cancelled, faulty or failed may end without ever getting NULL from the source.
 *
 * A read returns false as soon as the run is known to be cancelled, faulty or failed, and for a run
 * without a gradient. Faults come to light only as a micro-batch ends, so what was read counts only
 * once nb_node_run has returned true, with a result that is neither faulty nor cancelled. If a read
 * of such a run returns false, a device or the link has failed, and so will every later run. */
bool nb_node_read_sum(nb_node *node, int64_t *values, nb_span span, nb_error *err);
