/* The training loop: opens each step to the fleet, sums what comes back, and updates the adapter.
 */
#pragma once

#include "server/exchange.h"
#include "server/job.h"
#include "server/output.h"

/* Waits for workers, and runs every step on job->adapter. The job's base must be packed. */
bool nb_train(nb_job *job, nb_exchange *exchange, nb_output *output, int thread_count,
              nb_error *err);
