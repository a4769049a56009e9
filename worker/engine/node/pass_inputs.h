/* Turns a micro-batch into a pass's inputs. Each function fills some of memory->inputs, and sets
 * the counts of the pass that go with them. */
#pragma once

#include "engine/model/pass.h"
#include "engine/node/step.h"
#include "tensor/batch_rows.h"

/* Those that are the same for every pass: the tables of rotations, the row numbers, and what a
 * trained head needs. */
bool nb_upload_constants(const nb_pass *pass, nb_error *err);

/* Where the tokens are whose embeddings are the adapter's. */
void nb_upload_trained_tokens(nb_pass *pass, const int32_t *tokens, int32_t count);
/* The forest, all that follows from a token's position, and the predictions. */
void nb_upload_rows(nb_pass *pass, const nb_micro_batch *batch, const nb_batch_rows *rows);
/* The same for generating. The pass borrows `texts`, which borrows the pieces. */
void nb_upload_texts(nb_pass *pass, nb_texts *texts, const nb_decoding_pass *next);
/* The predictions' weights, from one for each target, or NULL for ones. */
void nb_upload_weights(nb_pass *pass, const nb_batch_rows *rows, const float *weights);
/* A token's key follows from the seed, the step, its example and its place there, so that its mask
 * is the same in whichever micro-batch it is. */
void nb_upload_dropout_keys(const nb_pass *pass, const nb_micro_batch *batch,
                            const nb_batch_rows *rows, int64_t step);
