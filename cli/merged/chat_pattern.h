/* What a chat template writes around the messages of a plain chat, found by rendering some. It is
 * enough to say the same in another template language. With U for the user's message, A for an
 * answer and S for the system message, a prompt is
 *
 *     opening U  (before_answer A before_question U)*  asking
 *
 * S goes before the first U or the last. The text before that U is then
 * `before_system S after_system`. */
#pragma once

#include "text/chat/template.h"

typedef enum { NB_SYSTEM_REFUSED, NB_SYSTEM_FIRST, NB_SYSTEM_LAST } nb_system_place;

/* Whose messages lose their whitespace on one side. */
typedef struct {
    bool system, user, assistant;
} nb_trimmed_roles;

/* Owns its texts. Those that do not apply are NULL. */
typedef struct {
    char *opening, *before_answer, *before_question, *asking;

    nb_system_place system_place;
    char *before_system; /* at the start of the prompt */
    char *before_late_system, *after_system;

    /* An earlier answer that has a </think> loses all up to that, and perhaps the line ends after
     * it. Or else it stays whole, after a text of its own. */
    bool drops_reasoning, drops_line_ends;
    char *before_reasoning;

    nb_trimmed_roles trims_start, trims_end;
    bool skips_line_ends; /* at the start of any answer */
} nb_chat_pattern;

/* False if the template does anything else. Whatever the result, the caller frees the pattern. */
bool nb_chat_pattern_find(nb_chat_pattern *pattern, const nb_renderer *renderer);
void nb_chat_pattern_free(nb_chat_pattern *pattern);
