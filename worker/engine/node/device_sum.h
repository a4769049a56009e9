/* One device's running sum of gradients. A stage's part can be read, on a stream of its own and by
 * another thread, while a pass still works on the stages below. */
#pragma once

#include "engine/backend/link.h"
#include "engine/model/pass.h"

typedef struct nb_device_sum nb_device_sum;

/* Borrows the device, and the pass, which needs no micro-batch. */
nb_device_sum *nb_device_sum_open(const nb_pass *pass, nb_device *device, nb_error *err);
void nb_device_sum_free(nb_device_sum *sum); /* accepts NULL */

/* -- For the thread that computes -- */

/* With the fault that an overflow sets. */
void nb_device_sum_clear(nb_device_sum *sum);
/* The work that has been enqueued so far completes a micro-batch's share of the stage's part. */
void nb_device_sum_mark(nb_device_sum *sum, int32_t stage);

/* -- For the thread that reads -- */

/* With the stream that reads. */
nb_link_end nb_device_sum_link_end(const nb_device_sum *sum);
/* Waits until the device has reached the stage's latest mark. */
bool nb_device_sum_await(nb_device_sum *sum, int32_t stage, nb_error *err);
/* In device memory, one row of int64: the parts of these stages, with zeros between them. */
nb_tensor nb_device_sum_stages(const nb_device_sum *sum, int32_t first_stage, int32_t end_stage);
bool nb_device_sum_read(nb_device_sum *sum, int64_t *values, nb_span span, nb_error *err);
