/* The "pre_tokenizer" of tokenizer.json: Split, Digits, ByteLevel and Metaspace. It cuts text into
 * the words within which BPE works, and spells them as the vocabulary does. */
#pragma once

#include "text/tokenizer/component.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/piece.h"

/* What a split does with its delimiters, which are the matches of its pattern. */
typedef enum {
    NB_SPLIT_ISOLATED,
    NB_SPLIT_REMOVED,
    NB_SPLIT_MERGED_WITH_PREVIOUS,
    NB_SPLIT_MERGED_WITH_NEXT,
    NB_SPLIT_CONTIGUOUS,
    NB_SPLIT_BEHAVIOR_COUNT
} nb_split_behavior;

/* A component becomes one or more of these. Each works on the pieces that the last one gave. */
typedef struct {
    enum {
        NB_STAGE_SPLIT,      /* cuts at the matches of `pattern` */
        NB_STAGE_SPACES,     /* spaces become `space` */
        NB_STAGE_LEAD,       /* a piece that does not start with `space` gets one */
        NB_STAGE_LEAD_FIRST, /* the same, at the start of the whole text alone */
        NB_STAGE_BYTES,      /* see byte_level.h */
    } kind;
    nb_pattern *pattern;
    nb_split_behavior behavior;
    bool is_inverted; /* the gaps between the matches are the delimiters */
    nb_character space;
} nb_stage;

/* A zeroed struct leaves the text in one piece. */
typedef struct {
    nb_stage stages[NB_MAX_TOKENIZER_STEPS];
    size_t stage_count;
} nb_pre_tokenizer;

typedef bool nb_word_sink(void *context, nb_piece word, nb_error *err);

/* One thread's state. Set the sink, and leave the rest zeroed. */
typedef struct {
    nb_word_sink *sink;
    void *sink_context;
    nb_matcher *matcher;
    nb_rewrite rewrites[NB_MAX_TOKENIZER_STEPS]; /* one for each stage */
} nb_pre_tokenizer_run;

/* The caller frees the pre-tokenizer even if this fails. */
bool nb_pre_tokenizer_read(nb_pre_tokenizer *pre_tokenizer, const json_t *component, nb_error *err);
void nb_pre_tokenizer_free(nb_pre_tokenizer *pre_tokenizer);

/* Gives the piece's words to the sink, in order. None is empty. */
bool nb_pre_tokenize(const nb_pre_tokenizer *pre_tokenizer, nb_pre_tokenizer_run *run,
                     nb_piece piece, nb_error *err);
void nb_pre_tokenizer_run_free(nb_pre_tokenizer_run *run);
