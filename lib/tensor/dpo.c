#include "tensor/dpo.h"

#include <math.h>

/* A smaller weight leaves nothing on the fixed-point grid, and would fill the backward pass with
 * subnormal numbers, which processors compute slowly. */
#define LEAST_WEIGHT 0x1p-64

/* A place in a micro-batch, at the start of an example. */
typedef struct {
    const nb_micro_batch *batch;
    const float *losses; /* from that example's first target on */
    int32_t example, token;
} cursor;

typedef struct {
    int32_t target_count;
    float loss;
} answer;

static answer next_answer(cursor *at)
{
    answer a = {0};
    double sum = 0;
    for (int32_t end = at->token + at->batch->example_lengths[at->example++]; at->token < end;
         at->token++)
        if (at->batch->is_target[at->token])
            sum += (double)at->losses[a.target_count++];
    at->losses += a.target_count;
    /* Rounded as a reference loss is, so that equal passes give a log-ratio of exactly 0. */
    a.loss = (float)sum;
    return a;
}

void nb_sum_example_losses(float *sums, const nb_micro_batch *batch, const float *losses)
{
    cursor at = {.batch = batch, .losses = losses};
    for (int32_t i = 0; i < batch->example_count; i++)
        sums[i] = next_answer(&at).loss;
}

typedef struct {
    answer chosen, rejected;
    double margin, loss;
    /* The derivatives of the pair's loss by each answer's. */
    double chosen_weight, rejected_weight;
} pair;

static pair next_pair(cursor *at, const nb_dpo_settings *settings)
{
    const float *reference = at->batch->reference_losses + at->example;
    pair p = {.chosen = next_answer(at)};
    p.rejected = next_answer(at);
    double beta = settings->beta;
    double c = (double)reference[0] - (double)p.chosen.loss;
    double r = (double)reference[1] - (double)p.rejected.loss;
    p.margin = beta * (c - r);

    if (settings->loss == NB_DPO_IPO) {
        double miss = c / p.chosen.target_count - r / p.rejected.target_count - 1 / (2 * beta);
        p.loss = miss * miss;
        p.chosen_weight = -2 * miss / p.chosen.target_count;
        p.rejected_weight = 2 * miss / p.rejected.target_count;
        return p;
    }
    if (settings->loss == NB_DPO_HINGE) {
        p.loss = fmax(0, 1 - p.margin);
        p.chosen_weight = p.margin < 1 ? beta : 0;
    } else {
        p.loss = fmax(0, -p.margin) + log1p(exp(-fabs(p.margin)));
        p.chosen_weight = beta / (1 + exp(p.margin));
    }
    p.rejected_weight = -p.chosen_weight;
    return p;
}

/* Returns the place after them. */
static float *fill(float *weights, int32_t count, double weight)
{
    for (int32_t i = 0; i < count; i++)
        weights[i] = fabs(weight) < LEAST_WEIGHT ? 0 : (float)weight;
    return weights + count;
}

void nb_dpo_weigh(float *weights, const nb_micro_batch *batch, const float *losses,
                  const nb_dpo_step *step)
{
    double supervised_weight =
        step->settings.sft_weight * (double)step->pair_count / (double)step->chosen_target_count;
    for (cursor at = {.batch = batch, .losses = losses}; at.example < batch->example_count;) {
        pair p = next_pair(&at, &step->settings);
        weights = fill(weights, p.chosen.target_count, p.chosen_weight + supervised_weight);
        weights = fill(weights, p.rejected.target_count, p.rejected_weight);
    }
}

void nb_dpo_tally_add(nb_dpo_tally *tally, const nb_micro_batch *batch,
                      const nb_dpo_settings *settings)
{
    for (cursor at = {.batch = batch, .losses = batch->losses};
         at.example < batch->example_count;) {
        pair p = next_pair(&at, settings);
        double count = (double)++tally->pair_count;
        tally->won_count += p.margin > 0;
        tally->mean_loss += (p.loss - tally->mean_loss) / count;
        tally->mean_margin += (p.margin - tally->mean_margin) / count;
        tally->chosen_target_count += p.chosen.target_count;
        tally->chosen_loss_sum += (double)p.chosen.loss;
    }
}

double nb_dpo_tally_loss(const nb_dpo_tally *tally, const nb_dpo_settings *settings)
{
    return tally->mean_loss +
           settings->sft_weight * tally->chosen_loss_sum / (double)tally->chosen_target_count;
}

nb_rewards nb_dpo_tally_rewards(const nb_dpo_tally *tally)
{
    return (nb_rewards){.accuracy = (double)tally->won_count / (double)tally->pair_count,
                        .margin = tally->mean_margin};
}
