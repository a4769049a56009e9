/* Drives the real scheduler with several jobs on one simulated fleet, all from one seed. Its
 * workers upload one job's sum and fetch another's adapter while they compute. Like the simulator
 * of one job, it keeps its own ledger. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { SHARING_MAX_JOBS = 8, SHARING_MAX_WORKERS = 8, SHARING_MAX_MICRO_BATCHES = 256 };

typedef struct {
    int micro_batch_count, micro_batch_ms;
    int step_count;         /* 0 for no end */
    int update_ms;          /* from a step's last sum to the next adapter */
    int transfer_ms;        /* of an adapter, and of a sum */
    int submitted_ms;       /* when it comes */
    int stopped_ms;         /* when it is ended in mid-step; or 0 */
    unsigned too_large_for; /* a bit for each worker that declines it */
} sharing_job;

typedef struct {
    uint64_t seed;
    int job_count, worker_count;
    sharing_job jobs[SHARING_MAX_JOBS];
    int fault_gap_ms, fault_count; /* the mean time between faults, and how many there are */
    int hung_count;                /* so many workers, the last, hang at their first lease */
    int duration_ms;               /* at least; it goes on until the jobs with an end have ended */
} sharing_scenario;

typedef struct {
    /* NULL if each micro-batch counted once, no job starved, and no sound worker was left idle
     * beside a job that had work and no worker. */
    const char *violation;
    int64_t elapsed_ms;
    int64_t device_ms[SHARING_MAX_JOBS]; /* of arithmetic */
    int cancel_count, decline_count, hang_count, stop_count;
} sharing_result;

/* Deaths, freezes, hangs, failed rounds and server restarts, beside jobs that never end. */
sharing_scenario sharing_random_scenario(uint64_t seed);
sharing_result sharing_run(const sharing_scenario *scenario);
