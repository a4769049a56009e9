/* The subcommands, a file each. Results go to standard output, and all else to the log. */
#pragma once

#include "cli/options/options.h"

typedef bool nb_command_function(const nb_options *options, nb_error *err);

typedef struct {
    const char *name;
    const char *summary;
    nb_command_function *run;
} nb_command;

extern const nb_command nb_commands[NB_COMMAND_COUNT];

nb_command_function nb_run_train, nb_run_server, nb_run_worker, nb_run_status;
nb_command_function nb_run_pause, nb_run_resume, nb_run_save, nb_run_stop, nb_run_drain;
nb_command_function nb_run_fetch, nb_run_credentials, nb_run_import;
nb_command_function nb_run_submit, nb_run_jobs;
nb_command_function nb_run_data, nb_run_eval, nb_run_generate, nb_run_bench, nb_run_selftest;
nb_command_function nb_run_quantize, nb_run_merge, nb_run_plan;
