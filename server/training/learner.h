/* Has the fleet compute batches for a job, sums their gradients, and applies the optimizer. It
 * knows nothing of data or schedules: the training loop and a client's calls both drive it. For one
 * thread at a time. */
#pragma once

#include "server/training/live_job.h"

typedef struct nb_learner nb_learner;

/* Offers the job, which must be loaded, to the fleet. Borrows it. */
nb_learner *nb_learner_open(const nb_live_job *live, nb_error *err);
void nb_learner_free(nb_learner *learner); /* accepts NULL */

/* [value_count]: the sum that the next update applies and zeroes. */
int64_t *nb_learner_gradient(nb_learner *learner);

/* Opens a round at an adapter, which it borrows until the round is collected. It fills in the
 * round's tasks and encodings. */
void nb_learner_start_round(nb_learner *learner, nb_open_step round, const nb_adapter *adapter);
/* Waits for that round, and adds to gradient[value_count] and *loss_sum. */
bool nb_learner_collect(nb_learner *learner, int64_t *gradient, int64_t *loss_sum, nb_error *err);
/* For values of an adapter that have changed otherwise than by an update. */
void nb_learner_forget_adapter(nb_learner *learner);

/* The next step's time counts from now. */
void nb_learner_start_clock(nb_learner *learner);
/* After a round: updates the adapter, and completes the metrics. That finishes the step, unless it
 * is to be evaluated. */
bool nb_learner_update(nb_learner *learner, const nb_adam *adam, nb_drive drive,
                       nb_step_metrics *metrics, nb_error *err);
void nb_learner_finish_evaluated_step(nb_learner *learner, const nb_step_metrics *metrics);
