#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/view/dashboard.h"
#include "support/suite.h"

enum { POINT_COUNT = 40, WORKER_COUNT = 30, EVENT_COUNT = 10 };

/* Each test has a process, and so a copy, of its own. */
static struct {
    Nibble__V1__Status status;
    Nibble__V1__LossPoint points[POINT_COUNT], *curve[POINT_COUNT];
    Nibble__V1__WorkerFigures figures;
    Nibble__V1__WorkerStatus worker, *workers[WORKER_COUNT];
    Nibble__V1__Event event, *events[EVENT_COUNT];
} job = {.status = NIBBLE__V1__STATUS__INIT};

static Nibble__V1__Status *busy_job(void)
{
    job.figures = (Nibble__V1__WorkerFigures){.placement = "sharded",
                                              .memory_bytes = 3ULL << 30,
                                              .tokens_per_second = 900,
                                              .compute_seconds = 7,
                                              .transfer_seconds = 2,
                                              .wait_seconds = 1};
    job.worker = (Nibble__V1__WorkerStatus){.name = "東京の大きい計算機",
                                            .state = "computing",
                                            .device_kind = "abacus",
                                            .device_count = 2,
                                            .micro_batches = 77,
                                            .figures = &job.figures};
    job.event =
        (Nibble__V1__Event){.text = "something happened, and it takes many words to say what"};
    for (int i = 0; i < POINT_COUNT; i++) {
        job.points[i] = (Nibble__V1__LossPoint){.step = (uint32_t)i + 1, .loss = 4.9 - 0.1 * i};
        job.curve[i] = &job.points[i];
        job.workers[i % WORKER_COUNT] = &job.worker;
        job.events[i % EVENT_COUNT] = &job.event;
    }
    Nibble__V1__Status *s = &job.status;
    s->model = "models/small";
    s->state = "training";
    s->step = POINT_COUNT;
    s->total_steps = 2 * POINT_COUNT;
    s->loss = 1;
    s->tokens_per_second = 1234;
    s->seconds_left = 185;
    s->n_loss_curve = POINT_COUNT;
    s->loss_curve = job.curve;
    s->n_workers = 1;
    s->workers = job.workers;
    s->n_events = EVENT_COUNT;
    s->events = job.events;
    return s;
}

static char *lay_out(const Nibble__V1__Status *status, nb_screen screen)
{
    nb_page page = {.screen = screen};
    nb_dashboard_lay_out(&page, status, "");
    return page.text.data;
}

static void assert_fits(const Nibble__V1__Status *status, nb_screen screen)
{
    char *text = lay_out(status, screen), *rest = text;
    int line_count = 0;
    for (const char *line; *rest && (line = strsep(&rest, "\n")); line_count++)
        if (nb_text_columns(line) > screen.columns)
            ck_abort_msg("\"%s\" is wider than %d", line, screen.columns);
    if (line_count >= screen.rows)
        ck_abort_msg("%d lines scroll a screen of %d", line_count, screen.rows);
    free(text);
}

START_TEST(a_small_screen_gets_the_figures_a_falling_curve_and_the_main_columns)
{
    setenv("TZ", "UTC", 1);
    char *text = lay_out(busy_job(), (nb_screen){.columns = 41, .rows = 18});
    ck_assert_str_eq(text, "models/small: training\n"
                           "40 of 80 steps done, 3m05s left\n"
                           "##################------------------  50%\n"
                           "loss 1.0000, 1234 tokens/s\n"
                           "\n"
                           "  4.900 |****....\n"
                           "        |       *****....\n"
                           "   loss |                ****.....\n"
                           "  1.000 |                        *****...\n"
                           "         step 1                        40\n"
                           "\n"
                           "WORKER         STATE      TOKENS/S\n"
                           "東京の大きい~  computing       900\n"
                           "\n"
                           "00:00:00  something happened, and it take\n"
                           "00:00:00  something happened, and it take\n"
                           "00:00:00  something happened, and it take\n");
    free(text);
}
END_TEST

