#include "base/parallel.h"

#include <stdatomic.h>

void nb_parallel_for(int thread_count, int64_t task_count, nb_task *task, void *context)
{
    if (thread_count <= 1 || task_count <= 1) {
        for (int64_t index = 0; index < task_count; index++)
            task(context, index, 0);
        return;
    }
    /* The team keeps its size when tasks are few: OpenMP ends and restarts threads when it
     * changes. */
    atomic_int threads_started = 0;
#pragma omp parallel num_threads(thread_count)
    {
        int thread = atomic_fetch_add(&threads_started, 1);
#pragma omp for schedule(dynamic) nowait
        for (int64_t index = 0; index < task_count; index++)
            task(context, index, thread);
    }
}
