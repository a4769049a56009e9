/* The "decoder" of tokenizer.json, which turns tokens' spellings back into text. It is ByteLevel,
 * or any of Replace, ByteFallback, Fuse and Strip in that order, or absent. */
#pragma once

#include "text/tokenizer/component.h"
#include "text/tokenizer/vocabulary.h"

/* In the order in which they may come. */
typedef enum {
    NB_DECODE_REPLACE,
    NB_DECODE_BYTE_FALLBACK,
    NB_DECODE_FUSE,
    NB_DECODE_STRIP,
    NB_DECODE_BYTE_LEVEL,
    NB_DECODE_STEP_COUNT
} nb_decoder_step;

typedef struct {
    bool is_absent; /* then tokens are joined with spaces */
    bool has[NB_DECODE_STEP_COUNT];
    nb_character from, to; /* Replace */
    nb_character stripped; /* Strip takes up to strip_count of these from the text's start */
    int64_t strip_count;
} nb_decoder;

/* Fills a zeroed struct. */
bool nb_decoder_read(nb_decoder *decoder, const json_t *component, nb_error *err);

/* Appends valid UTF-8. */
void nb_decode(const nb_decoder *decoder, nb_buffer *out, const nb_spelling *tokens, size_t count);
