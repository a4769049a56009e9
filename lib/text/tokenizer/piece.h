/* Text on its way through the tokenizer. Each byte carries a mark, and whatever a stage makes from
 * a marked byte is marked too. That is how a loss mask follows the text to its tokens. */
#pragma once

#include <string.h>

#include "text/tokenizer/utf8.h"

/* A view of valid UTF-8. */
typedef struct {
    const char *text;
    const uint8_t *marks; /* [size], each 0 or 1 */
    size_t size;
    bool is_first; /* it starts where the whole text starts */
} nb_piece;

static inline nb_piece nb_piece_slice(nb_piece piece, size_t start, size_t end)
{
    return (nb_piece){piece.text + start, piece.marks + start, end - start,
                      piece.is_first && start == 0};
}

/* 1 if any byte in [start, end) is marked. */
static inline uint8_t nb_piece_mark(nb_piece piece, size_t start, size_t end)
{
    uint8_t mark = 0;
    for (size_t at = start; at < end; at++)
        mark |= piece.marks[at];
    return mark;
}

/* Where a stage writes its version of a piece. A zeroed struct is empty. */
typedef struct {
    nb_buffer text;
    nb_buffer marks;
} nb_rewrite;

void nb_rewrite_clear(nb_rewrite *out);
void nb_rewrite_free(nb_rewrite *out);
/* What has been written, in the place of `source`. */
nb_piece nb_rewrite_result(const nb_rewrite *out, nb_piece source);

/* Each appends. */
void nb_rewrite_copy(nb_rewrite *out, nb_piece piece);
void nb_rewrite_put(nb_rewrite *out, nb_character character, uint8_t mark);
void nb_rewrite_replacing(nb_rewrite *out, nb_piece piece, nb_character from, nb_character to);
