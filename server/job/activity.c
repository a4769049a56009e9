#include "server/job/activity.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/wording.h"

struct nb_activity {
    nb_log_listener listener;
    pthread_mutex_t lock;
    nb_activity_view now;
};

/* The cut may split a character. */
static void copy_printable(char *to, size_t size_bytes, const char *text)
{
    snprintf(to, size_bytes, "%s", text);
    nb_make_printable(to);
}

static void add_event(void *context, double unix_seconds, const char *text)
{
    nb_activity *activity = context;
    nb_activity_view *now = &activity->now;
    pthread_mutex_lock(&activity->lock);
    if (now->event_count == NB_RECENT_EVENT_COUNT) {
        now->event_count--;
        memmove(now->events, now->events + 1, now->event_count * sizeof *now->events);
    }
    nb_recent_event *event = &now->events[now->event_count++];
    event->unix_seconds = unix_seconds;
    copy_printable(event->text, sizeof event->text, text);
    pthread_mutex_unlock(&activity->lock);
}

static void set_task(void *context, const char *label, double fraction, const char *detail)
{
    nb_activity *activity = context;
    nb_activity_view *now = &activity->now;
    pthread_mutex_lock(&activity->lock);
    copy_printable(now->task, sizeof now->task, label);
    copy_printable(now->task_detail, sizeof now->task_detail, detail);
    now->task_fraction = fraction;
    pthread_mutex_unlock(&activity->lock);
}

nb_activity *nb_activity_new(const char *name)
{
    nb_activity *activity = nb_alloc(1, sizeof *activity);
    activity->listener = (nb_log_listener){add_event, set_task, activity, name};
    pthread_mutex_init(&activity->lock, NULL);
    return activity;
}

void nb_activity_free(nb_activity *activity)
{
    free(activity);
}

const nb_log_listener *nb_activity_listener(const nb_activity *activity)
{
    return &activity->listener;
}

void nb_activity_set_quantizing(nb_activity *activity, bool is_quantizing)
{
    pthread_mutex_lock(&activity->lock);
    activity->now.is_quantizing = is_quantizing;
    pthread_mutex_unlock(&activity->lock);
}

nb_activity_view nb_activity_read(nb_activity *activity)
{
    pthread_mutex_lock(&activity->lock);
    nb_activity_view now = activity->now;
    pthread_mutex_unlock(&activity->lock);
    return now;
}
