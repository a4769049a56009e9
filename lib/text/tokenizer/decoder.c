#include "text/tokenizer/decoder.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "text/tokenizer/byte_level.h"

static const char *const step_names[NB_DECODE_STEP_COUNT] = {"Replace", "ByteFallback", "Fuse",
                                                             "Strip", "ByteLevel"};

static bool read_strip(nb_decoder *decoder, const json_t *component, nb_error *err)
{
    if (!decoder->has[NB_DECODE_FUSE])
        return nb_fail_unsupported(err, "the decoder Strip without Fuse before it");
    if (json_integer_value(nb_json_get(component, "stop")) != 0)
        return nb_fail_unsupported(err, "the decoder Strip with a stop");
    decoder->strip_count = json_integer_value(nb_json_get(component, "start"));
    return nb_component_character(&decoder->stripped, component, "content", err);
}

static bool read_step(void *context, const json_t *component, const char *type, nb_error *err)
{
    nb_decoder *decoder = context;
    int step = 0;
    while (step < NB_DECODE_STEP_COUNT && strcmp(type, step_names[step]) != 0)
        step++;
    if (step == NB_DECODE_STEP_COUNT)
        return nb_fail_unsupported(err, "the decoder %.40s", type);
    for (int other = step == NB_DECODE_BYTE_LEVEL ? 0 : step; other < NB_DECODE_STEP_COUNT; other++)
        if (decoder->has[other])
            return nb_fail_unsupported(err, "the decoder %s after %s", type, step_names[other]);

    decoder->has[step] = true;
    if (step == NB_DECODE_REPLACE)
        return nb_component_replace(&decoder->from, &decoder->to, component, err);
    return step != NB_DECODE_STRIP || read_strip(decoder, component, err);
}

bool nb_decoder_read(nb_decoder *decoder, const json_t *component, nb_error *err)
{
    decoder->is_absent = !component;
    return nb_component_each(component, "decoders", read_step, decoder, err);
}

/* A token with a character that spells no byte, as an added one may have, stands for itself. */
static void append_spelled_bytes(nb_buffer *bytes, nb_spelling token)
{
    size_t start = bytes->size;
    for (size_t at = 0; at < token.size; at += nb_utf8_size(token.text[at])) {
        int byte = nb_byte_level_byte(nb_utf8_code_point(token.text + at));
        if (byte < 0) {
            nb_buffer_truncate(bytes, start);
            nb_buffer_append(bytes, token.text, token.size);
            return;
        }
        *(uint8_t *)nb_buffer_extend(bytes, 1) = (uint8_t)byte;
    }
}

static void decode_byte_level(nb_buffer *out, const nb_spelling *tokens, size_t count)
{
    nb_buffer bytes = {0};
    for (size_t i = 0; i < count; i++)
        append_spelled_bytes(&bytes, tokens[i]);
    nb_utf8_append_repaired(out, bytes.data, bytes.size);
    nb_buffer_free(&bytes);
}

/* The byte of a token like <0xE4>, or -1. */
static int fallback_byte(nb_spelling token)
{
    const char *text = token.text;
    if (token.size != 6 || memcmp(text, "<0x", 3) != 0 || !isxdigit((unsigned char)text[3]) ||
        !isxdigit((unsigned char)text[4]) || text[5] != '>')
        return -1;
    return (int)strtol(text + 3, NULL, 16);
}

/* If a run of byte tokens is not wholly valid, each of them becomes U+FFFD. */
static void flush_bytes(nb_buffer *out, nb_buffer *bytes)
{
    if (nb_utf8_valid_size(bytes->data, bytes->size) == bytes->size)
        nb_buffer_append(out, bytes->data, bytes->size);
    else
        for (size_t i = 0; i < bytes->size; i++)
            nb_buffer_append_text(out, NB_REPLACEMENT_CHARACTER);
    nb_buffer_truncate(bytes, 0);
}

static bool starts_with(const char *text, size_t size_bytes, nb_character character)
{
    return size_bytes >= character.size && memcmp(text, character.bytes, character.size) == 0;
}

static void append_replacing(const nb_decoder *decoder, nb_buffer *out, nb_spelling token)
{
    for (size_t at = 0, size; at < token.size; at += size) {
        size = nb_utf8_size(token.text[at]);
        if (decoder->has[NB_DECODE_REPLACE] && starts_with(token.text + at, size, decoder->from))
            nb_buffer_append(out, decoder->to.bytes, decoder->to.size);
        else
            nb_buffer_append(out, token.text + at, size);
    }
}

/* Strips the text that starts at `start` in the buffer. */
static void strip(const nb_decoder *decoder, nb_buffer *out, size_t start)
{
    size_t kept = start;
    for (int64_t i = 0; i < decoder->strip_count &&
                        starts_with(out->data + kept, out->size - kept, decoder->stripped);
         i++)
        kept += decoder->stripped.size;
    memmove(out->data + start, out->data + kept, out->size - kept);
    nb_buffer_truncate(out, out->size - (kept - start));
}

static void decode_characters(const nb_decoder *decoder, nb_buffer *out, const nb_spelling *tokens,
                              size_t count)
{
    size_t start = out->size;
    nb_buffer bytes = {0};
    for (size_t i = 0; i < count; i++) {
        int byte = decoder->has[NB_DECODE_BYTE_FALLBACK] ? fallback_byte(tokens[i]) : -1;
        if (byte >= 0) {
            *(uint8_t *)nb_buffer_extend(&bytes, 1) = (uint8_t)byte;
            continue;
        }
        flush_bytes(out, &bytes);
        if (decoder->is_absent && i > 0)
            nb_buffer_append_text(out, " ");
        append_replacing(decoder, out, tokens[i]);
    }
    flush_bytes(out, &bytes);
    nb_buffer_free(&bytes);
    strip(decoder, out, start);
}

void nb_decode(const nb_decoder *decoder, nb_buffer *out, const nb_spelling *tokens, size_t count)
{
    nb_buffer_append_text(out, ""); /* no tokens still make a string */
    if (decoder->has[NB_DECODE_BYTE_LEVEL])
        decode_byte_level(out, tokens, count);
    else
        decode_characters(decoder, out, tokens, count);
}
