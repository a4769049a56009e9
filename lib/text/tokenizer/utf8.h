/* UTF-8 as the tokenizers library reads it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/buffer.h"

#define NB_REPLACEMENT_CHARACTER "\xef\xbf\xbd"

/* One character, as bytes. */
typedef struct {
    char bytes[4];
    size_t size;
} nb_character;

/* The bytes in the character of valid text that starts with `lead`. */
static inline size_t nb_utf8_size(char lead)
{
    uint8_t byte = (uint8_t)lead;
    return byte < 0x80 ? 1 : byte < 0xe0 ? 2 : byte < 0xf0 ? 3 : 4;
}

static inline bool nb_utf8_is_continuation(char byte)
{
    return ((uint8_t)byte & 0xc0) == 0x80;
}

/* The first character of valid text. */
static inline int32_t nb_utf8_code_point(const char *text)
{
    size_t size = nb_utf8_size(text[0]);
    int32_t code_point = (uint8_t)text[0] & (size == 1 ? 0x7f : 0xff >> (size + 1));
    for (size_t i = 1; i < size; i++)
        code_point = code_point << 6 | (text[i] & 0x3f);
    return code_point;
}

nb_character nb_utf8_character(int32_t code_point);

/* The size of the longest start of the text that is valid. */
size_t nb_utf8_valid_size(const char *text, size_t size_bytes);
/* Appends the text with a U+FFFD for each broken character. */
void nb_utf8_append_repaired(nb_buffer *out, const char *text, size_t size_bytes);

/* Unicode's White_Space property. */
bool nb_is_white_space(int32_t code_point);
