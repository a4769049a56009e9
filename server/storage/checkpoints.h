/* The checkpoints/ folder of a job's output. Each checkpoint in it is a folder that PEFT can load,
 * with the optimizer's moments and a versioned manifest of checksums beside the adapter. */
#pragma once

#include <jansson.h>

#include "job/evaluation.h"
#include "job/output_layout.h"
#include "job/references.h"
#include "model/export/card.h"

/* All that a job needs to go on after `step`, which also fixes the data position. Borrowed. */
typedef struct {
    int32_t step;
    const json_t *job; /* an object, which is stored as it is; see saved_job.h */
    const nb_model_config *config;
    const char *base_model;
    const nb_adapter *adapter;
    const float *moments; /* [2 * adapter->value_count] */
    nb_best best;
    const float *best_values; /* [adapter->value_count]; read only if there is a best step */
    nb_reference_losses references;
    const nb_card *card; /* or NULL; a resume does not need it, so it has no checksum */
} nb_checkpoint_content;

/* Commits atomically and durably, replacing any checkpoint of the same step, and only then prunes
 * all but the three newest whole ones. A failure or a kill at any point loses nothing that was
 * saved. Returns the checkpoint's path, which the caller frees, or NULL. With a path, err's
 * message is empty, or names something old that could not be removed. */
char *nb_checkpoints_write(const char *output_folder, const nb_checkpoint_content *state,
                           nb_error *err);

typedef struct {
    int32_t step; /* 0 if there is no checkpoint, and then nothing else is set */
    char *path;
    json_t *job;
    nb_best best;
    int version; /* of its format */
} nb_found_checkpoint;

/* Finds the newest checkpoint whose files all match their checksums, warning of each damaged one
 * that it passes over. It writes nothing. Fails for one that cannot be read or has a newer
 * format, and if all are damaged. */
bool nb_checkpoints_find(nb_found_checkpoint *found, const char *output_folder, nb_error *err);
void nb_found_checkpoint_free(nb_found_checkpoint *found); /* accepts a zeroed struct */

/* Overwrites adapter->values, moments[2 * adapter->value_count] and, if the checkpoint has a best
 * step, best_values[adapter->value_count]. Sets `references` to any that it has, which the
 * caller frees. Fails if its adapter has another shape. */
bool nb_checkpoints_load(const nb_found_checkpoint *found, const nb_model_config *config,
                         nb_adapter *adapter, float *moments, float *best_values,
                         nb_reference_losses *references, nb_error *err);

/* -- One that has a folder of its own, under any name -- */

/* Makes the folder. It is whole only once this has returned. */
bool nb_checkpoint_write_files(const char *folder, const nb_checkpoint_content *state,
                               nb_error *err);
/* Fills moments[2 * value_count]. */
bool nb_checkpoint_read_moments(float *moments, int64_t value_count, const char *folder,
                                nb_error *err);
