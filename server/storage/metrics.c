#include "server/storage/metrics.h"

#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

void nb_metrics_add_rewards(json_t *object, const nb_step_metrics *metrics)
{
    if (metrics->has_rewards)
        json_object_update_new(object,
                               json_pack("{sf sf}", "reward_accuracy", metrics->rewards.accuracy,
                                         "reward_margin", metrics->rewards.margin));
    if (metrics->has_eval_rewards)
        json_object_update_new(
            object, json_pack("{sf sf}", "eval_reward_accuracy", metrics->eval_rewards.accuracy,
                              "eval_reward_margin", metrics->eval_rewards.margin));
}

json_t *nb_metrics_to_json(const nb_step_metrics *metrics)
{
    json_t *line = json_pack("{si sf sf sf sI sI sf si}", "step", metrics->step, "loss",
                             metrics->loss, "grad_norm", metrics->gradient_norm, "learning_rate",
                             metrics->learning_rate, "tokens", (json_int_t)metrics->token_count,
                             "computed_tokens", (json_int_t)metrics->computed_count, "seconds",
                             metrics->seconds, "workers", metrics->worker_count);
    if (metrics->is_empty) {
        json_object_set_new(line, "loss", json_null());
        json_object_set_new(line, "grad_norm", json_null());
    }
    nb_metrics_add_rewards(line, metrics);
    if (metrics->initial_eval_loss > 0)
        json_object_set_new(line, "initial_eval_loss", json_real(metrics->initial_eval_loss));
    if (metrics->was_evaluated)
        json_object_set_new(line, "eval_loss", json_real(metrics->eval_loss));
    return line;
}

static int32_t count_in(const json_t *line, const char *key)
{
    json_int_t count = json_integer_value(json_object_get(line, key));
    return count > 0 && count <= INT32_MAX ? (int32_t)count : 0;
}

/* What is absent is 0, so the step is 0 if `line` is NULL or no line of metrics. */
static nb_step_metrics from_json(const json_t *line)
{
    const json_t *eval_loss = json_object_get(line, "eval_loss");
    const json_t *accuracy = json_object_get(line, "reward_accuracy");
    const json_t *eval_accuracy = json_object_get(line, "eval_reward_accuracy");
    return (nb_step_metrics){
        .step = count_in(line, "step"),
        .is_empty = json_is_null(json_object_get(line, "loss")),
        .loss = json_number_value(json_object_get(line, "loss")),
        .gradient_norm = json_number_value(json_object_get(line, "grad_norm")),
        .learning_rate = json_number_value(json_object_get(line, "learning_rate")),
        .token_count = json_integer_value(json_object_get(line, "tokens")),
        .computed_count = json_integer_value(json_object_get(line, "computed_tokens")),
        .seconds = json_number_value(json_object_get(line, "seconds")),
        .worker_count = count_in(line, "workers"),
        .was_evaluated = json_is_number(eval_loss),
        .eval_loss = json_number_value(eval_loss),
        .initial_eval_loss = json_number_value(json_object_get(line, "initial_eval_loss")),
        .has_rewards = json_is_number(accuracy),
        .has_eval_rewards = json_is_number(eval_accuracy),
        .rewards = {json_number_value(accuracy),
                    json_number_value(json_object_get(line, "reward_margin"))},
        .eval_rewards = {json_number_value(eval_accuracy),
                         json_number_value(json_object_get(line, "eval_reward_margin"))},
    };
}

double nb_metrics_tokens_per_second(const nb_step_metrics *metrics)
{
    return metrics->seconds > 0 ? (double)metrics->token_count / metrics->seconds : 0;
}

/* Sets *start too. Zeros may have taken the break before a line that is itself whole. */
static bool find_line(nb_step_metrics *metrics, size_t *start, const nb_buffer *text,
                      size_t *offset)
{
    for (const char *end; *offset < text->size &&
                          (end = memchr(text->data + *offset, '\n', text->size - *offset));) {
        const char *line = memrchr(text->data + *offset, '{', (size_t)(end - text->data) - *offset);
        *offset = (size_t)(end + 1 - text->data);
        json_t *record = line ? json_loadb(line, (size_t)(end - line), 0, NULL) : NULL;
        nb_step_metrics found = from_json(record);
        json_decref(record);
        if (found.step > 0) {
            *metrics = found;
            *start = (size_t)(line - text->data);
            return true;
        }
    }
    return false;
}

