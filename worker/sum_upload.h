/* Streams a node's gradient sum on a thread of its own, each stage once backward is past it. */
#pragma once

#include "engine/node/node.h"
#include "worker/session.h"

typedef struct nb_sum_upload nb_sum_upload;

/* For a run that takes no further micro-batch. Borrows its arguments. */
nb_sum_upload *nb_sum_upload_start(nb_session *session, nb_node *node, const nb_workload *workload,
                                   Nibble__V1__ContributionHeader *header);

/* These two come after the run, and free the upload. */

/* Sends the losses that are wanted of `batches`, which are the trailer's micro-batches. Then adds
 * the length and checksum to the trailer and sends it, which lets the sum count. */
nb_outcome nb_sum_upload_finish(nb_sum_upload *upload, Nibble__V1__ContributionTrailer trailer,
                                nb_micro_batch *const *batches, nb_error *err);
void nb_sum_upload_abandon(nb_sum_upload *upload); /* accepts NULL */
