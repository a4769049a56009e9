#include "worker/lookahead.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/memory.h"

struct nb_lookahead {
    nb_held_jobs *held;
    uint64_t current;
    pthread_t thread;
};

/* It only saves time, so a failure is left for the job's own lease to meet and report. */
static void *fetch_ahead(void *argument)
{
    const nb_lookahead *l = argument;
    for (nb_next_turn next; nb_session_await_next_turn(l->held->session, &next);) {
        nb_held_job *job = NULL;
        nb_error ignored;
        if (next.job != l->current)
            nb_held_jobs_find(l->held, &job, next.job, l->current, &ignored);
        if (job)
            nb_held_job_want_adapter(l->held, job, &next.adapter);
    }
    return NULL;
}

nb_lookahead *nb_lookahead_start(nb_held_jobs *held, uint64_t current)
{
    nb_lookahead *lookahead = nb_alloc(1, sizeof *lookahead);
    *lookahead = (nb_lookahead){.held = held, .current = current};
    nb_session_want_next_turns(held->session, true);
    int failure = pthread_create(&lookahead->thread, NULL, fetch_ahead, lookahead);
    NB_ASSERT(!failure);
    return lookahead;
}

void nb_lookahead_stop(nb_lookahead *lookahead)
{
    if (!lookahead)
        return;
    nb_session_want_next_turns(lookahead->held->session, false);
    pthread_join(lookahead->thread, NULL);
    free(lookahead);
}
