/* Moves the reference losses of pairs between micro-batches and a table that has a float for each
 * example of their data set. A fleet and `nibble eval` both use it, and so get the same bits. */
#pragma once

#include "tensor/dpo.h"
#include "text/batching/batcher.h"

/* The tables of a job, end to end. A zeroed struct has none. */
typedef struct {
    float *values;
    int64_t count;
} nb_reference_losses;

/* Has each micro-batch ask for its targets' losses. */
void nb_batch_want_losses(nb_batch *batch);
/* For a batch whose losses have been computed at the reference: enters them in the table. */
void nb_references_store(float *table, const nb_batch *batch);
/* Gives each micro-batch its own. */
void nb_references_attach(nb_batch *batch, const float *table);
/* For a batch that has those, once its losses have been computed at the adapter. */
void nb_batch_tally_pairs(nb_dpo_tally *tally, const nb_batch *batch,
                          const nb_dpo_settings *settings);
