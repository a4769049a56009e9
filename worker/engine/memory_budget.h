/* Decides how much a device keeps for the backward pass, from the memory that it has free. */
#pragma once

#include "engine/backend.h"
#include "engine/memory_plan.h"

typedef struct {
    nb_memory_level level;
    size_t size_bytes; /* all that nibble will hold on the device: base, plan and scratch */
} nb_memory_use;

/* Picks the first level that fits device `index` and that the backend's `activations` allow. If
 * none does, the error gives the figures and the option to change. Allocates nothing. */
bool nb_memory_budget(nb_memory_use *use, const nb_backend *backend, nb_device *device, int index,
                      const nb_workload *workload, nb_error *err);

/* Static text, such as "keeping all activations". */
const char *nb_memory_level_text(nb_memory_level level);
