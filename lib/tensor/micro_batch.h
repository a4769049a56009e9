/* Whole examples laid end to end, without padding: the unit of work that a device computes.
 * batch_rows.h turns one into the rows of a pass, which may be far fewer than its tokens. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "tensor/sampling.h"

/* The most tokens in all the examples of a micro-batch. At this size a lease fits one message. */
enum { NB_MAX_MICRO_BATCH_TOKENS = 1 << 18 };

/* Owns its arrays. */
typedef struct {
    int32_t token_count;
    int32_t example_count;
    int32_t *tokens; /* [token_count] */
    /* [token_count]: 1 where the token is a target, predicted from those before it in its example.
     * Never 1 for an example's first token. */
    uint8_t *is_target;
    int32_t *example_lengths; /* [example_count] */
    int64_t *example_ids;     /* [example_count]: indices in the data set, which key dropout */

    /* These four have a value for each target, in order, and may be NULL. */
    float *weights;  /* what each target's loss is multiplied by. Without them, by 1 */
    float *losses;   /* an output: asks whoever computes the batch for each loss, unweighted */
    int32_t *labels; /* the token to predict. Without them, the example's own */
    /* With these the weights are advantages, and the gradient is as policy_loss.h has it. */
    float *sampler_logprobs;

    /* [example_count], or NULL: the sum of each example's losses under the reference. With these
     * the examples are pairs, and their gradient is as dpo.h has it. */
    float *reference_losses;

    /* [example_count], or NULL for zeros: how many of each example's first rows are those of the
     * example before it. */
    int32_t *shared_counts;

    /* For sampling, where the examples are prompts without targets. An output:
     * [example_count, draws_per_example], which is the sampling's max_new_tokens. */
    nb_draw *draws;
    int32_t draws_per_example;
} nb_micro_batch;

/* Upper bounds over all of a job's micro-batches, from which a device plans its memory. */
typedef struct {
    int32_t token_count; /* its rows, and also its predictions */
    int32_t example_length;
    int32_t fork_count;
} nb_micro_batch_limits;

/* With zeroed arrays, and none of those that may be NULL. */
nb_micro_batch nb_micro_batch_new(int32_t token_count, int32_t example_count);
/* The copy asks for losses or draws if the batch does, and has zeros for them. */
nb_micro_batch nb_micro_batch_copy(const nb_micro_batch *batch);
/* Gives it room for draws. */
void nb_ask_for_draws(nb_micro_batch *batch, int32_t max_new_tokens);
void nb_micro_batch_free(nb_micro_batch *batch); /* accepts a zeroed struct */

static inline bool nb_weights_follow_losses(const nb_micro_batch *batch)
{
    return batch->reference_losses || batch->sampler_logprobs;
}

int32_t nb_count_targets(const nb_micro_batch *batch);

/* The tokens of an example that are computed: those before its last target. */
int32_t nb_example_row_count(const uint8_t *is_target, int32_t length);
/* Those of all its examples, with each shared one counted once. */
int32_t nb_count_rows(const nb_micro_batch *batch);
