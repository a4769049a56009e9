/* Turns a micro-batch into a pass's inputs. Each function fills some of memory->inputs, and sets
 * the counts of the pass that go with them. */
#pragma once

#include "engine/model/pass.h"
#include "engine/node/step.h"

/* Those that are the same for every pass: the tables of rotations, the row numbers, and what a
 * trained head needs. */
bool nb_upload_constants(const nb_pass *pass, nb_error *err);

/* Where the tokens are whose embeddings are the adapter's. */
void nb_upload_trained_tokens(nb_pass *pass, const int32_t *tokens, int32_t count);
/* The examples' bounds, and all that follows from a token's position. */
void nb_upload_positions(nb_pass *pass, const nb_micro_batch *batch);
void nb_upload_piece_positions(nb_pass *pass, const nb_text_piece *piece);
/* The targets' rows and labels, and when training their weights. */
void nb_upload_targets(nb_pass *pass, const nb_micro_batch *batch);
/* For a micro-batch of pairs, once its targets' losses are known: a weight for each token, or with
 * a trained head for each target. */
void nb_upload_pair_weights(nb_pass *pass, const nb_micro_batch *batch, const float *losses,
                            const nb_dpo_step *dpo);
/* A token's key follows from the seed, the step, its example and its place there, so that its mask
 * is the same in whichever micro-batch it is. */
void nb_upload_dropout_keys(const nb_pass *pass, const nb_micro_batch *batch, int64_t step);
