/* A translation as people read it. */
#pragma once

#include "base/buffer.h"
#include "cli/import/translation.h"

/* Appends the job file, with what was left out as comments at its end. */
void nb_job_text_write(nb_buffer *text, const nb_translation *t, const char *path);
/* Logs what was left out, with a warning for whatever changes the adapter. */
void nb_job_text_log(const nb_translation *t);
