#include "server/training/trainer.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/host_memory.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/trace.h"
#include "base/wording.h"
#include "server/job/course.h"
#include "server/storage/final_adapters.h"
#include "server/training/outgoing_adapter.h"
#include "server/training/step_progress.h"
#include "tensor/fixed_point.h"

typedef struct {
    const nb_live_job *live;
    nb_job *job;
    nb_exchange *exchange;
    int thread_count;
    int64_t *sum; /* [value_count]; zero between steps */
    nb_outgoing_adapter outgoing;
    const nb_adapter *published; /* the one that `outgoing` holds, or NULL if it is stale */
    nb_batch next_batch;         /* packed while the workers compute the step before */
    bool has_held_out_references;
    double step_start_seconds;
    double tidied_seconds;
} trainer;

static bool collect_contributions(trainer *t, int32_t step, int64_t *loss_sum, nb_error *err)
{
    nb_contribution *next;
    while (nb_exchange_take_contribution(t->exchange, &next, err)) {
        if (!next)
            return true;
        double start_seconds = nb_now_seconds();
        bool fits = nb_contribution_add_to(next, t->sum, t->thread_count) &&
                    nb_add_exactly(loss_sum, &nb_contribution_trailer(next)->loss_sum, 1);
        nb_contribution_free(next);
        nb_trace_span("server", "add a contribution", start_seconds);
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
        tasks[i] = (nb_task){.token_count = nb_count_rows(&batch->micro_batches[i]),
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

static void publish(trainer *t, const nb_adapter *adapter)
{
    if (t->published == adapter)
        return;
    double start_seconds = nb_now_seconds();
    /* A step moves one of DoRA's magnitudes by far less than bf16 can tell. */
    bool with_bf16 = nb_exchange_wants_bf16(t->exchange) && !adapter->lora.use_dora;
    nb_outgoing_adapter_encode(&t->outgoing, adapter, with_bf16, t->thread_count);
    t->published = adapter;
    nb_trace_span("server", "publish the adapter", start_seconds);
}

/* Has the fleet compute a batch at an adapter, and adds to *loss_sum. The round needs only its
 * number, batch and kind. */
static bool run_round(trainer *t, nb_open_step round, const nb_adapter *adapter, int64_t *loss_sum,
                      nb_error *err)
{
    nb_job *job = t->job;
    publish(t, adapter);
    nb_task *tasks = describe_tasks(round.batch, t->live->audit_fraction);
    round.tasks = tasks;
    round.dataset = round.is_evaluation ? job->held_out : job->dataset;
    round.fp32 = t->outgoing.fp32;
    round.bf16 = t->outgoing.bf16;
    round.dpo = job->settings.dpo;
    nb_exchange_start_step(t->exchange, &round);
    /* While the workers compute. */
    tidy_memory(t);
    if (round.work == NB_WORK_GRADIENT && round.number < job->total_steps)
        t->next_batch = nb_batcher_step(job->batcher, round.number + 1);
    bool ok = collect_contributions(t, round.number, loss_sum, err);
    free(tasks);
    return ok;
}

/* Gives the round's batch of pairs its reference losses. On their first visit the fleet computes
 * those, in the very micro-batches in which the adapter then sees them. */
static bool add_references(trainer *t, nb_open_step round, nb_batch *batch, nb_error *err)
{
    nb_job *job = t->job;
    float *table = job->references.values;
    bool is_first_visit = round.number <= nb_batcher_steps_per_epoch(job->batcher);
    if (round.is_evaluation) {
        table += nb_dataset_count(job->dataset).example_count;
        is_first_visit = !t->has_held_out_references;
    }
    nb_batch_want_losses(batch);
    if (is_first_visit) {
        int64_t unused = 0;
        round.work = NB_WORK_LOSS;
        if (!run_round(t, round, job->reference, &unused, err))
            return false;
        pthread_mutex_lock(&job->state_lock);
        nb_references_store(table, batch);
        pthread_mutex_unlock(&job->state_lock);
    }
    nb_references_attach(batch, table);
    return true;
}

/* What one or more batches come to. */
typedef struct {
    int64_t loss_sum, target_count;
    nb_dpo_tally pairs;
} totals;

/* Computes a batch at the job's adapter, and adds it to the totals. */
static bool compute(trainer *t, int32_t step, nb_batch *batch, nb_work_kind work, totals *sums,
                    nb_error *err)
{
    nb_open_step round = {
        .number = step, .batch = batch, .work = work, .is_evaluation = work == NB_WORK_LOSS};
    if ((batch->pair_count > 0 && !add_references(t, round, batch, err)) ||
        !run_round(t, round, t->job->adapter, &sums->loss_sum, err))
        return false;
    sums->target_count += batch->target_count;
    if (batch->pair_count > 0)
        nb_batch_tally_pairs(&sums->pairs, batch, &t->job->settings.dpo);
    return true;
}

static double loss_of(const trainer *t, const totals *sums)
{
    return sums->pairs.pair_count > 0 ? nb_dpo_tally_loss(&sums->pairs, &t->job->settings.dpo)
                                      : nb_mean_loss(sums->loss_sum, sums->target_count);
}

static bool gather_gradient(trainer *t, nb_batch *batch, nb_step_metrics *metrics, nb_error *err)
{
    totals sums = {0};
    t->published = NULL; /* an update may have changed it */
    if (!compute(t, metrics->step, batch, NB_WORK_GRADIENT, &sums, err))
        return false;
    metrics->is_empty = batch->target_count == 0;
    metrics->loss = metrics->is_empty ? 0 : loss_of(t, &sums);
    metrics->has_rewards = sums.pairs.pair_count > 0;
    if (metrics->has_rewards)
        metrics->rewards = nb_dpo_tally_rewards(&sums.pairs);
    metrics->token_count = batch->token_count;
    metrics->computed_count = batch->row_count;
    metrics->worker_count = nb_exchange_contributor_count(t->exchange);
    return true;
}

static bool evaluate(trainer *t, nb_step_metrics *metrics, nb_error *err)
{
    nb_job *job = t->job;
    totals sums = {0};
    t->published = NULL; /* the step's update has changed it */
    for (int64_t round = 1; round <= nb_batcher_steps_per_epoch(job->eval_batcher); round++) {
        nb_batch batch = nb_batcher_step(job->eval_batcher, round);
        bool ok = compute(t, metrics->step, &batch, NB_WORK_LOSS, &sums, err);
        nb_batch_free(&batch);
        if (!ok)
            return false;
    }
    metrics->eval_loss = loss_of(t, &sums);
    metrics->has_eval_rewards = sums.pairs.pair_count > 0;
    if (metrics->has_eval_rewards)
        metrics->eval_rewards = nb_dpo_tally_rewards(&sums.pairs);
    t->has_held_out_references = true;
    t->step_start_seconds = nb_now_seconds(); /* an evaluation is part of no step's time */
    return true;
}

/* What later evaluations are measured against. It is no candidate for the best, since it has no
 * adapter worth keeping, and so the patience does not count from it. */
static bool evaluate_before_training(trainer *t, nb_step_progress *progress, nb_error *err)
{
    nb_step_metrics metrics = {.step = 0, .is_empty = true, .was_evaluated = true};
    if (!evaluate(t, &metrics, err))
        return false;
    nb_output_folder_log_step(t->live->output, &metrics);
    nb_step_progress_add(progress, &metrics);
    nb_exchange_finish_step(t->exchange);
    return true;
}

/* With the job's lock held, so that no checkpoint can have the step without its line. */
static void finish_step(trainer *t, const nb_step_metrics *metrics)
{
    nb_job *job = t->job;
    if (metrics->was_evaluated && (job->best.step == 0 || metrics->eval_loss < job->best.loss)) {
        job->best = (nb_best){metrics->step, metrics->eval_loss};
        memcpy(job->best_values, job->adapter->values,
               (size_t)job->adapter->value_count * sizeof(float));
    }
    job->steps_done = metrics->step;
    nb_job_snapshot_free(&job->before_update);
    nb_output_folder_log_step(t->live->output, metrics);
}

static bool apply_gradient(trainer *t, nb_step_metrics *metrics, nb_error *err)
{
    nb_job *job = t->job;
    nb_job_snapshot before = {0};
    if (metrics->was_evaluated && !nb_job_take_snapshot(job, &before, NB_SNAPSHOT_UPDATED, err))
        return false;
    nb_schedule schedule = nb_settings_schedule(&job->settings, job->objective);
    metrics->learning_rate =
        nb_schedule_rate(&schedule, metrics->step, nb_course_length_at(job, metrics->step));
    pthread_mutex_lock(&job->state_lock);
    job->before_update = before;
    double start_seconds = nb_now_seconds();
    /* A step whose rows are all left out changes nothing, not even by momentum. */
    bool finite = metrics->is_empty ||
                  nb_optimizer_step(job->optimizer, job->adapter->values, t->sum, metrics->step,
                                    metrics->learning_rate, &metrics->gradient_norm);
    nb_trace_span("server", "AdamW", start_seconds);
    metrics->seconds = nb_now_seconds() - t->step_start_seconds;
    t->step_start_seconds += metrics->seconds;
    job->spoilt = !finite;
    if (finite && !metrics->was_evaluated)
        finish_step(t, metrics);
    pthread_mutex_unlock(&job->state_lock);
    return finite ||
           nb_fail(err, "step %d: the update is not finite; lower --learning-rate", metrics->step);
}

/* Not having it on disk is no reason to stop: it is in every checkpoint, and written at the end. */
static void write_best_or_warn(const trainer *t)
{
    nb_error err;
    if (!nb_final_adapters_write_best(t->job, t->live->output, &err))
        nb_warn("%s; training goes on", err.message);
}

static bool evaluate_and_finish(trainer *t, nb_step_metrics *metrics, nb_error *err)
{
    nb_job *job = t->job;
    if (!evaluate(t, metrics, err))
        return false;
    pthread_mutex_lock(&job->state_lock);
    finish_step(t, metrics);
    pthread_mutex_unlock(&job->state_lock);
    if (job->best.step == metrics->step)
        write_best_or_warn(t);
    return true;
}

static void end_if_patience_is_spent(nb_job *job)
{
    const nb_eval_settings *eval = &job->settings.eval;
    if (job->steps_done == job->total_steps || !nb_job_patience_is_spent(job))
        return;
    nb_log("finishing early, after step %d of %d: the last %d evaluation%s brought no lower loss",
           job->steps_done, job->total_steps, eval->patience, nb_plural(eval->patience));
    job->total_steps = job->steps_done;
}

static void warn_of_idle_devices(trainer *t, const nb_batch *batch)
{
    nb_fleet_status now = nb_exchange_status(t->exchange);
    int64_t device_count = 0;
    for (size_t i = 0; i < now.worker_count; i++)
        device_count += now.workers[i].identity.device_count;
    free(now.workers);
    if (batch->micro_batch_count > 0 && batch->micro_batch_count < device_count)
        nb_warn("a step has %d micro-batch%s for %lld devices, so some will be idle; lower "
                "--micro-batch-tokens or raise --batch-size",
                batch->micro_batch_count, batch->micro_batch_count == 1 ? "" : "es",
                (long long)device_count);
}

static bool run_steps(trainer *t, nb_error *err)
{
    nb_job *job = t->job;
    nb_step_progress progress = nb_step_progress_start(job->steps_done, job->total_steps);
    t->step_start_seconds = nb_now_seconds();
    write_best_or_warn(t); /* the folder may be behind the checkpoint */
    t->next_batch = nb_batcher_step(job->batcher, job->steps_done + 1);
    warn_of_idle_devices(t, &t->next_batch);
    if (job->steps_done == 0 && nb_job_has_held_out(job) &&
        !evaluate_before_training(t, &progress, err))
        return false;
    while (job->steps_done < job->total_steps) {
        nb_step_metrics metrics = {.step = job->steps_done + 1};
        metrics.was_evaluated = nb_job_has_held_out(job) &&
                                nb_evaluation_is_due(&job->settings.eval, metrics.step,
                                                     nb_course_length_at(job, metrics.step));
        nb_trace_step(metrics.step);
        nb_batch batch = t->next_batch;
        t->next_batch = (nb_batch){0};
        bool ok = gather_gradient(t, &batch, &metrics, err) && apply_gradient(t, &metrics, err) &&
                  (!metrics.was_evaluated || evaluate_and_finish(t, &metrics, err));
        nb_batch_free(&batch);
        if (!ok)
            return false;
        nb_step_progress_add(&progress, &metrics);
        end_if_patience_is_spent(job);
        nb_exchange_finish_step(t->exchange);
        nb_checkpoint_saver_step_done(t->live->saver, metrics.step);
    }
    nb_step_progress_end(&progress);
    return true;
}

bool nb_train(const nb_live_job *live, int thread_count, nb_error *err)
{
    trainer t = {
        .live = live,
        .job = live->job,
        .exchange = live->exchange,
        .thread_count = thread_count,
        /* Only a checkpoint that has a best step is sure to hold them. */
        .has_held_out_references = live->job->best.step > 0,
    };
    t.sum =
        nb_try_alloc((size_t)t.job->adapter->value_count, sizeof *t.sum, "the gradient sum", err);
    bool ok = t.sum && nb_exchange_open(t.exchange, err) && run_steps(&t, err);
    nb_progress_clear();
    nb_batch_free(&t.next_batch);
    nb_outgoing_adapter_free(&t.outgoing);
    free(t.sum);
    return ok;
}
