/* What `nibble data` shows a person, on standard output. */
#pragma once

#include "job/settings.h"

typedef struct {
    const nb_dataset *dataset;     /* what is trained on */
    const nb_dataset *held_out;    /* or NULL */
    const nb_tokenizer *tokenizer; /* or NULL, and then ids are shown */
    const nb_job_settings *job;
    double saved_share;  /* of its tokens, which are not computed */
    int32_t shown_count; /* of examples, or of pairs */
    bool has_colour;
} nb_data_view;

void nb_data_view_print(const nb_data_view *view);
