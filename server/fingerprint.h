/* What a checkpoint records of its job, so that only the same job resumes from it. Files are known
 * by their content, so they may move. */
#pragma once

#include <jansson.h>

#include "server/job.h"

/* Of a job that has not taken a step. It covers the base once that is packed. The caller frees it.
 */
json_t *nb_fingerprint_of_job(const nb_job *job);
void nb_fingerprint_add_base(json_t *fingerprint, const nb_packed_model *base);

/* Names the first difference. What either side does not record is not compared, so that a later
 * version can record more. */
bool nb_fingerprint_check(const json_t *saved, const json_t *current, const char *output_folder,
                          nb_error *err);

/* The hub commit that the saved job used for this model, or NULL. Borrowed. */
const char *nb_fingerprint_commit(const json_t *saved, const char *model);
