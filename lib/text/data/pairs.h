/* Where the prompt of a preference pair ends, and its answers start. The rules are TRL's. */
#pragma once

#include "text/tokenizer/encoding.h"

/* Takes from two texts the start that they share, and gives it. Each keeps at least its last
 * character, and a space before their first difference. */
nb_slice nb_take_shared_prompt(nb_slice texts[2]);

/* Whether two examples start with the same tokens that are no targets, and have no such others. */
bool nb_labels_make_pair(const nb_encoding *chosen, const nb_encoding *rejected);

/* Makes an empty `out` of the chosen answer's example and then the rejected one's. All their tokens
 * are targets from one place on: the first at which either had a target, or differs from the other
 * or from `prompt`, which may be NULL. Refuses answers that leave nothing to compare within
 * `max_length`. Errors call them by their `columns`. */
bool nb_join_pair(nb_encoding *out, const nb_encoding answers[2], const nb_tokens *prompt,
                  size_t max_length, const char *const columns[2], nb_error *err);
