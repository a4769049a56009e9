#include "text/tokenizer/utf8.h"

#include <utf8proc.h>

nb_character nb_utf8_character(int32_t code_point)
{
    nb_character character = {0};
    character.size = (size_t)utf8proc_encode_char(code_point, (uint8_t *)character.bytes);
    return character;
}

size_t nb_utf8_valid_size(const char *text, size_t size_bytes)
{
    const uint8_t *bytes = (const uint8_t *)text;
    size_t at = 0;
    while (at < size_bytes) {
        int32_t code_point;
        utf8proc_ssize_t left = (utf8proc_ssize_t)(size_bytes - at);
        utf8proc_ssize_t size =
            bytes[at] < 0x80 ? 1 : utf8proc_iterate(bytes + at, left, &code_point);
        if (size < 0)
            break;
        at += (size_t)size;
    }
    return at;
}

/* A broken character is the longest start of a valid one, or else one byte (Unicode, table 3-7). */
static size_t broken_character_size(const char *text, size_t size_bytes)
{
    uint8_t lead = (uint8_t)text[0];
    if (lead < 0xe0 || lead > 0xf4 || size_bytes < 2)
        return 1;
    uint8_t second = (uint8_t)text[1];
    uint8_t lowest = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t highest = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    if (second < lowest || second > highest)
        return 1;
    return size_bytes > 2 && nb_utf8_is_continuation(text[2]) ? 3 : 2;
}

void nb_utf8_append_repaired(nb_buffer *out, const char *text, size_t size_bytes)
{
    for (size_t at = 0; at < size_bytes;) {
        size_t valid_bytes = nb_utf8_valid_size(text + at, size_bytes - at);
        nb_buffer_append(out, text + at, valid_bytes);
        at += valid_bytes;
        if (at < size_bytes) {
            nb_buffer_append_text(out, NB_REPLACEMENT_CHARACTER);
            at += broken_character_size(text + at, size_bytes - at);
        }
    }
}

bool nb_is_white_space(int32_t code_point)
{
    if ((code_point >= '\t' && code_point <= '\r') || code_point == 0x85)
        return true;
    utf8proc_category_t category = utf8proc_category(code_point);
    return category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
           category == UTF8PROC_CATEGORY_ZP;
}
