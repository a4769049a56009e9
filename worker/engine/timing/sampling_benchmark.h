/* Times the sampling of made-up prompts, and holds its log-probabilities to a pass for the loss. */
#pragma once

#include "engine/node/node.h"

typedef struct {
    int32_t text_count, prompt_length;
    int32_t new_token_count; /* at least 2 */
} nb_sampling_trial;

typedef struct {
    double first_token_seconds;
    double tokens_per_second; /* of all texts, after their first */
    /* Of a log-probability from minus its loss. */
    double mean_distance, largest_distance;
} nb_sampling_measure;

/* Binds the node, which has its base, to the workload's model for sampling and then for the loss.
 * `values` are the adapter's. */
bool nb_measure_sampling(nb_sampling_measure *measure, nb_node *node, nb_workload workload,
                         const float *values, nb_sampling_trial trial, nb_error *err);
