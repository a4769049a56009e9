/* A row of any shape as a question: all but its last answer, if it has one. */
#pragma once

#include "text/chat/question.h"
#include "text/data/record.h"

typedef struct {
    const nb_tokenizer *tokenizer;
    const nb_chat *chat;
    const nb_tokens *end_tokens; /* all at which the model stops */
    const json_t *ignored_keys;  /* as in nb_conversation */
    const json_t *system;        /* a message for each chat to begin with, or NULL */
    bool prompts_are_chats;      /* for a "prompt" that no other column gives a shape */
} nb_asking;

/* Fills an empty `out`, which the caller frees even on failure. A pair's answer is the chosen one.
 */
bool nb_ask_record(const nb_asking *asking, nb_question *out, nb_data_record *record,
                   nb_error *err);
