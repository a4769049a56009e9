/* The bytes of a TensorBoard event file: a record that names the format, one with the
 * hyperparameters, then one for each line of the metrics. */
#pragma once

#include "base/buffer.h"
#include "server/storage/metrics.h"

/* Appends a step's record. Its length does not depend on the time. */
void nb_tensorboard_append(nb_buffer *file, const nb_step_metrics *metrics, double unix_seconds);

/* Fills an empty `file` from a flat object and the lines of metrics.jsonl. A record that `old` has
 * too keeps its time, so that the two files stay equal for as long as their steps are. */
void nb_tensorboard_make(nb_buffer *file, const json_t *hyperparameters, const nb_buffer *lines,
                         const nb_buffer *old, double unix_seconds);
