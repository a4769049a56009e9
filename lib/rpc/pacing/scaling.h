/* How long a step takes on a fleet of equal nodes behind the server's link. The simulator's tests
 * hold this estimate to the real coordinator. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    int node_count;
    double micro_batch_seconds;              /* forward and backward, on one device */
    double download_seconds, upload_seconds; /* of one node, alone on the link */
    int place_count;                         /* for uploads at one time */
    double update_seconds;
} nb_fleet_model;

/* For an adapter of this size, and a server of NB_MODELLED_SERVER_CORES. */
nb_fleet_model nb_model_fleet(int node_count, double micro_batch_seconds, int64_t value_count,
                              size_t download_bytes, double link_gigabits_per_second);
enum { NB_MODELLED_SERVER_CORES = 8 };

/* The share of a step in which a device computes, if each takes `round_count` micro-batches. */
double nb_fleet_efficiency(const nb_fleet_model *fleet, int64_t round_count);
/* The fewest micro-batches for each device that reach this efficiency, which is below 1. */
int64_t nb_fleet_rounds_for(const nb_fleet_model *fleet, double efficiency);
