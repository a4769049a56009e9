/* Which of llama.cpp's ways to cut text into tokens is that of a tokenizer.json. */
#pragma once

#include "base/json.h"

/* Where a SentencePiece tokenizer puts a space before text. */
typedef enum { NB_SPACE_NEVER, NB_SPACE_AT_START, NB_SPACE_AFTER_ADDED_TOKENS_TOO } nb_space_prefix;

typedef struct {
    const char
        *steps;       /* the normalizer's and the pre-tokenizer's, as gguf_pipeline.c spells them */
    const char *name; /* of llama.cpp's pre-tokenizer for byte-level BPE; NULL for SentencePiece */
    bool ignores_merges;
    nb_space_prefix space_prefix;
    const char *shortfall; /* the text on which llama.cpp departs from it, or NULL */
} nb_gguf_pipeline;

/* Static, or NULL if llama.cpp has none like that of the file, which must be one that nibble reads.
 */
const nb_gguf_pipeline *nb_gguf_find_pipeline(const json_t *file);
