/* GPT-2's spelling of bytes: each has a printable character, so a vocabulary can hold any bytes.
 * Bytes that print in Latin-1 stand for themselves. The other 68 are, in order, U+0100 and up. */
#pragma once

#include <stdint.h>

enum { NB_BYTE_LEVEL_END = 0x144 }; /* above every character that spells a byte */

static inline int32_t nb_byte_level_character(uint8_t byte)
{
    if (byte <= ' ')
        return 0x100 + byte;
    if (byte >= 0x7f && byte <= 0xa0)
        return 0x121 + (byte - 0x7f);
    return byte == 0xad ? 0x143 : byte;
}

/* The inverse, or -1 for a character that spells no byte. */
static inline int nb_byte_level_byte(int32_t code_point)
{
    if (code_point < 0x100)
        return nb_byte_level_character((uint8_t)code_point) == code_point ? code_point : -1;
    if (code_point < 0x121)
        return code_point - 0x100;
    if (code_point < 0x143)
        return 0x7f + (code_point - 0x121);
    return code_point == 0x143 ? 0xad : -1;
}