bool nb_metrics_next_line(nb_step_metrics *metrics, const nb_buffer *text, size_t *offset)
{
    size_t start;
    return find_line(metrics, &start, text, offset);
}

/* A damaged digit can make a step too high, and must not cost the lines that it seems to follow. */
static bool is_out_of_turn(int32_t step, int32_t before, const nb_buffer *text, size_t offset)
{
    nb_step_metrics next;
    return step <= before || (step > before + 1 && nb_metrics_next_line(&next, text, &offset) &&
                              next.step > before && next.step <= step);
}

void nb_metrics_keep_lines(nb_buffer *text, int32_t last_step)
{
    size_t kept_bytes = 0, start, offset = 0;
    int32_t kept_step = 0;
    for (nb_step_metrics line; kept_step < last_step && find_line(&line, &start, text, &offset);) {
        if (line.step > last_step || is_out_of_turn(line.step, kept_step, text, offset))
            continue;
        memmove(text->data + kept_bytes, text->data + start, offset - start);
        kept_bytes += offset - start;
        kept_step = line.step;
    }
    nb_buffer_truncate(text, kept_bytes);
}

static void halve_curve(nb_history *history)
{
    history->point_count /= 2;
    history->halvings++;
    for (int32_t i = 0; i < history->point_count; i++) {
        const nb_loss_point *pair = &history->curve[2 * (size_t)i];
        history->curve[i] = (nb_loss_point){pair[1].step, (pair[0].loss + pair[1].loss) / 2};
    }
}

static void add_to_curve(nb_history *history, const nb_step_metrics *metrics)
{
    if (history->step_count >> history->halvings == NB_MAX_CURVE_POINTS)
        halve_curve(history);
    int32_t steps_in_point = history->step_count % (1 << history->halvings);
    if (steps_in_point == 0)
        history->curve[history->point_count++] = (nb_loss_point){0};
    nb_loss_point *point = &history->curve[history->point_count - 1];
    point->step = metrics->step;
    point->loss += (metrics->loss - point->loss) / (steps_in_point + 1);
}

static void add_to_eval_curve(nb_history *history)
{
    history->eval_count++;
    if (nb_history_eval_point_count(history) > NB_MAX_EVAL_POINTS) {
        history->eval_halvings++;
        for (size_t i = 0; i < NB_MAX_EVAL_POINTS / 2; i++)
            history->eval_curve[i] = history->eval_curve[2 * i + 1];
    }
    if (history->eval_count % (1 << history->eval_halvings) == 0)
        history->eval_curve[nb_history_eval_point_count(history) - 1] = history->eval;
}

void nb_history_add(nb_history *history, const nb_step_metrics *metrics)
{
    if (metrics->step == 1)
        history->initial_eval_loss = metrics->initial_eval_loss;
    nb_step_metrics before = history->last;
    history->last = *metrics;
    if (metrics->is_empty) {
        history->last.loss = before.loss;
        history->last.rewards = before.rewards;
    } else {
        add_to_curve(history, metrics);
        history->step_seconds[history->step_count++ % NB_TIMED_STEPS] = metrics->seconds;
    }
    if (!metrics->was_evaluated)
        return;
    history->eval = (nb_loss_point){metrics->step, metrics->eval_loss};
    history->eval_rewards = metrics->eval_rewards;
    add_to_eval_curve(history);
    if (history->best_eval.step == 0 || metrics->eval_loss < history->best_eval.loss)
        history->best_eval = history->eval;
}

static int compare_seconds(const void *a, const void *b)
{
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

double nb_history_seconds_left(const nb_history *history, int32_t total_steps)
{
    if (history->step_count == 0 || total_steps <= history->last.step)
        return 0;
    size_t count = (size_t)NB_MIN(history->step_count, NB_TIMED_STEPS);
    double sorted[NB_TIMED_STEPS];
    memcpy(sorted, history->step_seconds, sizeof sorted);
    qsort(sorted, count, sizeof *sorted, compare_seconds);
    return sorted[(count - 1) / 2] * (total_steps - history->last.step);
}
