/* Weights as plain tensors of F32, BF16 or F16, with or without an adapter's update. */
#pragma once

#include "model/export/rows.h"
#include "model/export/weight_files.h"
#include "model/shards/shard_format.h"

const char *nb_torch_dtype(nb_weight_format format); /* "bfloat16" */

void nb_dense_declare(nb_weight_files *files, const nb_slot *slot, nb_weight_format format);
/* Writes the decoded weight plus the update, which may be NULL: summed in fp32 and rounded once, to
 * nearest even. Refuses a value that the format cannot hold. A stack gets the order of its slot,
 * and may have been declared as one tensor or as its separate ones. */
bool nb_dense_write(nb_weight_files *files, const nb_slot *slot, nb_weight_format format,
                    const nb_weight *weight, const nb_weight_update *update, int thread_count,
                    nb_error *err);
/* Writes a tensor of F32, BF16 or F16 in `format`, a piece at a time. */
bool nb_dense_copy(nb_weight_files *files, const nb_stored_tensor *tensor, nb_weight_format format,
                   nb_error *err);
