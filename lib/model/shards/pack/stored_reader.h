/* Reads a weight's stored bytes in the order that its shard has. That differs from a file's for
 * experts, which may be separate tensors, or transposed, or have gate and up interleaved. */
#pragma once

#include "model/shards/pack/plan.h"

/* For one thread. Set the first two members, and zero the rest. */
typedef struct {
    const nb_weight_plan *plan;
    const nb_stored_tensor *tensor; /* the plan's, or one of scales that has the same rows */

    /* Some rows that have been rearranged, so that reading them takes few calls. */
    uint8_t *band;
    size_t band_first_byte, band_end_byte;
} nb_stored_reader;

bool nb_stored_reader_read(void *out, nb_stored_reader *reader, size_t first_byte,
                           size_t size_bytes, nb_error *err);
/* For a source of floats: gives `count` values from `first` on, both as they are stored and
 * widened. Refuses one that is not finite. */
bool nb_stored_reader_read_floats(void *raw, float *values, nb_stored_reader *reader, int64_t first,
                                  int64_t count, nb_error *err);
void nb_stored_reader_close(nb_stored_reader *reader);

/* The tensor that holds the weight's value of this index. */
const nb_stored_tensor *nb_tensor_of_value(const nb_weight_plan *plan, int64_t index);
