/* Hands in a lease. One thread packs the node's sum, each stage once backward is past it, and
 * another sends what is packed. So the devices are free as soon as the sum is on the host. */
#pragma once

#include "engine/node/node.h"
#include "worker/session.h"

typedef struct nb_sum_upload nb_sum_upload;

/* For a run that takes no further micro-batch. Copies the header, and borrows the node and the
 * workload until it is sealed. */
nb_sum_upload *nb_sum_upload_start(nb_session *session, nb_node *node, const nb_workload *workload,
                                   const Nibble__V1__ContributionHeader *header);

/* After the run: waits for the packing. Then it adds what is wanted of `batches`, which are the
 * trailer's micro-batches, and the trailer with its length and checksum, which lets the sum count.
 * False if a device has failed. */
bool nb_sum_upload_seal(nb_sum_upload *upload, Nibble__V1__ContributionTrailer trailer,
                        nb_micro_batch *const *batches, nb_error *err);

/* Nobody waits for it from now on, so if it fails it cancels the session's calls. */
void nb_sum_upload_leave_behind(nb_sum_upload *upload);
uint64_t nb_sum_upload_lease(const nb_sum_upload *upload);
/* When it ended, or 0 if it is still on its way. */
double nb_sum_upload_end_seconds(nb_sum_upload *upload);

/* These two free it. The first waits until one that is sealed has arrived. */
nb_outcome nb_sum_upload_finish(nb_sum_upload *upload, nb_error *err);
void nb_sum_upload_abandon(nb_sum_upload *upload); /* accepts NULL */
