#include "base/log.h"

#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <utf8proc.h>

#include "base/clock.h"

enum { REDRAW_MS = 100, PLAIN_LINE_MS = 10000, BAR_CELLS = 30, LINE_BYTES = 2048 };
#define ERASE_LINE "\r\033[K"

static struct {
    pthread_mutex_t lock;
    char prefix[80];
    char bar[LINE_BYTES]; /* what the terminal's last line shows, if anything */
    char task[80];        /* the label of the task in progress */
    int64_t shown_ms;
} state = {.lock = PTHREAD_MUTEX_INITIALIZER};

bool nb_log_is_terminal(void)
{
    const char *terminal = getenv("TERM");
    return isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0);
}

void nb_log_set_name(const char *name)
{
    pthread_mutex_lock(&state.lock);
    snprintf(state.prefix, sizeof state.prefix, "[%.64s] ", name);
    nb_make_printable(state.prefix);
    pthread_mutex_unlock(&state.lock);
}

void nb_make_printable(char *text)
{
    while (*text) {
        utf8proc_int32_t code;
        utf8proc_ssize_t size = utf8proc_iterate((const utf8proc_uint8_t *)text, -1, &code);
        if (size > 0 && utf8proc_category(code) != UTF8PROC_CATEGORY_CC)
            text += size;
        else
            *text++ = '?';
    }
}

static void write_line(const char *level, const char *format, va_list arguments)
{
    char line[LINE_BYTES];
    vsnprintf(line, sizeof line, format, arguments);
    nb_make_printable(line);
    pthread_mutex_lock(&state.lock);
    /* The bar to erase may be that of another process on the same terminal. */
    fprintf(stderr, "%s%s%s%s\n%s", nb_log_is_terminal() ? ERASE_LINE : "", state.prefix, level,
            line, state.bar);
    pthread_mutex_unlock(&state.lock);
}

void nb_log(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_line("", format, arguments);
    va_end(arguments);
}

void nb_warn(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_line("warning: ", format, arguments);
    va_end(arguments);
}

/* The bar gives way to the text in a narrow terminal: a line that wraps cannot be redrawn. */
static void draw_bar(double fraction, const char *detail)
{
    struct winsize size = {0};
    int columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
    int text_columns = (int)(strlen(state.prefix) + strlen(state.task) + strlen(detail));
    int cell_count = NB_MAX(NB_MIN(columns - text_columns - 5, BAR_CELLS), 0);
    char cells[BAR_CELLS + 1] = {0};
    for (int i = 0; i < cell_count; i++)
        cells[i] = i < (int)(fraction * cell_count) ? '#' : '-';

    snprintf(state.bar, (size_t)NB_MIN(columns, LINE_BYTES), "%s%s %s%s%s%s", state.prefix,
             state.task, cell_count ? "[" : "", cells, cell_count ? "] " : "", detail);
    nb_make_printable(state.bar);
    fprintf(stderr, ERASE_LINE "%s", state.bar);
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

    bool terminal = nb_log_is_terminal();
    int64_t now_ms = nb_now_ms();
    pthread_mutex_lock(&state.lock);
    bool new_task = strncmp(state.task, label, sizeof state.task - 1) != 0;
    bool due = new_task || now_ms - state.shown_ms >= (terminal ? REDRAW_MS : PLAIN_LINE_MS);
    if (due) {
        snprintf(state.task, sizeof state.task, "%s", label);
        state.shown_ms = now_ms;
        if (terminal)
            draw_bar(fraction, detail);
    }
    pthread_mutex_unlock(&state.lock);
    if (due && !terminal && !new_task)
        nb_log("%s: %.0f%%, %s", label, floor(100 * fraction), detail);
}

void nb_progress_clear(void)
{
    pthread_mutex_lock(&state.lock);
    if (state.bar[0])
        fputs(ERASE_LINE, stderr);
    state.bar[0] = state.task[0] = '\0';
    pthread_mutex_unlock(&state.lock);
}

nb_short_text nb_bytes_text(double bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < NB_COUNT(units); unit++)
        bytes /= 1024;
    nb_short_text out;
    snprintf(out.text, sizeof out.text, "%.*f %s", unit > 0 && bytes < 100, bytes, units[unit]);
    return out;
}

nb_short_text nb_duration_text(double seconds)
{
    int whole = (int)lround(fmin(fmax(seconds, 0), 1e9));
    nb_short_text out;
    if (whole >= 3600)
        snprintf(out.text, sizeof out.text, "%dh%02dm", whole / 3600, whole / 60 % 60);
    else if (whole >= 60)
        snprintf(out.text, sizeof out.text, "%dm%02ds", whole / 60, whole % 60);
    else
        snprintf(out.text, sizeof out.text, "%ds", whole);
    return out;
}

const char *nb_plural(long count)
{
    return count == 1 ? "" : "s";
}
