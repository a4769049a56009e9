/* What a job has been doing lately, as its status shows it. Thread-safe. */
#pragma once

#include "base/log.h"

enum { NB_RECENT_EVENT_COUNT = 16 };

typedef struct {
    double unix_seconds;
    char text[1024];
} nb_recent_event;

/* Its texts are printable. */
typedef struct {
    bool is_quantizing;
    char task[80]; /* a long one that is in progress, or empty */
    char task_detail[256];
    double task_fraction;
    size_t event_count;
    nb_recent_event events[NB_RECENT_EVENT_COUNT]; /* the oldest first */
} nb_activity_view;

typedef struct nb_activity nb_activity;

/* Borrows the name, which marks its lines in the log. It is NULL for a server's only job. */
nb_activity *nb_activity_new(const char *name);
void nb_activity_free(nb_activity *activity);

/* For the threads that work for the job: their lines become its events, and their progress its
 * task. Borrowed. */
const nb_log_listener *nb_activity_listener(const nb_activity *activity);
void nb_activity_set_quantizing(nb_activity *activity, bool is_quantizing);

nb_activity_view nb_activity_read(nb_activity *activity);
