#include "server/report.h"

#include <math.h>

#include "base/log.h"

#define LABEL "training"

nb_report nb_report_start(int32_t steps_done, int32_t total_steps)
{
    if (nb_log_is_terminal())
        nb_progress(LABEL, (double)steps_done / total_steps, "%d/%d", steps_done, total_steps);
    return (nb_report){.total_steps = total_steps};
}

void nb_report_step(nb_report *report, const nb_step_metrics *metrics)
{
    /* About the last ten steps count, so the estimate follows a fleet that grows or shrinks. */
    report->step_seconds +=
        (metrics->seconds - report->step_seconds) / fmin(++report->step_count, 10);
    report->total_seconds += metrics->seconds;
    report->total_tokens += metrics->token_count;
    report->last_loss = metrics->loss;
    if (report->step_count == 1)
        report->first_loss = metrics->loss;

    double rate = (double)metrics->token_count / metrics->seconds;
    nb_short_text left =
        nb_duration_text(report->step_seconds * (report->total_steps - metrics->step));
    if (nb_log_is_terminal())
        nb_progress(LABEL, (double)metrics->step / report->total_steps,
                    "%d/%d  loss %.4f  %.0f tokens/s  %s left", metrics->step, report->total_steps,
                    metrics->loss, rate, left.text);
    else
        nb_log("step %d/%d  loss %.4f  grad norm %.3f  lr %.2e  %.0f tokens/s  %s left",
               metrics->step, report->total_steps, metrics->loss, metrics->gradient_norm,
               metrics->learning_rate, rate, left.text);
}

void nb_report_end(const nb_report *report)
{
    nb_log("trained %d step%s in %s at %.0f tokens/s; the loss went from %.4f to %.4f",
           report->step_count, nb_plural(report->step_count),
           nb_duration_text(report->total_seconds).text,
           (double)report->total_tokens / report->total_seconds, report->first_loss,
           report->last_loss);
}
