/* The model on one device: it owns the memory and the stream that computes, and runs the passes.
 * Every function waits for the device before it returns. One thread at a time may use it, and one
 * more may read its sum. */
#pragma once

#include "engine/memory/planner.h"
#include "engine/node/device_base.h"
#include "engine/node/device_sum.h"
#include "engine/node/step.h"

typedef struct nb_replica nb_replica;

/* Allocates all that the workload will need on the device, but for the base. Borrows the table, the
 * device and the workload. */
nb_replica *nb_replica_open(const nb_kernels *kernels, nb_device *device,
                            const nb_workload *workload, const nb_memory_use *use, nb_error *err);
void nb_replica_free(nb_replica *replica); /* accepts NULL */

/* Around a change of the borrowed workload: frees all but the base, and allocates it for the new
 * one. The base must then be prepared again, and an adapter set. */
void nb_replica_release(nb_replica *replica);
bool nb_replica_allocate(nb_replica *replica, const nb_memory_use *use, nb_error *err);

/* Its parts, which last as long as it does. The base must be placed before any pass. */
nb_device_base *nb_replica_base(nb_replica *replica);
nb_device_sum *nb_replica_sum(nb_replica *replica);

bool nb_replica_set_adapter(nb_replica *replica, const float *values, nb_error *err);

/* -- A run: the micro-batches of one sum -- */

/* Called within nb_replica_run, when it computes a gradient. */
typedef struct {
    /* The device has finished the forward pass. */
    void (*on_backward)(void *context);
    /* The device has been given all its work for this stage's sum, and for those above. */
    void (*on_gradient)(void *context, int32_t stage);
    void *context;
} nb_replica_listener;

/* Clears the sum, if the step has a gradient. Borrows the step, which must have a pulse. */
bool nb_replica_begin_run(nb_replica *replica, const nb_step *step, nb_replica_listener listener,
                          nb_error *err);
/* Takes what no pass has taken of the step's feed, unless the pulse is cancelled. */
bool nb_replica_end_run(nb_replica *replica, nb_error *err);

typedef struct {
    int64_t loss_sum; /* over the targets, weighted, in units of 1 / NB_LOSS_SCALE */
    /* Static text if the numbers went wrong, which also spoils the gradient sum; else NULL. */
    const char *fault;
} nb_pass_result;

/* Computes a micro-batch's loss and, when training, adds its gradient to the sum. It fills
 * batch->losses unless that is NULL, or when sampling batch->draws. False means that the device
 * failed. */
bool nb_replica_run(nb_replica *replica, nb_pass_result *result, const nb_micro_batch *batch,
                    nb_error *err);
