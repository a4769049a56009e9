/* The text that a model gives for a question, as it grows. */
#pragma once

#include "text/chat/question.h"

typedef struct {
    const nb_tokenizer *tokenizer;
    nb_tokens end_tokens; /* besides each question's own */
    nb_list stops;
    int32_t max_new_tokens;
} nb_reply_rules;

typedef enum { NB_REPLY_GROWING, NB_REPLY_ENDED, NB_REPLY_CUT } nb_reply_state;

/* Owns all that it has. It starts zeroed, but for the first two. */
typedef struct {
    nb_question question;
    int64_t id; /* keys its draws */
    nb_reply_state state;
    nb_tokens tokens;
    size_t printed_bytes;
} nb_reply;

void nb_reply_free(nb_reply *reply);

/* Adds a token, and sets the state. */
void nb_reply_add(nb_reply *reply, const nb_reply_rules *rules, int32_t token);
/* Fills an empty buffer with its text up to any stop string. While it grows, that lacks what may
 * yet change. */
void nb_reply_text(nb_buffer *text, const nb_reply *reply, const nb_reply_rules *rules);
/* Writes to standard output what it has not yet written of that text. */
void nb_reply_print(nb_reply *reply, const nb_reply_rules *rules);
/* An object for --json, which the caller owns. */
json_t *nb_reply_json(const nb_reply *reply, const nb_reply_rules *rules);
