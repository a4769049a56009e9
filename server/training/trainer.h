/* The training loop of a job that has data: batches, schedule and evaluations, on a learner. */
#pragma once

#include "server/training/live_job.h"

/* Waits for workers, and runs the steps that the job has left. Its base must be packed. False if it
 * fails, or if the job is ended before that. */
bool nb_train(const nb_live_job *live, nb_error *err);
