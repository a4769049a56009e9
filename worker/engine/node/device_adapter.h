/* Brings an adapter's values to one device, a stage at a time, beside the arithmetic. */
#pragma once

#include "engine/model/pass.h"

typedef struct nb_device_adapter nb_device_adapter;

/* Borrows the device, and the pass, which needs no micro-batch. */
nb_device_adapter *nb_device_adapter_open(const nb_pass *pass, nb_device *device, nb_error *err);
void nb_device_adapter_free(nb_device_adapter *adapter); /* accepts NULL */

/* `values` are those of all stages. The pass's later work sees the stage's new ones. No work that
 * reads its old ones may be under way. */
void nb_device_adapter_upload(nb_device_adapter *adapter, const float *values, int32_t stage);
/* Before each pass through a stage, with its weights in place. After an upload, it works out what
 * follows from the adapter and those weights together. */
void nb_device_adapter_refresh(nb_device_adapter *adapter, int32_t stage);
bool nb_device_adapter_synchronize(nb_device_adapter *adapter, nb_error *err);
