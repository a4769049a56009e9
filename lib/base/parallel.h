/* The one way that nibble spreads arithmetic over threads. */
#pragma once

#include <stdint.h>

/* `thread` is below the loop's thread count, and no two running tasks share it: use it to pick
 * scratch memory. */
typedef void nb_parallel_task(void *context, int64_t index, int thread);

/* Runs task(context, 0 .. task_count - 1) and returns when all are done. Threads take tasks as they
 * become free, so a result is reproducible only if it does not depend on who ran a task, or when.
 * They take them in order, so a task may wait for an earlier one, and never for a later one. */
void nb_parallel_for(int thread_count, int64_t task_count, nb_parallel_task *task, void *context);
