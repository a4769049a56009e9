/* What a model is asked, and the answer that it is held to. */
#pragma once

#include "text/chat/chat.h"

/* A zeroed struct is empty. */
typedef struct {
    nb_tokens prompt;
    nb_tokens end_tokens; /* with which the template ends an answer or a call */
    bool is_chat;
    bool has_answer;
    nb_buffer expected;
    /* Of a chat: the answer as the template writes it, with any markup of its own; or empty. */
    nb_buffer written;
} nb_question;

void nb_question_free(nb_question *question);

/* Fills an empty `out`. A last message of the assistant is left off, and becomes the answer. The
 * caller frees `out` even on failure. `end_tokens` are all at which the model stops. */
bool nb_chat_ask(const nb_chat *chat, nb_question *out, const nb_conversation *conversation,
                 const nb_tokens *end_tokens, nb_error *err);

/* What a model's text says after any reasoning, trimmed. Empty if the reasoning never ends. */
nb_slice nb_chat_reply(const nb_chat *chat, nb_slice text);
/* Whether the text is the answer, but for whitespace around them, and in a chat any reasoning. */
bool nb_question_is_answered_by(const nb_question *question, const nb_chat *chat, nb_slice text);
