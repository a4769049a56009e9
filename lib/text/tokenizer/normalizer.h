/* The "normalizer" of tokenizer.json: NFC, Prepend and Replace. */
#pragma once

#include "text/tokenizer/component.h"
#include "text/tokenizer/piece.h"

typedef struct {
    enum { NB_NORMALIZE_NFC, NB_NORMALIZE_PREPEND, NB_NORMALIZE_REPLACE } kind;
    nb_character from; /* Replace only */
    nb_character to;   /* what is prepended, or put in its place */
} nb_normalizer_step;

/* A zeroed struct changes nothing. */
typedef struct {
    nb_normalizer_step steps[NB_MAX_TOKENIZER_STEPS];
    size_t step_count;
} nb_normalizer;

/* A zeroed struct is ready for use. */
typedef struct {
    nb_rewrite rewrites[2]; /* steps read one and write the other */
} nb_normalizer_scratch;

bool nb_normalizer_read(nb_normalizer *normalizer, const json_t *component, nb_error *err);

/* Takes a piece that is not empty. The result lasts until the scratch is used again. */
nb_piece nb_normalize(const nb_normalizer *normalizer, nb_normalizer_scratch *scratch,
                      nb_piece piece);
void nb_normalizer_scratch_free(nb_normalizer_scratch *scratch);
