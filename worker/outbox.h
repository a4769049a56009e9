/* The sums that are still on their way while the devices go on to another job. A zeroed struct is
 * empty. For one thread. */
#pragma once

#include "worker/sum_upload.h"

typedef struct {
    nb_sum_upload *uploads[NB_MAX_UPLOADING_LEASES + 1]; /* the oldest first */
    size_t count;
} nb_outbox;

/* Takes ownership of a sealed upload. Then it must be settled. */
void nb_outbox_add(nb_outbox *outbox, nb_sum_upload *upload);
/* Drops those that have ended, and waits until no more than `kept_count` are left. */
nb_outcome nb_outbox_settle(nb_outbox *outbox, size_t kept_count, nb_error *err);
/* For how long, from then until now, one of them was on its way. */
double nb_outbox_busy_seconds(const nb_outbox *outbox, double since_seconds);
void nb_outbox_abandon(nb_outbox *outbox);
