#include "base/thread.h"
#include "server/job/activity.h"
#include "support/suite.h"

static void *warn(void *text)
{
    nb_warn("%s", (const char *)text);
    return NULL;
}

START_TEST(a_job_has_the_lines_and_progress_of_its_own_threads_alone)
{
    nb_activity *first = nb_activity_new(NULL), *second = nb_activity_new(NULL);
    pthread_t helper;
    nb_log_set_listener(nb_activity_listener(first));
    ck_assert(nb_thread_start(&helper, warn, "of the first"));
    nb_log_set_listener(nb_activity_listener(second));
    nb_log("of the second");
    nb_log_figures(json_object(), "routine");
    nb_progress("reading", 0.5, "%d rows", 7);
    pthread_join(helper, NULL);
    nb_log_set_listener(NULL);
    nb_log("of neither");

    nb_activity_view one = nb_activity_read(first), two = nb_activity_read(second);
    ck_assert(one.event_count == 1 && two.event_count == 1);
    ck_assert_str_eq(one.events[0].text, "warning: of the first");
    ck_assert_str_eq(two.events[0].text, "of the second");
    ck_assert(!*one.task && two.task_fraction == 0.5);
    ck_assert_str_eq(two.task_detail, "7 rows");
    nb_activity_free(first);
    nb_activity_free(second);
}
END_TEST

START_TEST(only_the_latest_events_are_kept_and_a_finished_task_is_not)
{
    nb_activity *activity = nb_activity_new(NULL);
    nb_log_set_listener(nb_activity_listener(activity));
    for (int i = 0; i < NB_RECENT_EVENT_COUNT + 2; i++)
        nb_log("line %d", i);
    nb_progress("reading", 0.5, "half");
    nb_progress("reading", 1, "all");
    nb_log_set_listener(NULL);

    nb_activity_view now = nb_activity_read(activity);
    ck_assert(now.event_count == NB_RECENT_EVENT_COUNT && !*now.task);
    ck_assert_str_eq(now.events[0].text, "line 2");
    nb_activity_free(activity);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, a_job_has_the_lines_and_progress_of_its_own_threads_alone);
    tcase_add_test(tests, only_the_latest_events_are_kept_and_a_finished_task_is_not);
}
