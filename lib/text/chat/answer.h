/* The parts of an answer, which is a tidy message of the assistant, and whether the turn that a
 * template made of it still has them. */
#pragma once

#include "text/tokenizer/slice.h"

#define NB_REASONING_OPENS "<think>"
#define NB_REASONING_CLOSES "</think>"

/* It has no call, and nothing but whitespace as its content and its reasoning. */
bool nb_answer_is_empty(const json_t *answer);
/* From its own key, or else from between those tags in the content. Trimmed. */
nb_slice nb_answer_reasoning(const json_t *answer);
/* The content after any reasoning, trimmed. */
nb_slice nb_answer_reply(const json_t *answer);
/* A copy that has the reasoning at the start of its content under the key instead, or NULL if it
 * starts with none. */
json_t *nb_answer_with_reasoning_apart(const json_t *answer);
/* Whether any of its parts has that text. */
bool nb_answer_spells(const json_t *answer, const char *token);

/* From the least harm to the most. */
typedef enum { NB_LOSS_NONE, NB_LOSS_REASONING, NB_LOSS_ARGUMENTS, NB_LOSS_TEXT } nb_loss;

/* The worst that is missing from the turn. Templates may change whitespace and those tags. */
nb_loss nb_answer_loss(const json_t *answer, nb_slice turn);
