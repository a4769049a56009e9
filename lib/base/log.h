/* Messages for a person, on standard error. Thread-safe. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/macros.h"

typedef enum { NB_LOG_TEXT, NB_LOG_JSON } nb_log_format;

/* In JSON a line is an object with "time", "level", "message" and any "name"; there are no bars. */
void nb_log_set_format(nb_log_format format);
/* Starts every later line with "[name] ", to tell apart processes that share a terminal. */
void nb_log_set_name(const char *name);

/* From now on, nobody waits more than a moment for a standard error that blocks. Lines are kept for
 * it meanwhile, and beyond some megabytes counted and dropped. Call it once; it starts a thread. */
void nb_log_stop_blocking(void);
/* Before the process ends: waits a little for the lines that are kept. */
void nb_log_flush(void);

/* Each writes one line. Control characters are replaced, since messages quote files and peers. */
void nb_log(const char *format, ...) NB_PRINTF(1);
void nb_warn(const char *format, ...) NB_PRINTF(1);
void nb_log_error(const char *format, ...) NB_PRINTF(1);
/* A routine line, which no listener hears. Consumes `figures`, an object whose members
 * a JSON line gets too. */
void nb_log_figures(json_t *figures, const char *format, ...) NB_PRINTF(2);

/* Whether bars are drawn. */
bool nb_log_is_terminal(void);

/* On a terminal, redraws a bar that stays below the log until `fraction` reaches 1. Elsewhere,
 * writes a plain line every ten seconds that the task goes on. Cheap enough to call often. */
void nb_progress(const char *label, double fraction, const char *detail_format, ...) NB_PRINTF(3);
/* Removes the bar of a task that ends early. */
void nb_progress_clear(void);

/* Hears what a thread logs, on that thread. Its functions must not log. */
typedef struct {
    /* Each line that is not routine, as printable text with any "warning: " or "error: ". */
    void (*on_line)(void *context, double unix_seconds, const char *text);
    /* Each call of nb_progress. Both texts are empty once the task is over. */
    void (*on_progress)(void *context, const char *label, double fraction, const char *detail);
    void *context;
    const char *job; /* or NULL. Marks the lines of one job among several, which draw no bars */
} nb_log_listener;

/* For the calling thread, and those that it goes on to start with nb_thread_start. The listener is
 * borrowed until they end or set another. NULL is none. */
void nb_log_set_listener(const nb_log_listener *listener);
const nb_log_listener *nb_log_listener_of_thread(void);

/* For where any bytes, such as a path, must become UTF-8. The caller frees it. */
char *nb_printable_copy(const char *text);
