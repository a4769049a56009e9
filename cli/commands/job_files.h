/* The files on this machine that a job's settings stand for, and their names on a server. */
#pragma once

#include "job/settings.h"
#include "text/data/reader.h"

typedef struct {
    const char *setting; /* static */
    char *path, *name;
    size_t size_bytes;  /* 0 for a pipe */
    nb_row_range slice; /* zeros for all of it */
} nb_job_file;

/* A zeroed struct is empty. */
typedef struct {
    nb_job_file *items;
    size_t count;
    nb_list skip_lines; /* the settings', with those names */
} nb_job_files;

/* It downloads any data set of the hub. The caller frees the files even on failure. */
bool nb_job_files_find(nb_job_files *files, const nb_job_settings *settings, nb_error *err);
void nb_job_files_free(nb_job_files *files);
