/* What a job would take on a node of GPUs. The memory figures are the worker's own planner's. */
#pragma once

#include "cli/options/options.h"
#include "engine/memory/planner.h"

typedef struct {
    bool fits;               /* nibble's own allocations do */
    bool is_tight;           /* but not with the room that a worker leaves for CUDA's libraries */
    nb_memory_use use;       /* as a worker would choose it, or else the smallest */
    size_t least_free_bytes; /* on each device, with which a worker accepts it */
    size_t host_bytes;       /* what stays there of the base, and the adapter */
    size_t fetched_bytes;    /* from peers or the host, by one device for one micro-batch */
    int32_t longest_context; /* that a worker would accept; 0 for none */
    int32_t decoded_layer_count; /* that a worker would keep in spare memory, beyond `use` */
    size_t decoded_bytes;
} nb_placement_forecast;

typedef struct {
    nb_workload workload;
    nb_machine machine;
    int64_t adapter_value_count;
    size_t server_adapter_bytes; /* at the peak of a job without evaluation */
    size_t device_adapter_bytes; /* its values and the sum of its gradients */
    nb_placement_forecast placements[NB_PLACEMENT_OFFLOAD + 1]; /* all but NB_PLACEMENT_AUTO */
    nb_placement recommended;                                   /* or NB_PLACEMENT_AUTO for none */

    size_t download_bytes, base_bytes, checkpoint_bytes; /* on disk */
    size_t step_down_bytes, step_up_bytes;               /* between the server and one node */
    int32_t group_size;                                  /* 2 for pairs, and otherwise 1 */
    int32_t micro_batch_count, step_example_count;       /* of the first step */
    double mean_example_tokens;
    double saved_share;                /* of the tokens, which are not computed; 0 without data */
    int32_t better_micro_batch_tokens; /* with which more would be saved; or 0 */
} nb_forecast;

/* Reads config.json, and the data if the options name any. Opens no device. */
bool nb_forecast_make(nb_forecast *forecast, const nb_options *options, nb_error *err);
void nb_forecast_free(nb_forecast *forecast);
