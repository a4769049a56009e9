#include "server/trainer.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/fixed_point.h"
#include "base/log.h"
#include "base/memory.h"

typedef struct {
    nb_job *job;
    nb_exchange *exchange;
    int thread_count;
    nb_optimizer *optimizer;
    int64_t *sum; /* [value_count]; zero between steps */
} trainer;

static bool collect_contributions(trainer *t, int32_t step, int64_t *loss_sum, nb_error *err)
{
    nb_contribution *next;
    while (nb_exchange_take_contribution(t->exchange, &next, err)) {
        if (!next)
            return true;
        bool fits = nb_contribution_add_to(next, t->sum, t->thread_count) &&
                    nb_add_exactly(loss_sum, &nb_contribution_trailer(next)->loss_sum, 1);
        nb_contribution_free(next);
        if (!fits) {
            nb_fail(err, "step %d: the gradient is too large to sum; lower --learning-rate", step);
            /* At once, since the exchange must let go of the step before its batch is freed. */
            nb_exchange_end(t->exchange, err->message);
            break;
        }
    }
    return false;
}

static bool run_step(trainer *t, const nb_batch *batch, nb_step_metrics *metrics, nb_error *err)
{
    nb_adapter *adapter = t->job->adapter;
    nb_open_step step = {
        .number = metrics->step,
        .batch = batch,
        .dataset = t->job->dataset,
        .adapter = adapter->values,
        .adapter_hash = nb_hash_of(adapter->values, (size_t)adapter->value_count * sizeof(float)),
    };
    nb_exchange_start_step(t->exchange, &step);
    int64_t loss_sum = 0;
    if (!collect_contributions(t, step.number, &loss_sum, err))
        return false;

    metrics->loss = (double)loss_sum / NB_LOSS_SCALE / (double)batch->target_count;
    metrics->token_count = batch->token_count;
    metrics->learning_rate =
        nb_schedule_rate(&t->job->settings.schedule, step.number, t->job->total_steps);
    return nb_optimizer_step(t->optimizer, adapter->values, t->sum, metrics->learning_rate,
                             &metrics->gradient_norm) ||
           nb_fail(err, "step %d: the update is not finite; lower --learning-rate", step.number);
}

static void warn_of_idle_devices(trainer *t, const nb_batch *batch)
{
    nb_snapshot now = nb_exchange_snapshot(t->exchange);
    int64_t device_count = 0;
    for (size_t i = 0; i < now.worker_count; i++)
        device_count += now.workers[i].identity.device_count;
    free(now.workers);
    if (batch->micro_batch_count < device_count)
        nb_warn("a step has %d micro-batch%s for %lld devices, so some will be idle; lower "
                "--micro-batch-tokens or raise --batch-size",
                batch->micro_batch_count, batch->micro_batch_count == 1 ? "" : "es",
                (long long)device_count);
}

static bool run_steps(trainer *t, nb_output *output, nb_error *err)
{
    nb_report report = nb_report_start(t->job->total_steps);
    double step_start = nb_now_seconds();
    for (int32_t done = 0; done < t->job->total_steps; done++) {
        nb_step_metrics metrics = {.step = done + 1};
        nb_batch batch = nb_batcher_step(t->job->batcher, metrics.step);
        if (done == 0)
            warn_of_idle_devices(t, &batch);
        bool ok = run_step(t, &batch, &metrics, err);
        nb_batch_free(&batch);
        if (!ok)
            return false;

        metrics.seconds = nb_now_seconds() - step_start;
        step_start += metrics.seconds;
        metrics.worker_count = nb_exchange_finish_step(
            t->exchange, metrics.loss, (double)metrics.token_count / metrics.seconds);
        if (!nb_output_log_step(output, &metrics, err))
            return false;
        nb_report_step(&report, &metrics);
    }
    nb_report_end(&report);
    return true;
}

bool nb_train(nb_job *job, nb_exchange *exchange, nb_output *output, int thread_count,
              nb_error *err)
{
    int64_t value_count = job->adapter->value_count;
    trainer t = {.job = job, .exchange = exchange, .thread_count = thread_count};
    t.optimizer = nb_optimizer_new(value_count, &job->settings.optimizer, thread_count, err);
    if (t.optimizer)
        t.sum = nb_try_alloc((size_t)value_count, sizeof *t.sum, "the gradient sum", err);
    bool ok = t.sum && nb_exchange_open(exchange, err) && run_steps(&t, output, err);
    nb_progress_clear();
    free(t.sum);
    nb_optimizer_free(t.optimizer);
    return ok;
}
