/* Decides the passes that continue a micro-batch's prompts, and takes their draws. It touches no
 * device. Not thread-safe.
 *
 * Each example gets a cache, and waits if none is free. Passes first read the prompts but for their
 * last tokens. Each later pass has a row for each example that has not ended, and draws its next
 * token. What neighbours begin with is read once, and copied. */
#pragma once

#include "engine/model/text_cache.h"

typedef struct {
    /* Or NULL. Hears that an example now has `count` draws, and returns whether it is to go on.
     * Each device calls it from a thread of its own. */
    bool (*on_draw)(void *context, const nb_micro_batch *batch, int32_t example, int32_t count);
    void *context;
    /* The adapter is that of the device's last micro-batch, whose caches may therefore be used
     * again. On a GPU that can change a draw. */
    bool reuses_caches;
} nb_decoding_options;

/* Its arrays last until the decoder's next pass. */
typedef struct {
    const nb_text_copy *copies; /* to be made first, in order */
    const nb_text_piece *pieces;
    const int32_t *tokens; /* of one piece after another */
    int32_t copy_count, piece_count, token_count;
    const float *uniforms; /* one for each piece's draw, or NULL if the pass only reads */
} nb_decoding_pass;

typedef struct nb_decoder nb_decoder;

/* Borrows the workload. */
nb_decoder *nb_decoder_new(const nb_workload *workload);
void nb_decoder_free(nb_decoder *decoder); /* accepts NULL */

/* Borrows the batch, whose draws it fills, and the sampling. The last may be left unfinished. */
void nb_decoder_begin(nb_decoder *decoder, const nb_micro_batch *batch, const nb_sampling *sampling,
                      nb_decoding_options options);
/* False once every example has ended. */
bool nb_decoder_next(nb_decoder *decoder, nb_decoding_pass *pass);
/* After a pass that draws: each piece's token and its loss. False if a loss is not finite. */
bool nb_decoder_take(nb_decoder *decoder, const int32_t *tokens, const float *losses);
