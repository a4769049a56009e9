/* Drives the real scheduler and one job's coordinator with a simulated fleet, link and clock, all
 * from one seed. It keeps its own ledger of what was counted, and knows nothing of their insides.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { SIM_MAX_WORKERS = 256, SIM_MAX_MICRO_BATCHES = 1024 };

typedef struct {
    uint64_t seed;
    int step_count, micro_batch_count;
    int worker_count;
    int micro_batch_ms[SIM_MAX_WORKERS]; /* each worker's time for a full micro-batch */
    bool uneven;                         /* micro-batches vary in size */
    /* Of one adapter and of one sum, alone on the server's link. Each direction is shared evenly.
     */
    double download_ms, upload_ms;
    int place_count;  /* for uploads at one time; 0 for no limit */
    int update_ms;    /* from a step's last sum to the next adapter */
    int fault_gap_ms; /* the mean time between faults; 0 for none */
    int fault_count;  /* after so many, the fleet is left in peace */
    int audit_percent;
    bool has_liar; /* worker 0's sums are wrong */

    /* The last step's first micro-batch is a long row, this many times the size of others; or 0. */
    int long_row_factor;
    int small_count; /* so many workers, the first, die on it each time and are started again */
    int restart_ms;  /* at most, until such a worker joins again */
    int loading_ms;  /* at most, from joining to asking for work */
    int life_ms;     /* unless 0, a worker lives between half of this and all of it, */
    int64_t short_lives_until_ms; /* if it joins before this */
} sim_scenario;

typedef struct {
    const char *violation; /* NULL if every micro-batch counted once and the job ended */
    int64_t elapsed_ms;
    int restart_count, cancel_count, discard_count, drop_count, trial_count;
    bool stopped; /* by the coordinator, with a reason that the scenario allows */
} sim_result;

/* Kills, freezes, hangs, partitions, outages, duplicates, late and half-sent sums, and server
 * restarts. */
sim_scenario sim_random_scenario(uint64_t seed);
/* A long row, and workers that are too small for it or too short-lived. */
sim_scenario sim_long_row_scenario(uint64_t seed);
sim_result sim_run(const sim_scenario *scenario);
