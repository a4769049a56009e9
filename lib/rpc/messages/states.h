/* The states and limits of nibble.proto's Status, which the wire has as text. */
#pragma once

#include <stdbool.h>

#include "base/choice.h"

typedef enum {
    NB_JOB_LOADING,
    NB_JOB_QUANTIZING,
    NB_JOB_WAITING,
    NB_JOB_TRAINING,
    NB_JOB_EVALUATING,
    NB_JOB_PAUSED,
    NB_JOB_FINISHED,
    NB_JOB_STOPPED,
    NB_JOB_FAILED,
    NB_JOB_QUEUED,
    NB_JOB_IDLE,
    NB_JOB_SERVING, /* no job, but a server that takes them */
    NB_JOB_STATE_COUNT
} nb_job_state;
#define NB_JOB_STATE_NAMES                                                                       \
    "loading|quantizing|waiting|training|evaluating|paused|finished|stopped|failed|queued|idle|" \
    "serving"

nb_short_text nb_job_state_name(nb_job_state state);
/* NB_JOB_STATE_COUNT for one that this version lacks. */
nb_job_state nb_job_state_of(const char *name);
bool nb_job_state_is_final(nb_job_state state);

typedef enum {
    NB_MEMBER_LOADING,
    NB_MEMBER_IDLE,
    NB_MEMBER_COMPUTING,
    NB_MEMBER_DRAINING
} nb_member_state;
#define NB_MEMBER_STATE_NAMES "loading|idle|computing|draining"

typedef enum {
    NB_LIMIT_OUTPUT,
    NB_LIMIT_NO_WORKERS,
    NB_LIMIT_MICRO_BATCHES,
    NB_LIMIT_LINK,
    NB_LIMIT_STRAGGLER,
    NB_NO_LIMIT /* whose name is empty */
} nb_limit_kind;
#define NB_LIMIT_NAMES "output|no_workers|micro_batches|link|straggler|"
