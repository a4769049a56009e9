/* What the name of a column, or of a message's key, says of its value. Data sets spell one thing in
 * many ways, so a name is known by its words: "history", "chatHistory", "conversation_history". */
#pragma once

#include "text/tokenizer/slice.h"

/* Gemma 4 lets a message with calls hold their results, under this key. */
#define NB_OWN_RESULTS "tool_responses"

typedef enum {
    NB_HOLDS_NOTHING, /* that training needs, as far as the name tells */
    NB_HOLDS_PREFERENCE,
    NB_HOLDS_MEDIA,
    NB_HOLDS_PROMPT,
    NB_HOLDS_REASONING,
    NB_HOLDS_QUESTION, /* part of one; beside a whole chat or text, only a note of its source */
    NB_HOLDS_ANSWER,
    NB_HOLDS_COUNT
} nb_content_kind;

nb_content_kind nb_key_holds(nb_slice key);

/* Takes a word of snake_case, kebab-case or camelCase, which is empty between two separators. */
nb_slice nb_key_take_word(nb_slice *key);
