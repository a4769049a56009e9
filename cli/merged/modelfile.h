/* Ollama's Modelfile. Ollama renders chats by a Go template, and without one guesses it from among
 * its own. */
#pragma once

#include "cli/merged/chat_pattern.h"

/* Borrows everything. */
typedef struct {
    const nb_chat_pattern *pattern; /* or NULL for a model that continues plain text */
    const char *start_token;        /* which Ollama adds by itself, or "" */
    nb_list end_tokens;
    int32_t trained_length; /* the most tokens that an example could have, or 0 */
} nb_modelfile;

void nb_modelfile_format(nb_buffer *out, const nb_modelfile *modelfile);
