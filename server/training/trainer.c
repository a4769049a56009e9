#include "server/training/trainer.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/trace.h"
#include "base/wording.h"
#include "server/job/course.h"
#include "server/storage/final_adapters.h"
#include "server/training/learner.h"
#include "server/training/step_progress.h"
#include "tensor/fixed_point.h"

typedef struct {
    const nb_live_job *live;
    nb_job *job;
    nb_exchange *exchange;
    nb_learner *learner;
    nb_batch next_batch; /* packed while the workers compute the step before */
    bool has_held_out_references;
} trainer;

/* Has the fleet compute a batch at an adapter, and adds to *loss_sum. The round needs only its
 * number, batch and kind. */
static bool run_round(trainer *t, nb_open_step round, const nb_adapter *adapter, int64_t *loss_sum,
                      nb_error *err)
{
    nb_job *job = t->job;
    round.dataset = round.is_evaluation ? job->held_out : job->dataset;
    round.dpo = job->settings.dpo;
    nb_learner_start_round(t->learner, round, adapter);
    if (round.work == NB_WORK_GRADIENT && round.number < job->total_steps)
        t->next_batch = nb_batcher_step(job->batcher, round.number + 1);
    return nb_learner_collect(t->learner, nb_learner_gradient(t->learner), loss_sum, err);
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
    nb_learner_start_clock(t->learner); /* an evaluation is part of no step's time */
    return true;
}

/* What later evaluations are measured against. It is no candidate for the best, since it has no
 * adapter worth keeping, and so the patience does not count from it. */
static bool evaluate_before_training(trainer *t, double *loss, nb_error *err)
{
    nb_step_metrics metrics = {.step = 0};
    if (!evaluate(t, &metrics, err))
        return false;
    *loss = metrics.eval_loss;
    nb_output_folder_note_initial_eval_loss(t->live->output, *loss);
    nb_log("eval loss %.4f before step 1", *loss);
    nb_exchange_finish_step(t->exchange, 0);
    return true;
}

static bool apply_gradient(trainer *t, nb_step_metrics *metrics, nb_error *err)
{
    const nb_job *job = t->job;
    nb_schedule schedule = nb_settings_schedule(&job->settings, job->objective);
    const nb_adam adam = {
        .learning_rate =
            nb_schedule_rate(&schedule, metrics->step, nb_course_length_at(job, metrics->step)),
        .beta1 = 0.9,
        .beta2 = 0.999,
        .epsilon = 1e-8,
        .weight_decay = job->settings.optimizer.weight_decay,
        .max_gradient_norm = job->settings.optimizer.max_gradient_norm,
    };
    return nb_learner_update(t->learner, &adam, (nb_drive){.adam_steps = metrics->step}, metrics,
                             err);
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
    nb_learner_finish_evaluated_step(t->learner, metrics);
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
    if (!now.is_shared && batch->micro_batch_count > 0 && batch->micro_batch_count < device_count)
        nb_warn("a step has %d micro-batch%s for %lld devices, so some will be idle; lower "
                "--micro-batch-tokens or raise --batch-size",
                batch->micro_batch_count, batch->micro_batch_count == 1 ? "" : "es",
                (long long)device_count);
}

static bool run_steps(trainer *t, nb_error *err)
{
    nb_job *job = t->job;
    nb_step_progress progress = nb_step_progress_start(job->steps_done, job->total_steps);
    nb_learner_start_clock(t->learner);
    write_best_or_warn(t); /* the folder may be behind the checkpoint */
    t->next_batch = nb_batcher_step(job->batcher, job->steps_done + 1);
    warn_of_idle_devices(t, &t->next_batch);
    while (job->steps_done < job->total_steps) {
        nb_step_metrics metrics = {.step = job->steps_done + 1};
        if (metrics.step == 1 && nb_job_has_held_out(job) &&
            !evaluate_before_training(t, &metrics.initial_eval_loss, err))
            return false;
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
        nb_exchange_finish_step(t->exchange, metrics.step);
        nb_checkpoint_saver_step_done(t->live->saver, metrics.step);
    }
    nb_step_progress_end(&progress);
    return true;
}

bool nb_train(const nb_live_job *live, nb_error *err)
{
    trainer t = {
        .live = live,
        .job = live->job,
        .exchange = live->exchange,
        .learner = nb_learner_open(live, err),
        /* Only a checkpoint that has a best step is sure to hold them. */
        .has_held_out_references = live->job->best.step > 0,
    };
    bool ok = t.learner && nb_exchange_await_workers(t.exchange, err) && run_steps(&t, err);
    nb_progress_clear();
    nb_batch_free(&t.next_batch);
    nb_learner_free(t.learner);
    return ok;
}
