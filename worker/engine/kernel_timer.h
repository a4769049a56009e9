/* Times each kernel by waiting for the device before and after it. The waits slow a pass down, so
 * the times are for seeing where a pass goes, and not for its speed. */
#pragma once

#include "kernels/kernels.h"

enum { NB_MAX_TIMED_KERNELS = 24 };

typedef struct {
    const char *name; /* static */
    int64_t call_count;
    double seconds;
} nb_kernel_time;

typedef struct {
    nb_kernel_time kernels[NB_MAX_TIMED_KERNELS];
    int count;
} nb_kernel_times;

/* Swaps the table's kernels for timed ones, so open streams stay valid. A table entry has no room
 * for a context: a process may time one table at a time, from one thread at a time. */
void nb_kernel_timer_start(nb_kernels *table);
/* Restores the table, and gives the kernels that were called, slowest first. */
nb_kernel_times nb_kernel_timer_stop(nb_kernels *table);
