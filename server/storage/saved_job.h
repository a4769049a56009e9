/* What a checkpoint says of its job: the fingerprint, and what a resume carries on with. */
#pragma once

#include "server/fleet/roll.h"
#include "server/job/job.h"
#include "server/storage/checkpoints.h"

/* The "job" of checkpoint.json, which the caller releases. The fingerprint must be complete. */
json_t *nb_saved_job_format(const nb_job *job, const json_t *fingerprint,
                            const nb_device_history *devices, nb_drive drive);

/* The hub commit that the saved job used for this model, or NULL. Borrowed. */
const char *nb_saved_job_commit(const nb_found_checkpoint *checkpoint, const char *model);
nb_device_history nb_saved_job_devices(const nb_found_checkpoint *checkpoint);

nb_drive nb_saved_job_drive(const json_t *saved);
/* The calls in a learner's checkpoint or state, or 0 unless the folder holds a whole one. */
uint64_t nb_saved_job_call_count(const char *folder);

/* Puts a job that was just opened where the checkpoint stands, but for its arrays. Brings the
 * checkpoint's `job` up to date, which can from then on be read as a fingerprint. */
void nb_saved_job_resume(nb_job *job, nb_found_checkpoint *checkpoint);
/* After that: refuses a fingerprint that is another job's, and names the difference. */
bool nb_saved_job_check(const nb_found_checkpoint *checkpoint, const json_t *fingerprint,
                        bool may_extend, nb_error *err);
