/* What a job leaves in its output folder for people to use: its last adapter and its best one, each
 * with its card. Only an earlier adapter of the same job is ever replaced. Any other that is in
 * the way is refused before the first step, or else set aside. For the trainer's thread. */
#pragma once

#include "server/job/job.h"
#include "server/storage/output_folder.h"

/* For a job that starts at step one, before it is loaded: refuses a folder that holds an adapter,
 * unless that may be the job's own best, from before a kill, or a tokenizer that --add-tokens
 * would replace. */
bool nb_final_adapters_check_fresh(const nb_output_folder *output, const nb_job_settings *settings,
                                   nb_error *err);
/* For any job, once it is loaded: refuses a folder that holds another job's adapter, or before
 * the first step a tokenizer that the job would replace. */
bool nb_final_adapters_check_own(const nb_job *job, nb_output_folder *output, nb_error *err);
/* Whether the folder has all that the finished job wrote, undamaged. `checkpoint` is its last. */
bool nb_final_adapters_is_whole(const nb_job *job, nb_output_folder *output,
                                const char *checkpoint);

/* Brings best/ up to the job. One from a later step, which the job is about to take again, stays.
 */
bool nb_final_adapters_write_best(const nb_job *job, nb_output_folder *output, nb_error *err);
/* After the last step. */
bool nb_final_adapters_write(const nb_job *job, nb_output_folder *output, nb_error *err);
