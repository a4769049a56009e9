/* A job's output folder, which one server holds at a time, and its record of the steps:
 * metrics.jsonl, and the same for TensorBoard. Thread-safe. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "job/output_layout.h"
#include "server/storage/metrics.h"

typedef struct nb_output_folder nb_output_folder;

/* Creates and locks the folder. Refuses one that another server holds, and then touches nothing. */
nb_output_folder *nb_output_folder_open(const char *folder, nb_error *err);
void nb_output_folder_free(nb_output_folder *output); /* accepts NULL */

/* The name that the folder was given, which by now may be another folder's. Never write by it. */
const char *nb_output_folder_name(const nb_output_folder *output);
/* A path that leads into the folder that was locked, whatever has become of its name. `name` may
 * be NULL, for the folder itself. The caller frees it. */
char *nb_output_folder_path(const nb_output_folder *output, const char *name);
/* The text, with such paths as a person knows them. The caller frees it. */
char *nb_output_folder_shown(const nb_output_folder *output, const char *text);
/* The same for the message that err holds. Returns false. */
bool nb_output_folder_fail(const nb_output_folder *output, nb_error *err);

/* Fails if the folder was removed, or emptied so that another job may have taken it. */
bool nb_output_folder_check(nb_output_folder *output, nb_error *err);
/* Comes before any write. As the check, but locks again a folder that no other job has taken. */
bool nb_output_folder_hold(nb_output_folder *output, nb_error *err);
/* Makes a new folder for files that are in the job's way, but may be the only copy of something.
 * The caller frees its path. */
char *nb_output_folder_make_set_aside(const nb_output_folder *output, nb_error *err);

/* Replaces `text` with the whole lines of the steps up to this one. */
bool nb_output_folder_read_metrics(nb_output_folder *output, nb_buffer *text, int32_t last_step,
                                   nb_error *err);
/* Once, for a resumed job: starts the history with those lines. It changes no file. */
bool nb_output_folder_recall(nb_output_folder *output, int32_t last_step, nb_error *err);
/* The line of a step, or a zeroed struct if it cannot be read. */
nb_step_metrics nb_output_folder_find_step(nb_output_folder *output, int32_t step);
/* Drops the lines of later steps, which are about to be taken again, and any that are damaged.
 * TensorBoard gets the hyperparameters. */
bool nb_output_folder_rewind(nb_output_folder *output, int32_t last_step,
                             const json_t *hyperparameters, nb_error *err);
/* So that the history has it before the line of step 1 brings it. */
void nb_output_folder_note_initial_eval_loss(nb_output_folder *output, double loss);
/* Adds a line. If the disk is full, it is kept in memory and written with a later one. */
void nb_output_folder_log_step(nb_output_folder *output, const nb_step_metrics *metrics);
/* A summary of the lines that were recalled or added. */
nb_history nb_output_folder_history(nb_output_folder *output);
/* The same, as it was after a step. */
nb_history nb_output_folder_history_at(nb_output_folder *output, int32_t step);
/* Returns once every line is on disk. */
bool nb_output_folder_sync(nb_output_folder *output, nb_error *err);
