/* Makes a merged model render, tokenize and stop in transformers as its adapter did in training. */
#pragma once

#include "job/trained.h"

#define NB_GENERATION_FILE "generation_config.json"
#define NB_END_TOKENS_KEY "eos_token_id"

/* Borrows everything. */
typedef struct {
    const char *adapter;
    const nb_training_record *record; /* zeroed for another trainer's adapter */
    const nb_job_settings *settings;
    bool is_raw; /* it learned to continue plain text, and no template has been given since */
} nb_merged_text;

/* The `amend` of nb_merge_options, for an nb_merged_text. A file that is right keeps its bytes. */
bool nb_amend_merged_text(void *merged_text, const char *folder, json_t *config_json,
                          nb_error *err);
