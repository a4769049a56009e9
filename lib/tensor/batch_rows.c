#include "tensor/batch_rows.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum { NO_ROW = -1 };

typedef struct {
    int32_t row, label, index;
} target;

static int32_t *new_numbers(int32_t count)
{
    return nb_alloc((size_t)count, sizeof(int32_t));
}

static bool shares_only_equal_rows(const nb_micro_batch *batch)
{
    const int32_t *before = batch->tokens;
    int32_t rows_before = 0, start = 0;
    for (int32_t i = 0; batch->shared_counts && i < batch->example_count; i++) {
        const int32_t *tokens = batch->tokens + start, shared = batch->shared_counts[i];
        int32_t rows = nb_example_row_count(batch->is_target + start, batch->example_lengths[i]);
        if (shared < 0 || shared > NB_MIN(rows, rows_before) ||
            memcmp(tokens, before, (size_t)shared * sizeof *tokens) != 0)
            return false;
        before = tokens;
        rows_before = rows;
        start += batch->example_lengths[i];
    }
    return true;
}

/* Fills the rows, parents[row_count] with the row before each on its path, and the targets. */
static void lay_rows(nb_batch_rows *rows, int32_t *parents, target *targets,
                     const nb_micro_batch *batch)
{
    int32_t *path = new_numbers(rows->row_count); /* the latest example's row at each position */
    int32_t row = 0, target_count = 0;
    for (int32_t i = 0, start = 0; i < batch->example_count; start += batch->example_lengths[i++]) {
        const int32_t *tokens = batch->tokens + start;
        const uint8_t *is_target = batch->is_target + start;
        int32_t shared = batch->shared_counts ? batch->shared_counts[i] : 0;
        int32_t end = nb_example_row_count(is_target, batch->example_lengths[i]);
        for (int32_t position = 0; position < end; position++) {
            if (position >= shared) {
                rows->tokens[row] = tokens[position];
                rows->positions[row] = position;
                rows->examples[row] = i;
                parents[row] = position > 0 ? path[position - 1] : NO_ROW;
                path[position] = row++;
            }
            if (is_target[position + 1]) {
                int32_t label = batch->labels ? batch->labels[target_count] : tokens[position + 1];
                targets[target_count] = (target){path[position], label, target_count};
                target_count++;
            }
        }
    }
    free(path);
}

/* A limb goes on for as long as a row's only child is the next row. */
static bool find_limbs(nb_batch_rows *rows, const int32_t *parents, int32_t most_forks,
                       nb_error *err)
{
    int32_t *child_counts = new_numbers(rows->row_count), *limb_of = new_numbers(rows->row_count);
    nb_limb *limbs = nb_alloc((size_t)rows->row_count, sizeof *limbs);
    for (int32_t row = 0; row < rows->row_count; row++)
        if (parents[row] != NO_ROW)
            child_counts[parents[row]]++;

    int32_t limb_count = 0, fork_count = 0, shortest_fork = NB_SHORTEST_FORK;
    for (int32_t row = 0; row < rows->row_count; row++) {
        if (parents[row] == NO_ROW)
            limbs[limb_count++].parent = NB_NO_LIMB;
        else if (child_counts[parents[row]] > 1)
            limbs[limb_count++].parent = limb_of[parents[row]];
        limb_of[row] = limb_count - 1;
        int32_t length = ++limbs[limb_count - 1].row_count;
        if (child_counts[row] > 1) {
            fork_count++;
            shortest_fork = NB_MIN(shortest_fork, length);
        }
    }
    free(child_counts);
    free(limb_of);
    if (shortest_fork < NB_SHORTEST_FORK || fork_count > most_forks) {
        free(limbs);
        return nb_fail(err, "a micro-batch has too short a fork, or more than the job's limit");
    }
    rows->forest = nb_link_limbs(limbs, limb_count);
    return true;
}

static int compare_targets(const void *a, const void *b)
{
    const target *left = a, *right = b;
    if (left->row != right->row)
        return left->row < right->row ? -1 : 1;
    return left->label < right->label ? -1 : left->label > right->label;
}

/* Sorts the targets. */
static void find_predictions(nb_batch_rows *rows, target *targets)
{
    qsort(targets, (size_t)rows->target_count, sizeof *targets, compare_targets);
    for (int32_t i = 0; i < rows->target_count; i++) {
        if (i == 0 || compare_targets(&targets[i - 1], &targets[i]) != 0) {
            rows->predicting_rows[rows->prediction_count] = targets[i].row;
            rows->labels[rows->prediction_count++] = targets[i].label;
        }
        rows->predictions[targets[i].index] = rows->prediction_count - 1;
    }
}

bool nb_batch_rows_make(nb_batch_rows *rows, const nb_micro_batch *batch,
                        nb_micro_batch_limits limits, nb_error *err)
{
    *rows = (nb_batch_rows){0};
    if (!shares_only_equal_rows(batch))
        return nb_fail(err, "the examples of a micro-batch do not begin as alike as it says");
    int32_t row_count = nb_count_rows(batch), target_count = nb_count_targets(batch);

    *rows = (nb_batch_rows){
        .row_count = row_count,
        .target_count = target_count,
        .tokens = new_numbers(row_count),
        .positions = new_numbers(row_count),
        .examples = new_numbers(row_count),
        .predicting_rows = new_numbers(target_count),
        .labels = new_numbers(target_count),
        .predictions = new_numbers(target_count),
    };
    int32_t *parents = new_numbers(row_count);
    target *targets = nb_alloc((size_t)target_count, sizeof *targets);
    lay_rows(rows, parents, targets, batch);
    find_predictions(rows, targets);
    bool ok = NB_MAX(row_count, rows->prediction_count) <= limits.token_count
                  ? find_limbs(rows, parents, limits.fork_count, err)
                  : nb_fail(err, "a micro-batch has more rows or predictions than the job's limit");
    free(parents);
    free(targets);
    if (!ok)
        nb_batch_rows_free(rows);
    return ok;
}

void nb_batch_rows_free(nb_batch_rows *rows)
{
    free(rows->forest.limbs.data);
    free(rows->tokens);
    free(rows->positions);
    free(rows->examples);
    free(rows->predicting_rows);
    free(rows->labels);
    free(rows->predictions);
    *rows = (nb_batch_rows){0};
}

void nb_weigh_predictions(float *sums, const nb_batch_rows *rows, const float *weights)
{
    double *wide = nb_alloc((size_t)rows->prediction_count, sizeof *wide);
    for (int32_t i = 0; i < rows->target_count; i++)
        wide[rows->predictions[i]] += weights ? (double)weights[i] : 1;
    for (int32_t i = 0; i < rows->prediction_count; i++)
        sums[i] = (float)wide[i];
    free(wide);
}

void nb_spread_losses(float *losses, const nb_batch_rows *rows, const float *prediction_losses)
{
    for (int32_t i = 0; i < rows->target_count; i++)
        losses[i] = prediction_losses[rows->predictions[i]];
}
