/* Direct preference optimization. An answer's log-ratio is its log-probability under the adapter
 * less that under the reference. With c and r those of a pair's chosen and rejected answers, which
 * have n_c and n_r targets, the pair's loss is
 *
 *     sigmoid   -log sigmoid(beta (c - r))
 *     ipo       (c / n_c - r / n_r - 1 / (2 beta))^2
 *     hinge     max(0, 1 - beta (c - r))
 *
 * A step's loss is the mean over its pairs, plus sft_weight times the mean loss of the targets of
 * all its chosen answers. An answer's reward is beta times its log-ratio.
 *
 * In a micro-batch of pairs, each even example is a chosen answer, and the next its rejected one.
 */
#pragma once

#include "tensor/micro_batch.h"

/* The numbers are those of nibble.proto. */
typedef enum { NB_DPO_SIGMOID, NB_DPO_IPO, NB_DPO_HINGE, NB_DPO_LOSS_COUNT } nb_dpo_loss;
#define NB_DPO_LOSS_NAMES "sigmoid|ipo|hinge"

typedef struct {
    nb_dpo_loss loss;
    double beta;
    double sft_weight;
} nb_dpo_settings;

/* What ties a micro-batch to the rest of its step. A zeroed struct is for a step without pairs. */
typedef struct {
    nb_dpo_settings settings;
    int64_t pair_count;
    int64_t chosen_target_count;
} nb_dpo_step;

/* sums[example_count] = the sum of each example's part of losses[target count]. */
void nb_sum_example_losses(float *sums, const nb_micro_batch *batch, const float *losses);

/* For a micro-batch with reference losses, given its targets' losses: sets a weight for each, so
 * that the gradient of the weighted losses, divided by the step's count of pairs, is the
 * micro-batch's share of the step's. An example's targets all get one weight. */
void nb_dpo_weigh(float *weights, const nb_micro_batch *batch, const float *losses,
                  const nb_dpo_step *step);

/* Of some pairs. A zeroed struct is that of none. */
typedef struct {
    int64_t pair_count;
    int64_t won_count; /* the pairs whose chosen answer has the higher reward */
    double mean_loss, mean_margin;
    int64_t chosen_target_count;
    double chosen_loss_sum;
} nb_dpo_tally;

/* Adds a micro-batch that has its reference losses, and whose losses are filled in. */
void nb_dpo_tally_add(nb_dpo_tally *tally, const nb_micro_batch *batch,
                      const nb_dpo_settings *settings);

typedef struct {
    double accuracy; /* the share of pairs whose chosen answer has the higher reward */
    double margin;   /* the mean of the chosen answer's reward less the rejected one's */
} nb_rewards;

/* These two are for a tally of at least one pair. */
double nb_dpo_tally_loss(const nb_dpo_tally *tally, const nb_dpo_settings *settings);
nb_rewards nb_dpo_tally_rewards(const nb_dpo_tally *tally);
