/* Messages, from the many ways in which data sets write them to the one that templates expect.
 * What is given may be JSON in a string, and the conversation shares its parts. */
#pragma once

#include "text/chat/chat.h"

/* Appends a list of messages, which errors call `column`. `use` is for those without a mark. */
bool nb_conversation_add_list(nb_conversation *conversation, const json_t *messages,
                              const char *column, nb_message_use use, nb_error *err);
/* Whether a message, as it is given, is the system's or the user's. */
bool nb_message_is_prompt(const json_t *given);
/* Appends one message, consumes its content, a string, and lends the message. */
json_t *nb_conversation_add(nb_conversation *conversation, const char *role, json_t *content);
/* Puts a system message at the start, unless the same is there. Refuses if another is. */
bool nb_conversation_add_system(nb_conversation *conversation, const json_t *content,
                                nb_error *err);
