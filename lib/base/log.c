#include "base/log.h"

#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>
#include <utf8proc.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/log_writer.h"
#include "base/memory.h"
#include "base/wording.h"

enum { REDRAW_MS = 100, PLAIN_LINE_MS = 10000, BAR_CELLS = 30, LINE_BYTES = 2048 };
#define ERASE_LINE "\r\033[K"

typedef enum { ROUTINE, INFO, WARNING, ERROR } line_level;

static struct {
    pthread_mutex_t lock;
    _Atomic nb_log_format format;
    char name[65];
    char prefix[80];
    char bar[LINE_BYTES]; /* what the terminal's last line shows, if anything */
    char label[80];       /* of the task in progress, if any */
    int64_t shown_ms;
    size_t dropped_count; /* of lines, since the last that was written */
} state = {.lock = PTHREAD_MUTEX_INITIALIZER};

static _Thread_local const nb_log_listener *thread_listener;

static const char *job_of_thread(void)
{
    return thread_listener ? thread_listener->job : NULL;
}

static bool is_terminal(void)
{
    const char *terminal = getenv("TERM");
    return state.format == NB_LOG_TEXT && isatty(STDERR_FILENO) &&
           !(terminal && strcmp(terminal, "dumb") == 0);
}

bool nb_log_is_terminal(void)
{
    return is_terminal() && !job_of_thread();
}

void nb_log_set_format(nb_log_format format)
{
    state.format = format;
}

void nb_log_set_name(const char *name)
{
    pthread_mutex_lock(&state.lock);
    snprintf(state.name, sizeof state.name, "%s", name);
    nb_make_printable(state.name);
    snprintf(state.prefix, sizeof state.prefix, "[%s] ", state.name);
    pthread_mutex_unlock(&state.lock);
}

void nb_log_set_listener(const nb_log_listener *listener)
{
    thread_listener = listener;
}

const nb_log_listener *nb_log_listener_of_thread(void)
{
    return thread_listener;
}

char *nb_printable_copy(const char *text)
{
    char *copy = nb_strdup(text);
    nb_make_printable(copy);
    return copy;
}

/* RFC 3339, in UTC, to the millisecond. */
static json_t *json_time(double unix_seconds)
{
    time_t whole = (time_t)unix_seconds;
    struct tm parts;
    char text[32];
    strftime(text, sizeof text, "%FT%T", gmtime_r(&whole, &parts));
    return json_sprintf("%s.%03dZ", text, (int)(1000 * (unix_seconds - (double)whole)));
}

static char *json_line(line_level level, double unix_seconds, const char *message, json_t *figures)
{
    static const char *const names[] = {"info", "info", "warning", "error"};
    json_t *record = json_pack("{so ss ss* ss* ss}", "time", json_time(unix_seconds), "level",
                               names[level], "name", *state.name ? state.name : NULL, "job",
                               job_of_thread(), "message", message);
    if (figures)
        json_object_update_missing(record, figures);
    return nb_json_line(record);
}

static const char *const marks[] = {"", "", "warning: ", "error: "};

static bool put_line(line_level level, double unix_seconds, const char *message, json_t *figures)
{
    /* The bar to erase may be that of another process on the same terminal. */
    const char *job = job_of_thread();
    char *text = state.format == NB_LOG_JSON
                     ? json_line(level, unix_seconds, message, figures)
                     : nb_format("%s%s%s%s%s%s\n%s", is_terminal() ? ERASE_LINE : "", state.prefix,
                                 job ? job : "", job ? ": " : "", marks[level], message, state.bar);
    bool is_kept = nb_log_writer_put(text);
    free(text);
    return is_kept;
}

/* Returns whether no dropped line is left unmentioned. */
static bool mention_dropped_lines(double unix_seconds)
{
    char message[96];
    snprintf(message, sizeof message, "the log's reader was not reading, so %zu line%s lost here",
             state.dropped_count, state.dropped_count == 1 ? " is" : "s are");
    if (state.dropped_count > 0 && put_line(WARNING, unix_seconds, message, NULL))
        state.dropped_count = 0;
    return state.dropped_count == 0;
}

