#include "cli/view/dashboard.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/wording.h"
#include "rpc/messages/message.h"

/* In lines. Each part also has an empty one above it. */
enum { MIN_TABLE = 3, MIN_CURVE = 4, MAX_CURVE = 11, FEW_EVENTS = 3, MAX_EVENTS = 8 };
enum { RESIZE_CHECK_MS = 200 };

#define HOME "\033[H"
#define ERASE_LINE "\033[K"
#define ERASE_BELOW "\033[J"

struct nb_dashboard {
    pthread_mutex_t lock;
    pthread_cond_t closed;
    bool is_closing;
    pthread_t thread;

    Nibble__V1__Status *status;
    char *trouble;
    nb_page shown;
};

/* -- Layout -- */

/* Takes up to `wanted` lines and the empty one from *room, or nothing if `least` do not fit. */
static int take_lines(int *room, int least, int wanted)
{
    int count = NB_MIN(wanted, *room - 1);
    if (count < NB_MAX(least, 1))
        return 0;
    *room -= count + 1;
    return count;
}

/* Returns the room that is left. */
static int add_jobs(nb_page *page, const Nibble__V1__Status *status, int room)
{
    int whole = status->n_jobs ? (int)status->n_jobs + 1 : 0;
    int lines =
        take_lines(&room, NB_MIN(whole, MIN_TABLE), NB_MIN(whole, NB_MAX(room / 2, MIN_TABLE)));
    if (lines) {
        nb_page_end_line(page);
        nb_view_jobs(page, status, lines);
    }
    return room;
}

static void add_details(nb_page *page, const Nibble__V1__Status *status, int room)
{
    room = add_jobs(page, status, room);
    int whole_table = status->n_workers ? (int)status->n_workers + 1 : 0;
    int table = take_lines(&room, NB_MIN(whole_table, MIN_TABLE),
                           NB_MIN(whole_table, NB_MAX(room / 2, MIN_TABLE)));
    int events = take_lines(&room, 1, NB_MIN((int)status->n_events, FEW_EVENTS));
    int curve = take_lines(&room, MIN_CURVE, status->n_loss_curve > 1 ? MAX_CURVE : 0);

    int more_workers = table ? NB_MIN(whole_table - table, room) : 0;
    table += more_workers;
    if (events)
        events = NB_MIN(events + room - more_workers, NB_MIN((int)status->n_events, MAX_EVENTS));

    if (curve) {
        nb_page_end_line(page);
        nb_view_curve(page, status, curve);
    }
    if (table) {
        nb_page_end_line(page);
        nb_view_workers(page, status, table);
    }
    if (events)
        nb_page_end_line(page);
    for (size_t i = status->n_events - (size_t)events; i < status->n_events; i++)
        nb_view_event(page, status->events[i]);
}

static void keep_lines(nb_page *page, int count)
{
    size_t size = 0;
    page->line_count = NB_MIN(page->line_count, count);
    for (int i = 0; i < page->line_count; i++)
        size += strcspn(page->text.data + size, "\n") + 1;
    nb_buffer_truncate(&page->text, size);
}

void nb_dashboard_lay_out(nb_page *page, const Nibble__V1__Status *status, const char *trouble)
{
    int line_limit = page->screen.rows - 1;
    nb_buffer_append_text(&page->text, "");
    nb_page_add_paragraph(page, NB_NOTABLE, trouble);
    if (status) {
        nb_view_summary(page, status, true);
        add_details(page, status, line_limit - page->line_count);
    }
    keep_lines(page, line_limit);
}

/* -- Drawing -- */

static bool is_same(const nb_page *a, const nb_page *b)
{
    return a->screen.columns == b->screen.columns && a->screen.rows == b->screen.rows &&
           strcmp(a->text.data, b->text.data) == 0;
}

/* A line is erased before it is written: afterwards would take the last column of a full one. */
static void redraw(nb_dashboard *d)
{
    nb_page page = {.screen = nb_screen_of_stdout()};
    nb_dashboard_lay_out(&page, d->status, d->trouble);
    if (!is_same(&page, &d->shown)) {
        fputs(HOME, stdout);
        for (const char *line = page.text.data; *line; line += strcspn(line, "\n") + 1)
            printf(ERASE_LINE "%.*s\n", (int)strcspn(line, "\n"), line);
        fputs(ERASE_BELOW, stdout);
        fflush(stdout);
    }
    nb_buffer_free(&d->shown.text);
    d->shown = page;
}

static void *follow_size(void *argument)
{
    nb_dashboard *d = argument;
    pthread_mutex_lock(&d->lock);
    while (!d->is_closing) {
        redraw(d);
        nb_wait_ms(&d->closed, &d->lock, RESIZE_CHECK_MS);
    }
    pthread_mutex_unlock(&d->lock);
    return NULL;
}

nb_dashboard *nb_dashboard_open(void)
{
    /* A view in one write does not flicker. */
    static char buffer[1 << 16];
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
    /* What the screen holds goes to its history, rather than being drawn over. */
    for (int i = nb_screen_of_stdout().rows; i > 1; i--)
        putchar('\n');

    nb_dashboard *d = nb_alloc(1, sizeof *d);
    *d = (nb_dashboard){.lock = PTHREAD_MUTEX_INITIALIZER,
                        .closed = PTHREAD_COND_INITIALIZER,
                        .trouble = nb_strdup("connecting")};
    int failure = pthread_create(&d->thread, NULL, follow_size, d);
    NB_ASSERT(!failure);
    return d;
}

static void update(nb_dashboard *d, Nibble__V1__Status *status, const char *trouble)
{
    pthread_mutex_lock(&d->lock);
    if (status) {
        nb_message_free(d->status);
        d->status = status;
    }
    free(d->trouble);
    d->trouble = nb_strdup(trouble);
    nb_make_printable(d->trouble);
    redraw(d);
    pthread_mutex_unlock(&d->lock);
}

void nb_dashboard_show(nb_dashboard *dashboard, Nibble__V1__Status *status)
{
    update(dashboard, status, "");
}

void nb_dashboard_show_trouble(nb_dashboard *dashboard, const char *trouble)
{
    update(dashboard, NULL, trouble);
}

void nb_dashboard_close(nb_dashboard *dashboard)
{
    if (!dashboard)
        return;
    pthread_mutex_lock(&dashboard->lock);
    dashboard->is_closing = true;
    pthread_cond_signal(&dashboard->closed);
    pthread_mutex_unlock(&dashboard->lock);
    pthread_join(dashboard->thread, NULL);
    nb_message_free(dashboard->status);
    nb_buffer_free(&dashboard->shown.text);
    free(dashboard->trouble);
    free(dashboard);
}
