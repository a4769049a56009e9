/* Decides when a job is saved, and writes its checkpoints off the step's path. Thread-safe. */
#pragma once

#include "server/fleet/exchange.h"
#include "server/job/job.h"
#include "server/storage/checkpoints.h"
#include "server/storage/output_folder.h"

typedef struct {
    int32_t steps;  /* save every so many; 0 for never */
    double seconds; /* save what has been unsaved for this long; 0 for never */
} nb_save_options;

typedef struct nb_checkpoint_saver nb_checkpoint_saver;

/* Borrows the first four. The exchange is told while the job cannot be saved. `resumed` is the
 * checkpoint that the job stands at, if any. */
nb_checkpoint_saver *nb_checkpoint_saver_start(nb_job *job, nb_output_folder *output,
                                               nb_exchange *exchange, const json_t *fingerprint,
                                               const nb_found_checkpoint *resumed,
                                               const nb_save_options *options);
/* Finishes a checkpoint that is being written. Accepts NULL. */
void nb_checkpoint_saver_free(nb_checkpoint_saver *saver);

/* For the trainer, after each step. If a checkpoint is due it only copies the state, unless the one
 * before is still being written. A failure is a warning: the job goes on, and may be saved later.
 */
void nb_checkpoint_saver_step_done(nb_checkpoint_saver *saver, int32_t step);

/* Returns once the last finished step is in a checkpoint. `path`, unless NULL, receives its folder
 * to free, or NULL if no step has finished. */
bool nb_checkpoint_saver_save(nb_checkpoint_saver *saver, char **path, nb_error *err);
int32_t nb_checkpoint_saver_saved_step(nb_checkpoint_saver *saver);
uint64_t nb_checkpoint_saver_saved_call_count(nb_checkpoint_saver *saver);
