/* What each call of the training API does to a learner. For one thread at a time. A call that fails
 * has changed nothing. */
#pragma once

#include "server/api/sample_batch.h"
#include "server/training/learner.h"

typedef struct nb_calls nb_calls;

/* For a job that is loaded, which it borrows. `root` is the folder of all the jobs, and `own` the
 * one in which this learner keeps what is no part of its output. */
nb_calls *nb_calls_open(const nb_live_job *live, const char *root, const char *own, nb_error *err);
void nb_calls_free(nb_calls *calls); /* accepts NULL */

/* Applies again the calls that came after the job's checkpoint. That may need workers. */
bool nb_calls_replay(nb_calls *calls, nb_error *err);
/* The number of the last call. */
uint64_t nb_calls_count(const nb_calls *calls);

/* For any but a sample. It fills an empty answer. */
nb_rpc_code nb_calls_answer(nb_calls *calls, const nb_learn_call *call, nb_buffer *answer,
                            nb_error *err);
/* Fills the draws of a batch. */
nb_rpc_code nb_calls_sample(nb_calls *calls, const nb_sample_batch *samples,
                            const Nibble__V1__Weights *weights, nb_error *err);
