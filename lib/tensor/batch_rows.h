/* What a device computes for a micro-batch: a row for each token before its example's last target,
 * with a shared token's row there once, and a prediction for each label that a row must give.
 * Targets with the same row and label are one prediction. */
#pragma once

#include "base/error.h"
#include "tensor/forest.h"
#include "tensor/micro_batch.h"

/* Owns its arrays, and the forest's limbs. */
typedef struct {
    int32_t row_count, prediction_count, target_count;
    nb_forest forest;

    /* [row_count] */
    int32_t *tokens, *positions;
    int32_t *examples; /* the first that has the row, by its place in the micro-batch */

    /* [prediction_count], by rising row and then label */
    int32_t *predicting_rows, *labels;

    int32_t *predictions; /* [target_count]: each target's */
} nb_batch_rows;

/* For a micro-batch whose lengths add up, and whose examples begin with no target. Refuses one that
 * shares what is not alike, has too short a fork, or exceeds the limits. */
bool nb_batch_rows_make(nb_batch_rows *rows, const nb_micro_batch *batch,
                        nb_micro_batch_limits limits, nb_error *err);
void nb_batch_rows_free(nb_batch_rows *rows); /* accepts a zeroed struct */

/* sums[prediction_count] = the sum of each one's part of weights[target_count], in the targets'
 * order. Without weights, each is 1. */
void nb_weigh_predictions(float *sums, const nb_batch_rows *rows, const float *weights);
/* losses[target_count] = each target's of prediction_losses[prediction_count]. */
void nb_spread_losses(float *losses, const nb_batch_rows *rows, const float *prediction_losses);
