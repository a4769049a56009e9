/* Makes a merged model render, tokenize and stop in transformers as its adapter did in training. */
#pragma once

#include "job/trained.h"

/* Borrows everything. */
typedef struct {
    const char *adapter;
    const nb_training_record *record; /* zeroed for another trainer's adapter */
    const nb_job_settings *settings;
} nb_merged_text;

/* The `amend` of nb_merge_options, for an nb_merged_text. A file that is right keeps its bytes. */
bool nb_amend_merged_text(void *merged_text, const char *folder, json_t *config_json,
                          nb_error *err);
