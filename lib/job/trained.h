/* An adapter answers as it learned to only with the base, the format, the tokens, the chat template
 * and the variables of its job. They fill in what the user leaves out, for every command that takes
 * one. */
#pragma once

#include "job/settings.h"
#include "model/adapter/training_record.h"
#include "model/hub/source.h"

typedef struct {
    nb_training_record record; /* zeroed unless the adapter has one */
    bool is_raw;               /* it learned to continue plain text */
    json_t *added_tokens;      /* as nb_add_tokens gives them */

    /* What the settings borrow. */
    json_t *peft_config;
    nb_buffer chat_template;
    nb_list variables, token_texts;
} nb_trained;

/* Opens the model as nb_model_source_open_at and nb_model_source_config do, and completes the
 * settings. `adapter` is a folder or NULL, and `commit`, unless NULL, beats the recorded one. Logs
 * what it takes over. Whatever the result, the caller frees `trained`, after the settings' last
 * use. */
nb_model_source *nb_trained_open(nb_trained *trained, nb_job_settings *settings,
                                 const char *adapter, const char *commit, nb_model_config *config,
                                 nb_buffer *config_json, nb_error *err);
void nb_trained_free(nb_trained *trained); /* accepts a zeroed struct */

/* Fetches the weights. The caller releases their digest. */
json_t *nb_digest_base(nb_model_source *source, const nb_model_config *config, nb_error *err);
