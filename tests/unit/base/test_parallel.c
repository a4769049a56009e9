#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "base/parallel.h"
#include "support/suite.h"

enum { MAX_THREADS = 5, MAX_TASKS = 40 };

typedef struct {
    int thread_count;
    int runs[MAX_TASKS];
    atomic_int busy[MAX_THREADS];
    atomic_int fault_count;
} tally;

static void count_run(void *context, int64_t index, int thread)
{
    tally *t = context;
    if (thread >= t->thread_count || t->busy[thread]++ != 0) {
        t->fault_count++;
        return;
    }
    if (index % 7 == 3)
        sched_yield();
    t->runs[index]++;
    t->busy[thread]--;
}

static void *run_loops(void *fault_count)
{
    for (int loop = 0; loop < 300; loop++) {
        tally t = {.thread_count = 1 + loop % MAX_THREADS};
        int task_count = loop % MAX_TASKS;
        nb_parallel_for(t.thread_count, task_count, count_run, &t);
        for (int i = 0; i < MAX_TASKS; i++)
            t.fault_count += t.runs[i] != (i < task_count);
        *(int *)fault_count += t.fault_count;
    }
    return NULL;
}

START_TEST(each_task_runs_once_and_no_two_share_a_thread_number)
{
    int fault_counts[2] = {0};
    pthread_t other;
    ck_assert_int_eq(pthread_create(&other, NULL, run_loops, &fault_counts[1]), 0);
    run_loops(&fault_counts[0]);
    pthread_join(other, NULL);
    ck_assert_int_eq(fault_counts[0] + fault_counts[1], 0);
}
END_TEST

/* Returns only if all the loop's tasks run at the same time. */
static void meet(void *context, int64_t index, int thread)
{
    (void)index, (void)thread;
    atomic_int *arrived = context;
    for (++*arrived; *arrived < MAX_THREADS;)
        nb_sleep_ms(1);
}

START_TEST(helpers_that_have_gone_to_sleep_wake_for_the_next_loop)
{
    for (int loop = 0; loop < 3; loop++) {
        atomic_int arrived = 0;
        nb_parallel_for(MAX_THREADS, MAX_THREADS, meet, &arrived);
        ck_assert_int_eq(arrived, MAX_THREADS);
        nb_sleep_ms(20);
    }
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, each_task_runs_once_and_no_two_share_a_thread_number);
    tcase_add_test(tests, helpers_that_have_gone_to_sleep_wake_for_the_next_loop);
}
