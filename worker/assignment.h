/* A worker made ready for one job: memory planned, base fetched and placed on the devices. */
#pragma once

#include "worker/transfer.h"

typedef struct {
    uint64_t job_id;
    uint64_t worker_id;
    nb_workload workload;
    nb_node *node;
    nb_mapping shard_files[NB_MAX_LAYERS + 2];

    int64_t value_count;
    float *adapter;       /* [value_count], where downloads land */
    nb_hash adapter_hash; /* of what the devices hold; zero before the first step */
} nb_assignment;

/* Trusts nothing in the welcome. Whatever the outcome, the assignment must be released. */
nb_outcome nb_assignment_prepare(nb_assignment *assignment, const Nibble__V1__Welcome *welcome,
                                 nb_client *client, const nb_backend *backend,
                                 const char *cache_dir, nb_error *err);
void nb_assignment_release(nb_assignment *assignment);
