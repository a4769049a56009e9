#include "text/tokenizer/piece.h"

void nb_rewrite_clear(nb_rewrite *out)
{
    nb_buffer_truncate(&out->text, 0);
    nb_buffer_truncate(&out->marks, 0);
}

void nb_rewrite_free(nb_rewrite *out)
{
    nb_buffer_free(&out->text);
    nb_buffer_free(&out->marks);
}

nb_piece nb_rewrite_result(const nb_rewrite *out, nb_piece source)
{
    return (nb_piece){out->text.data, (const uint8_t *)out->marks.data, out->text.size,
                      source.is_first};
}

void nb_rewrite_copy(nb_rewrite *out, nb_piece piece)
{
    nb_buffer_append(&out->text, piece.text, piece.size);
    nb_buffer_append(&out->marks, piece.marks, piece.size);
}

void nb_rewrite_put(nb_rewrite *out, nb_character character, uint8_t mark)
{
    nb_buffer_append(&out->text, character.bytes, character.size);
    memset(nb_buffer_extend(&out->marks, character.size), mark, character.size);
}

void nb_rewrite_replacing(nb_rewrite *out, nb_piece piece, nb_character from, nb_character to)
{
    size_t done = 0;
    const char *found;
    while ((found = memmem(piece.text + done, piece.size - done, from.bytes, from.size))) {
        size_t start = (size_t)(found - piece.text);
        nb_rewrite_copy(out, nb_piece_slice(piece, done, start));
        done = start + from.size;
        nb_rewrite_put(out, to, nb_piece_mark(piece, start, done));
    }
    nb_rewrite_copy(out, nb_piece_slice(piece, done, piece.size));
}
