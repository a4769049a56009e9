/* Unicode's normalization form C. */
#pragma once

#include "text/tokenizer/piece.h"

/* Appends the normalized piece. A character and the combining characters that follow it are marked
 * as one, since they may be reordered or fused. */
void nb_rewrite_nfc(nb_rewrite *out, nb_piece piece);