START_TEST(nothing_wraps_or_scrolls_at_any_size)
{
    Nibble__V1__Status *status = busy_job();
    status->limit_text =
        "the link is slow, and a-word-that-is-far-longer-than-a-narrow-screen follows";
    for (int columns = 1; columns < 130; columns += 1 + columns / 16) {
        for (int rows = 1; rows < 60; rows += 1 + rows / 12) {
            status->n_workers = (size_t)(columns + rows) % WORKER_COUNT;
            assert_fits(status,
                        (nb_screen){.columns = columns, .rows = rows, .has_unicode = rows % 2});
        }
    }
}
END_TEST

START_TEST(workers_that_do_not_fit_are_counted)
{
    Nibble__V1__Status *status = busy_job();
    status->n_workers = WORKER_COUNT;
    char *text = lay_out(status, (nb_screen){.columns = 120, .rows = 24});
    int shown = 0;
    for (const char *at = text; (at = strstr(at, "2 x abacus")); at++)
        shown++;
    char more[32];
    snprintf(more, sizeof more, "\nand %d more\n", WORKER_COUNT - shown);
    ck_assert_int_gt(shown, 4);
    ck_assert_ptr_nonnull(strstr(text, more));
    ck_assert_ptr_nonnull(strstr(text, "something happened"));
    free(text);
}
END_TEST

START_TEST(any_numbers_from_a_server_can_be_drawn)
{
    const double odd[] = {NAN, INFINITY, -1e300, 0};
    Nibble__V1__Status *status = busy_job();
    for (int i = 0; i < POINT_COUNT; i++)
        job.points[i].loss = i % 2 ? odd[_i] : 0;
    status->activity = "packing";
    status->activity_fraction = status->seconds_left = job.event.unix_seconds = odd[_i];
    job.figures.wait_seconds = job.figures.tokens_per_second = odd[_i];
    assert_fits(status, (nb_screen){.columns = 120, .rows = 30, .has_unicode = true});
}
END_TEST

START_TEST(a_crowded_screen_drops_the_jobs_that_have_ended_first)
{
    enum { JOB_COUNT = 40 };
    Nibble__V1__JobSummary ended = NIBBLE__V1__JOB_SUMMARY__INIT, running = ended, *jobs[JOB_COUNT];
    ended.name = "old";
    ended.state = "finished";
    ended.settings = "lora-r=4 epochs=2";
    running.name = "007";
    running.state = "training";
    running.settings = "lora-r=8 epochs=2";
    for (int i = 0; i < JOB_COUNT; i++)
        jobs[i] = i == 0 ? &running : &ended;
    Nibble__V1__Status *status = busy_job();
    status->takes_jobs = true;
    status->state = "serving";
    status->n_loss_curve = status->total_steps = 0;
    status->n_jobs = JOB_COUNT;
    status->jobs = jobs;

    char *text = lay_out(status, (nb_screen){.columns = 120, .rows = 24});
    ck_assert_ptr_nonnull(strstr(text, "\n007  training "));
    ck_assert_ptr_nonnull(strstr(text, " lora-r=8\n"));
    ck_assert_ptr_nonnull(strstr(text, " more\n"));
    ck_assert_ptr_nonnull(strstr(text, "abacus"));
    free(text);
    for (int columns = 1; columns < 130; columns += 1 + columns / 8)
        for (int rows = 1; rows < 60; rows += 1 + rows / 8)
            assert_fits(status, (nb_screen){.columns = columns, .rows = rows});
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, a_small_screen_gets_the_figures_a_falling_curve_and_the_main_columns);
    tcase_add_test(tests, nothing_wraps_or_scrolls_at_any_size);
    tcase_add_test(tests, workers_that_do_not_fit_are_counted);
    tcase_add_test(tests, a_crowded_screen_drops_the_jobs_that_have_ended_first);
    tcase_add_loop_test(tests, any_numbers_from_a_server_can_be_drawn, 0, 4);
}
