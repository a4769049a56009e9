/* What tells a job from any other, so that only the same job resumes from a checkpoint: an object
 * with its "settings", and hashes of its "contents". Files are known by their content, so they may
 * move. */
#pragma once

#include <jansson.h>

#include "server/job/job.h"

/* Of a job that has not taken a step. The caller frees it, and adds the rest as it is loaded. */
json_t *nb_fingerprint_of_job(const nb_job *job);
void nb_fingerprint_add_data(json_t *fingerprint, const nb_job *job);
void nb_fingerprint_add_base(json_t *fingerprint, const nb_packed_model *base);

nb_hash nb_fingerprint_weights(const nb_packed_model *base);
bool nb_fingerprints_share_base(const json_t *a, const json_t *b);

/* Of one that is complete. A setting that is added to nibble changes no id while it has its
 * default. */
nb_hash_text nb_fingerprint_id(const json_t *fingerprint, const nb_model_config *config);

/* Gives one that an earlier nibble saved the defaults of the settings that it lacks. This comes
 * before the functions below. */
void nb_fingerprint_add_defaults(json_t *saved, const nb_model_config *config);
nb_objective nb_fingerprint_objective(const json_t *saved);
/* The steps that the saved job was to take, on this job's data. */
int32_t nb_fingerprint_length(const json_t *saved, const nb_job *job);

/* The gravest first. */
typedef enum {
    NB_UNKNOWN_SETTING, /* which a later nibble saved */
    NB_OTHER_SETTING,
    NB_OTHER_CONTENT,
    NB_OTHER_EXAMPLES,
    NB_OTHER_LENGTH,
    NB_NO_DIFFERENCE,
} nb_difference;

/* Names a difference in `description`. What `current` has yet to be given is not compared. */
nb_difference nb_fingerprint_compare(nb_error *description, const json_t *saved,
                                     const json_t *current);
