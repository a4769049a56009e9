#include "server/trainer.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/fixed_point.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"

typedef struct {
    const nb_service *service;
    nb_job *job;
    nb_exchange *exchange;
    int thread_count;
    int64_t *sum; /* [value_count]; zero between steps */
    double step_start_seconds;
    double tidied_seconds;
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
            nb_exchange_end(t->exchange, NB_FAILED, err->message);
            break;
        }
    }
    return false;
}

/* Which are audited is left to chance, since it has no bearing on the result. */
static nb_task *describe_tasks(const nb_batch *batch, double audit_fraction)
{
    nb_random random = {.key = nb_system_random()};
    nb_task *tasks = nb_alloc((size_t)batch->micro_batch_count, sizeof *tasks);
    for (int32_t i = 0; i < batch->micro_batch_count; i++)
        tasks[i] = (nb_task){.token_count = batch->micro_batches[i].token_count,
                             .audited = nb_random_unit(&random) < audit_fraction};
    return tasks;
}

/* Each call has a thread, so freed chunks pile up in all of malloc's arenas. */
static void tidy_memory(trainer *t)
{
    enum { INTERVAL_SECONDS = 5 };
    if (t->step_start_seconds - t->tidied_seconds < INTERVAL_SECONDS)
        return;
    t->tidied_seconds = t->step_start_seconds;
    nb_release_free_memory();
}

static bool gather_gradient(trainer *t, const nb_batch *batch, nb_step_metrics *metrics,
                            nb_error *err)
{
    const nb_adapter *adapter = t->job->adapter;
    nb_task *tasks = describe_tasks(batch, t->service->audit_fraction);
    nb_open_step step = {
        .number = metrics->step,
        .batch = batch,
        .tasks = tasks,
        .dataset = t->job->dataset,
        .adapter = adapter->values,
        .adapter_hash = nb_hash_of(adapter->values, (size_t)adapter->value_count * sizeof(float)),
    };
    nb_exchange_start_step(t->exchange, &step);
    tidy_memory(t); /* while the workers compute */
    int64_t loss_sum = 0;
    bool ok = collect_contributions(t, step.number, &loss_sum, err);
    free(tasks);
    metrics->loss = (double)loss_sum / NB_LOSS_SCALE / (double)batch->target_count;
    metrics->token_count = batch->token_count;
    metrics->worker_count = nb_exchange_contributor_count(t->exchange);
    return ok;
}

/* The step's line is logged under the lock, so no checkpoint can have the step without it. */
static bool apply_gradient(trainer *t, nb_step_metrics *metrics, nb_error *err)
{
    nb_job *job = t->job;
    metrics->learning_rate =
        nb_schedule_rate(&job->settings.schedule, metrics->step, job->total_steps);
    pthread_mutex_lock(&job->state_lock);
    bool finite = nb_optimizer_step(job->optimizer, job->adapter->values, t->sum, metrics->step,
                                    metrics->learning_rate, &metrics->gradient_norm);
    metrics->seconds = nb_now_seconds() - t->step_start_seconds;
    t->step_start_seconds += metrics->seconds;
    job->spoilt = !finite;
    if (finite) {
        job->steps_done = metrics->step;
        nb_output_log_step(t->service->output, metrics);
    }
    pthread_mutex_unlock(&job->state_lock);
    return finite ||
           nb_fail(err, "step %d: the update is not finite; lower --learning-rate", metrics->step);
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

static bool run_steps(trainer *t, nb_error *err)
{
    nb_job *job = t->job;
    nb_report report = nb_report_start(job->steps_done, job->total_steps);
    t->step_start_seconds = nb_now_seconds();
    while (job->steps_done < job->total_steps) {
        nb_step_metrics metrics = {.step = job->steps_done + 1};
        nb_batch batch = nb_batcher_step(job->batcher, metrics.step);
        if (report.step_count == 0)
            warn_of_idle_devices(t, &batch);
        bool ok = gather_gradient(t, &batch, &metrics, err) && apply_gradient(t, &metrics, err);
        nb_batch_free(&batch);
        if (!ok)
            return false;
        nb_report_step(&report, &metrics);
        nb_exchange_finish_step(t->exchange, metrics.loss,
                                (double)metrics.token_count / metrics.seconds);
        nb_saver_step_done(t->service->saver, metrics.step);
    }
    nb_report_end(&report);
    return true;
}

bool nb_train(const nb_service *service, int thread_count, nb_error *err)
{
    trainer t = {
        .service = service,
        .job = service->job,
        .exchange = service->exchange,
        .thread_count = thread_count,
    };
    t.sum =
        nb_try_alloc((size_t)t.job->adapter->value_count, sizeof *t.sum, "the gradient sum", err);
    bool ok = t.sum && nb_exchange_open(t.exchange, err) && run_steps(&t, err);
    nb_progress_clear();
    free(t.sum);
    return ok;
}
