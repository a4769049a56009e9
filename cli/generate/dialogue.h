/* A chat on the terminal. */
#pragma once

#include "cli/generate/answerer.h"

/* Before any thread is started: from now on Ctrl-C is the chat's, once that has begun. */
void nb_dialogue_take_signals(void);

/* Answers each line of standard input, until its end. `system` may be NULL. */
bool nb_dialogue_run(nb_answerer *answerer, const nb_chat *chat, const json_t *system,
                     nb_error *err);
