/* Shares out the server's link and staging memory. Thread-safe. */
#pragma once

#include <stdint.h>

#include "rpc/transport/call.h"

typedef struct nb_traffic nb_traffic;

nb_traffic *nb_traffic_new(void);
void nb_traffic_free(nb_traffic *traffic); /* accepts NULL */

/* A step's transfers, the adapter out and the sums in, go between these two. */
void nb_traffic_begin_step_transfer(nb_traffic *traffic);
void nb_traffic_end_step_transfer(nb_traffic *traffic);
void nb_traffic_note_step_bytes(nb_traffic *traffic);
/* For a shard's stream, before each chunk: waits while a step's transfers are moving, but never so
 * long that a joining worker starves. */
void nb_traffic_give_way(nb_traffic *traffic);

/* A place in staging memory, which is also a step's transfer until it is received. */
typedef struct nb_upload nb_upload;

/* For a sum of this many values. If there is no room, it cancels uploads that have stalled, waits a
 * little for a change, and returns NULL for the caller to try again. */
nb_upload *nb_traffic_admit(nb_traffic *traffic, nb_call *call, int64_t value_count);
void nb_upload_note_bytes(nb_upload *upload);
/* Must come before the handler of its call returns. */
void nb_upload_note_end(nb_upload *upload);
void nb_upload_release(nb_upload *upload); /* accepts NULL */
