/* The model on one device: its weights, its adapter, its memory and its running gradient sum.
 * Every function waits for the device before it returns. Not thread-safe. */
#pragma once

#include "engine/link.h"
#include "engine/memory_budget.h"
#include "model/shard.h"

typedef struct nb_replica nb_replica;

/* Allocates all that the workload will need on device `index`, but for the base. It fails, with the
 * figures, if that and the base would not fit. Borrows both structs. */
nb_replica *nb_replica_open(const nb_backend *backend, int index, const nb_workload *workload,
                            nb_error *err);
void nb_replica_free(nb_replica *replica); /* accepts NULL */

nb_link_end nb_replica_link_end(const nb_replica *replica);
nb_memory_use nb_replica_memory_use(const nb_replica *replica);

/* Once for each shard, in order, before any pass. Borrows `placed`, this device's copy of it. */
bool nb_replica_add_shard(nb_replica *replica, int32_t index, const nb_shard *shard,
                          const void *placed, nb_error *err);
bool nb_replica_set_adapter(nb_replica *replica, const float *values, nb_error *err);

typedef struct {
    int64_t loss_sum; /* over the targets, in units of 1 / NB_LOSS_SCALE */
    /* Static text if the numbers went wrong, which also spoils the gradient sum; else NULL. */
    const char *fault;
} nb_pass_result;

/* Computes a micro-batch's loss and, when training, adds its gradient to the sum. False means that
 * the device failed. */
bool nb_replica_run(nb_replica *replica, nb_pass_result *result, const nb_micro_batch *batch,
                    const nb_step *step, nb_error *err);

bool nb_replica_clear_sum(nb_replica *replica, nb_error *err);
/* In device memory: int64 [adapter values]. */
int64_t *nb_replica_sum(const nb_replica *replica);
bool nb_replica_read_sum(nb_replica *replica, int64_t *values, nb_span span, nb_error *err);

/* When generating: feeds the tokens from position `first` on, the earlier ones being in the KV
 * cache, and gives logits[vocab_size] for the next. */
bool nb_replica_predict(nb_replica *replica, float *logits, const int32_t *tokens, int32_t first,
                        int32_t count, nb_error *err);
