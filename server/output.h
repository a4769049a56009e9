/* A job's output folder, which one server holds at a time. */
#pragma once

#include "base/error.h"
#include "server/report.h"

typedef struct nb_output nb_output;

/* Creates and locks the folder. Refuses one that another server holds or that has an adapter in it,
 * and then touches nothing. */
nb_output *nb_output_open(const char *folder, nb_error *err);
void nb_output_free(nb_output *output); /* accepts NULL */

const char *nb_output_folder(const nb_output *output);
/* The path of a file in the folder. The caller frees it. */
char *nb_output_path(const nb_output *output, const char *name);

/* Adds a line to metrics.jsonl. The first one replaces what an unfinished run left there. */
bool nb_output_log_step(nb_output *output, const nb_step_metrics *metrics, nb_error *err);
