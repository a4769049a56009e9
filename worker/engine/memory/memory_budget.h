/* Measures a node's free memory, has the planner divide it, and says what came of that. */
#pragma once

#include "engine/memory/planner.h"

/* One pool of memory: a GPU's, or the host's, which all CPU devices and one base share. */
typedef struct {
    nb_machine machine;
    char name[32 + NB_DEVICE_KIND_BYTES];
    int claimant_count; /* the processes among which its free memory was divided */
    bool is_capped;     /* by --device-memory */
} nb_memory_pool;

/* What was free before the node took any, and what each device is to hold. */
typedef struct {
    nb_memory_pool pools[NB_MAX_DEVICES];
    nb_memory_use uses[NB_MAX_DEVICES]; /* all with one layout */
} nb_budget;

/* Fails as the next would, but settles nothing. */
bool nb_memory_suffices(const nb_backend *backend, nb_device *const *devices,
                        const nb_workload *workload, nb_error *err);

/* Fills the budget for devices[backend->device_count], within the backend's `placement`,
 * `activations` and limit on memory. The device with the least room decides the layout, and each
 * takes its own level. If nothing fits, the error gives the figures and the option to change.
 * Allocates nothing. */
bool nb_memory_budget(nb_budget *budget, const nb_backend *backend, nb_device *const *devices,
                      const nb_workload *workload, nb_error *err);
/* Divides the same memory, under the same layout, for another workload on the same base. */
bool nb_memory_rebudget(nb_budget *budget, const nb_backend *backend, const nb_workload *workload,
                        nb_error *err);
