/* The adapters that a learner has frozen for sampling, by the numbers of the calls that did. They
 * are on disk, so they outlive a restart, and only the last few are kept. */
#pragma once

#include "model/adapter/adapter.h"
#include "rpc/transport/call.h"

enum { NB_KEPT_FROZEN_ADAPTERS = 8 };

bool nb_frozen_write(const char *folder, uint64_t number, const nb_adapter *adapter, nb_error *err);
/* Takes back one whose call has failed after all. */
void nb_frozen_remove(const char *folder, uint64_t number);
/* Removes all but the last few. */
void nb_frozen_prune(const char *folder);
/* Overwrites adapter->values. */
nb_rpc_code nb_frozen_read(nb_adapter *adapter, const char *folder, uint64_t number, nb_error *err);
