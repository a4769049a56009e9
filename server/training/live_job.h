/* A job with all that it runs on, as its thread, the status and the calls share it. */
#pragma once

#include "server/fleet/exchange.h"
#include "server/job/activity.h"
#include "server/storage/checkpoint_saver.h"

/* Borrowed until the job is freed. */
typedef struct {
    const char *name;
    nb_job_settings settings;
    const char *commit; /* that a hub model must be at; or NULL for that of the checkpoint */
    bool is_driven;
    const char *uploads; /* or NULL */
    const char *output;
    nb_save_options saving;
    double audit_fraction;
    int thread_count;
    nb_activity *activity;
} nb_live_job_options;

typedef struct {
    nb_live_job_options options;
    nb_output_folder *output;
    nb_job *job; /* its base may be read once it is loaded */
    nb_found_checkpoint resumed;
    json_t *fingerprint;
    /* These two are NULL until it has joined a fleet. */
    nb_exchange *exchange;
    nb_checkpoint_saver *saver;
} nb_live_job;

/* Claims the output folder, checks the settings and takes up the newest checkpoint. */
nb_live_job *nb_live_job_open(const nb_live_job_options *options, nb_error *err);
/* From then on its status can be taken, and it can be controlled. Borrows the fleet. */
void nb_live_job_join(nb_live_job *live, nb_fleet *fleet);
void nb_live_job_free(nb_live_job *live); /* accepts NULL */

/* The data comes first, so that a mistake in it shows before the weights are even downloaded. */
bool nb_live_job_load_data(nb_live_job *live, nb_error *err);
/* Borrows the base, and leaves the job ready for its next step. */
bool nb_live_job_meet_base(nb_live_job *live, const nb_packed_model *base, nb_error *err);

bool nb_live_job_has_steps_left(const nb_live_job *live);
/* For a process that is about to die: saves the last finished step, and lets no other finish. */
void nb_live_job_suspend(const nb_live_job *live);
