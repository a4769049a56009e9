/* A worker's gradient sum, staged as it was packed until it is known to be whole. */
#pragma once

#include "rpc/messages/protocol.h"
#include "server/transfer/traffic.h"
#include "text/batching/batcher.h"

typedef struct nb_contribution nb_contribution;

/* An empty one, for an adapter of this many values and at most this many targets' losses. It
 * releases the upload, which may be NULL, when it is freed. */
nb_contribution *nb_contribution_new(int64_t value_count, int64_t max_loss_count,
                                     nb_upload *upload);
void nb_contribution_free(nb_contribution *contribution); /* accepts NULL */

/* Takes ownership of the next part after the header, which must come from nb_call_receive.
 * Anything but NB_RPC_OK makes the contribution useless. */
nb_rpc_code nb_contribution_stage(nb_contribution *contribution, Nibble__V1__ContributionPart *part,
                                  nb_error *err);

/* NULL until the contribution is whole: each value covered once, with the stated checksum. */
const Nibble__V1__ContributionTrailer *nb_contribution_trailer(const nb_contribution *contribution);

/* Of a whole contribution's losses and gradient, in whatever order its chunks came. */
nb_hash nb_contribution_digest(const nb_contribution *contribution);

/* Adds a whole contribution to sum[value_count]. False on overflow, which spoils the sum. */
bool nb_contribution_add_to(const nb_contribution *contribution, int64_t *sum, int thread_count);

/* Fails unless a whole contribution has just the losses that its micro-batches of this batch want,
 * all finite and in keeping with its sum. */
bool nb_contribution_check_losses(const nb_contribution *contribution, const nb_batch *batch,
                                  nb_error *err);
/* For one that has passed that and counts: fills in those micro-batches' losses or draws. */
void nb_contribution_deliver_losses(const nb_contribution *contribution, const nb_batch *batch);
