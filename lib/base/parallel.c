#include "base/parallel.h"

#include <stdatomic.h>

/* ThreadSanitizer cannot see inside OpenMP, so it is told where the threads fork and join. */
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define PUBLISH(point) __tsan_release(point)
#define OBSERVE(point) __tsan_acquire(point)
#else
#define PUBLISH(point) (void)(point)
#define OBSERVE(point) (void)(point)
#endif

__attribute__((no_sanitize("thread"))) void nb_parallel_for(int thread_count, int64_t task_count,
                                                            nb_task *task, void *context)
{
    if (thread_count <= 1 || task_count <= 1) {
        for (int64_t index = 0; index < task_count; index++)
            task(context, index, 0);
        return;
    }
    /* The team keeps its size when tasks are few: OpenMP ends and restarts threads when it
     * changes. */
    atomic_int threads_started = 0;
    char fork_point, join_point;
    PUBLISH(&fork_point);
#pragma omp parallel num_threads(thread_count)
    {
        OBSERVE(&fork_point);
        int thread = atomic_fetch_add(&threads_started, 1);
#pragma omp for schedule(dynamic) nowait
        for (int64_t index = 0; index < task_count; index++)
            task(context, index, thread);
        PUBLISH(&join_point);
    }
    OBSERVE(&join_point);
}
