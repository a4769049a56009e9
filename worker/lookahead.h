/* While the devices compute for one job, fetches the adapter of the job that the server foretells.
 */
#pragma once

#include "worker/held_jobs.h"

typedef struct nb_lookahead nb_lookahead;

/* Until it is stopped, its thread has the held jobs to itself, but for `current`. */
nb_lookahead *nb_lookahead_start(nb_held_jobs *held, uint64_t current);
/* Downloads that it has started go on. Accepts NULL. */
void nb_lookahead_stop(nb_lookahead *lookahead);
