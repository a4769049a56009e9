/* An answer that cannot be trained where the whole chat has it gets an example of its own: the
 * prompt that inference gives for it, and then its turn. */
#pragma once

#include "text/chat/encoder.h"

/* Whether the two must be tokenized apart. The line end after an opened reasoning would join the
 * turn's white space in one token, and the model would never meet the prompt's own last token. */
bool nb_turn_needs_seam(const nb_template *template, nb_slice prompt, nb_slice turn);

/* `index` is the answer's place among the messages. */
bool nb_add_own_example(const nb_encoder *e, nb_encoding *out, size_t index, nb_error *err);