static void write_line(line_level level, json_t *figures, const char *format, va_list arguments)
{
    char line[LINE_BYTES];
    vsnprintf(line, sizeof line, format, arguments);
    nb_make_printable(line);
    pthread_mutex_lock(&state.lock);
    double unix_seconds = nb_unix_seconds();
    if (thread_listener && level != ROUTINE) {
        char *text = nb_format("%s%s", marks[level], line);
        thread_listener->on_line(thread_listener->context, unix_seconds, text);
        free(text);
    }
    if (!mention_dropped_lines(unix_seconds) || !put_line(level, unix_seconds, line, figures))
        state.dropped_count++;
    pthread_mutex_unlock(&state.lock);
    json_decref(figures);
}

void nb_log(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_line(INFO, NULL, format, arguments);
    va_end(arguments);
}

void nb_warn(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_line(WARNING, NULL, format, arguments);
    va_end(arguments);
}

void nb_log_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_line(ERROR, NULL, format, arguments);
    va_end(arguments);
}

void nb_log_figures(json_t *figures, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_line(ROUTINE, figures, format, arguments);
    va_end(arguments);
}

/* The bar gives way to the text in a narrow terminal: a line that wraps cannot be redrawn. */
static void draw_bar(double fraction, const char *detail)
{
    struct winsize size = {0};
    int columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
    int text_columns = (int)(strlen(state.prefix) + strlen(state.label) + strlen(detail));
    int cell_count = NB_MAX(NB_MIN(columns - text_columns - 5, BAR_CELLS), 0);
    char cells[BAR_CELLS + 1] = {0};
    for (int i = 0; i < cell_count; i++)
        cells[i] = i < (int)(fraction * cell_count) ? '#' : '-';

    snprintf(state.bar, (size_t)NB_MIN(columns, LINE_BYTES), "%s%s %s%s%s%s", state.prefix,
             state.label, cell_count ? "[" : "", cells, cell_count ? "] " : "", detail);
    nb_make_printable(state.bar);
    char *text = nb_format(ERASE_LINE "%s", state.bar);
    nb_log_writer_put(text);
    free(text);
}

void nb_progress(const char *label, double fraction, const char *detail_format, ...)
{
    if (fraction >= 1) {
        nb_progress_clear();
        return;
    }
    char detail[256];
    va_list arguments;
    va_start(arguments, detail_format);
    vsnprintf(detail, sizeof detail, detail_format, arguments);
    va_end(arguments);
    if (thread_listener)
        thread_listener->on_progress(thread_listener->context, label, fraction, detail);

    bool terminal = nb_log_is_terminal();
    int64_t now_ms = nb_now_ms();
    pthread_mutex_lock(&state.lock);
    bool new_task = strncmp(state.label, label, sizeof state.label - 1) != 0;
    bool due = new_task || now_ms - state.shown_ms >= (terminal ? REDRAW_MS : PLAIN_LINE_MS);
    if (due) {
        snprintf(state.label, sizeof state.label, "%s", label);
        state.shown_ms = now_ms;
        if (terminal)
            draw_bar(fraction, detail);
    }
    pthread_mutex_unlock(&state.lock);
    if (due && !terminal && !new_task)
        nb_log_figures(json_pack("{sf}", "fraction", fraction), "%s: %.0f%%, %s", label,
                       floor(100 * fraction), detail);
}

void nb_progress_clear(void)
{
    if (thread_listener)
        thread_listener->on_progress(thread_listener->context, "", 0, "");
    pthread_mutex_lock(&state.lock);
    if (state.bar[0])
        nb_log_writer_put(ERASE_LINE);
    state.bar[0] = '\0';
    state.label[0] = '\0';
    pthread_mutex_unlock(&state.lock);
}
