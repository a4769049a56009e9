/* Chooses each step's examples and packs them into micro-batches. The result is a function of the
 * data, these options and the step's number, so neither the fleet nor a restart can change it.
 * A pair counts as one example here, and so stays in one micro-batch. */
#pragma once

#include "tensor/micro_batch.h"
#include "text/batching/dataset.h"

/* Which examples that begin alike may have that beginning computed once. A zeroed struct: none. */
typedef struct {
    bool is_allowed;
    /* Or 0. LongRoPE turns a longer example by other angles, so it shares only with its like. */
    int32_t longest_short_example;
} nb_sharing;

typedef struct {
    int32_t batch_size; /* examples a step; an epoch's last step may have fewer */
    /* A shared token counts once, and one after its example's last target not at all. A longer
     * example is a micro-batch of its own. */
    int32_t micro_batch_tokens;
    bool shuffle; /* anew in each epoch */
    uint64_t seed;
} nb_batcher_options;

/* One step's work. */
typedef struct {
    int32_t micro_batch_count;
    nb_micro_batch *micro_batches; /* owned; the largest first */
    int32_t most_forks;            /* none of them has more */
    int64_t token_count;           /* the examples' own */
    int64_t row_count;             /* the tokens that are computed */
    int64_t target_count;          /* the divisor of the step's loss, unless it has pairs */
    int64_t pair_count;
    int64_t chosen_target_count; /* those of the pairs' chosen answers */
} nb_batch;

/* Borrows the data set. Not thread-safe. */
typedef struct nb_batcher nb_batcher;

nb_batcher *nb_batcher_new(const nb_dataset *dataset, const nb_batcher_options *options,
                           nb_sharing sharing);
void nb_batcher_free(nb_batcher *batcher); /* accepts NULL */

/* The example's step goes without it or its pair, and may so have no micro-batch. No other example
 * moves. */
void nb_batcher_leave_out(nb_batcher *batcher, int64_t example_index);
bool nb_batcher_has_examples(const nb_batcher *batcher); /* that are not left out */

int64_t nb_batcher_steps_per_epoch(const nb_batcher *batcher);
/* Bounds that hold for every step of every epoch, and are as tight as is cheap to know. */
nb_micro_batch_limits nb_batcher_limits(nb_batcher *batcher);
/* A shared beginning of over half a micro-batch leaves little room for examples to share it.
 * Returns a greater micro_batch_tokens with which the first steps would compute a tenth less, or 0.
 * That takes more memory, so it is only advice. */
int32_t nb_batcher_better_tokens(nb_batcher *batcher);
/* The share of the examples' tokens that is not computed, in the first epoch, or in the first steps
 * of a long one. */
double nb_batcher_saved_share(nb_batcher *batcher);

/* Steps count from 1, run on through later epochs, and may be asked for in any order. */
nb_batch nb_batcher_step(nb_batcher *batcher, int64_t step);
/* Packs examples[count] as a step's are. Their ids are their places. Those that `is_alone` marks
 * share nothing. */
nb_batch nb_batch_of_examples(const nb_example *examples, const bool *is_alone, int32_t count,
                              int32_t micro_batch_tokens, nb_sharing sharing);
void nb_batch_free(nb_batch *batch); /* accepts a zeroed struct */
