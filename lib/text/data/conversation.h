/* Every shape of chat, as the one that templates take. */
#pragma once

#include "text/chat/chat.h"
#include "text/data/shape.h"

/* `ignored_keys` is as in nb_conversation. The caller frees the conversation even on failure. */
bool nb_conversation_of_row(nb_conversation *conversation, const nb_row *row,
                            const json_t *ignored_keys, nb_error *err);
/* Likewise for each answer of a pair. Whatever comes before the answer is only its prompt. */
bool nb_conversations_of_pair(nb_conversation conversations[2], const nb_row *row,
                              const json_t *ignored_keys, nb_error *err);
