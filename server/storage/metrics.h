/* What is measured of a step, and a summary of all steps so far that does not grow with them. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/buffer.h"
#include "tensor/dpo.h"

/* One line of metrics.jsonl. */
typedef struct {
    int32_t step;
    bool is_empty; /* it trained on no row, so it has neither loss nor gradient */
    double loss;
    double gradient_norm; /* before clipping */
    double learning_rate;
    int64_t token_count;    /* the examples' own */
    int64_t computed_count; /* those of them that went through the model */
    double seconds;
    int worker_count; /* those that contributed */
    bool was_evaluated;
    double eval_loss;
    double initial_eval_loss; /* of the evaluation before step 1, in that step's line; else 0 */
    bool has_rewards, has_eval_rewards; /* in a job of DPO, wherever there is a loss */
    nb_rewards rewards, eval_rewards;
} nb_step_metrics;

json_t *nb_metrics_to_json(const nb_step_metrics *metrics);
/* Adds to an object the members of that line which tell of rewards, if it has any. */
void nb_metrics_add_rewards(json_t *object, const nb_step_metrics *metrics);
double nb_metrics_tokens_per_second(const nb_step_metrics *metrics);

/* Reads the next whole line of metrics from *offset on, passing over damage, and moves past it. */
bool nb_metrics_next_line(nb_step_metrics *metrics, const nb_buffer *text, size_t *offset);
/* Leaves only the whole lines of the steps up to this one, in rising order. */
void nb_metrics_keep_lines(nb_buffer *text, int32_t last_step);

enum { NB_MAX_CURVE_POINTS = 256, NB_MAX_EVAL_POINTS = 64, NB_TIMED_STEPS = 9 };

typedef struct {
    int32_t step; /* 0 for none */
    double loss;
} nb_loss_point;

/* A zeroed struct is that of no steps. */
typedef struct {
    int32_t step_count;            /* without the empty ones, as are the curve and the times */
    nb_step_metrics last;          /* an empty one keeps the loss and rewards of the one before */
    nb_loss_point eval, best_eval; /* the best is the lowest, and the earliest on a tie */
    nb_rewards eval_rewards;       /* of the latest evaluation */
    double initial_eval_loss;      /* before step 1, or 0. No other member counts that evaluation */

    /* Every 2^eval_halvings-th of the evaluations. */
    nb_loss_point eval_curve[NB_MAX_EVAL_POINTS];
    int32_t eval_count;
    int eval_halvings;

    /* A point is the mean of 2^halvings steps, the last of up to as many, and bears their last. */
    nb_loss_point curve[NB_MAX_CURVE_POINTS];
    int32_t point_count;
    int halvings;

    double step_seconds[NB_TIMED_STEPS]; /* a ring */
} nb_history;

static inline int32_t nb_history_eval_point_count(const nb_history *history)
{
    return history->eval_count >> history->eval_halvings;
}

void nb_history_add(nb_history *history, const nb_step_metrics *metrics);
/* By the median of the last few steps, which follows a fleet that grows or shrinks, and overlooks
 * a pause. 0 before the first step. */
double nb_history_seconds_left(const nb_history *history, int32_t total_steps);
