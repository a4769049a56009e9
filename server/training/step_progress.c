#include "server/training/step_progress.h"

#include <stdio.h>

#include "base/log.h"
#include "base/wording.h"

#define LABEL "training"

nb_step_progress nb_step_progress_start(int32_t steps_done, int32_t total_steps)
{
    if (nb_log_is_terminal())
        nb_progress(LABEL, (double)steps_done / total_steps, "%d/%d", steps_done, total_steps);
    return (nb_step_progress){.total_steps = total_steps};
}

void nb_step_progress_add(nb_step_progress *progress, const nb_step_metrics *metrics)
{
    nb_history_add(&progress->history, metrics);
    progress->total_seconds += metrics->seconds;
    progress->total_tokens += metrics->token_count;
    progress->step_count++;
    if (!metrics->is_empty && progress->history.step_count == 1)
        progress->first_loss = metrics->loss;

    double rate = nb_metrics_tokens_per_second(metrics);
    nb_short_text left =
        nb_duration_text(nb_history_seconds_left(&progress->history, progress->total_steps));
    nb_short_text accuracy = {""};
    if (metrics->has_rewards)
        snprintf(accuracy.text, sizeof accuracy.text, "  accuracy %.2f", metrics->rewards.accuracy);
    if (metrics->is_empty)
        nb_log_figures(nb_metrics_to_json(metrics), "step %d/%d  all its rows are left out",
                       metrics->step, progress->total_steps);
    else if (nb_log_is_terminal())
        nb_progress(LABEL, (double)metrics->step / progress->total_steps,
                    "%d/%d  loss %.4f%s  %.0f tokens/s  %s left", metrics->step,
                    progress->total_steps, metrics->loss, accuracy.text, rate, left.text);
    else
        nb_log_figures(nb_metrics_to_json(metrics),
                       "step %d/%d  loss %.4f%s  grad norm %.3f  lr %.2e  %.0f tokens/s  %s left",
                       metrics->step, progress->total_steps, metrics->loss, accuracy.text,
                       metrics->gradient_norm, metrics->learning_rate, rate, left.text);
    if (metrics->has_eval_rewards)
        nb_log("eval loss %.4f after step %d, with reward accuracy %.3f and margin %.4f",
               metrics->eval_loss, metrics->step, metrics->eval_rewards.accuracy,
               metrics->eval_rewards.margin);
    else if (metrics->was_evaluated)
        nb_log("eval loss %.4f after step %d", metrics->eval_loss, metrics->step);
}

void nb_step_progress_end(const nb_step_progress *progress)
{
    if (progress->history.step_count == 0)
        return;
    nb_log("trained %d step%s in %s at %.0f tokens/s; the loss went from %.4f to %.4f",
           progress->step_count, nb_plural(progress->step_count),
           nb_duration_text(progress->total_seconds).text,
           (double)progress->total_tokens / progress->total_seconds, progress->first_loss,
           progress->history.last.loss);
}
