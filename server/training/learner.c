#include "server/training/learner.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/host_memory.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/trace.h"
#include "rpc/messages/job_description.h"
#include "server/fleet/culprits.h"
#include "server/training/outgoing_adapter.h"
#include "tensor/fixed_point.h"

struct nb_learner {
    const nb_live_job *live;
    nb_job *job;
    int64_t *gradient;
    nb_outgoing_adapter outgoing;
    const nb_adapter *published; /* the one that `outgoing` holds, or NULL if it is stale */
    nb_task *tasks;              /* of the open round */
    int32_t round_number;
    double step_start_seconds;
    double tidied_seconds;
};

static nb_job_offer offer_of(const nb_live_job *live)
{
    const nb_job *job = live->job;
    const nb_job_description description = {.id = nb_system_random() | 1,
                                            .adapter = job->adapter,
                                            .seed = job->settings.batches.seed,
                                            .limits = job->limits};
    return (nb_job_offer){
        .description = nb_job_message(&description, &job->config),
        .value_count = job->adapter->value_count,
        .planning_advice = job->dataset ? nb_describe_longest_row(job->dataset, job->held_out,
                                                                  job->limits.example_length)
                                        : NULL,
        .is_audited = live->options.audit_fraction > 0,
        .is_driven = job->is_driven,
    };
}

nb_learner *nb_learner_open(const nb_live_job *live, nb_error *err)
{
    int64_t *gradient = nb_try_alloc((size_t)live->job->adapter->value_count, sizeof *gradient,
                                     "the gradient sum", err);
    if (!gradient)
        return NULL;
    nb_learner *learner = nb_alloc(1, sizeof *learner);
    *learner = (nb_learner){.live = live, .job = live->job, .gradient = gradient};
    nb_learner_start_clock(learner);
    nb_exchange_open(live->exchange, offer_of(live));
    return learner;
}

void nb_learner_free(nb_learner *learner)
{
    if (!learner)
        return;
    nb_outgoing_adapter_free(&learner->outgoing);
    free(learner->gradient);
    free(learner);
}

int64_t *nb_learner_gradient(nb_learner *learner)
{
    return learner->gradient;
}

/* -- Rounds -- */

/* Which are audited is left to chance, since it has no bearing on the result. */
static nb_task *describe_tasks(const nb_batch *batch, double audit_fraction)
{
    nb_random random = {.key = nb_system_random()};
    nb_task *tasks = nb_alloc((size_t)batch->micro_batch_count, sizeof *tasks);
    for (int32_t i = 0; i < batch->micro_batch_count; i++)
        tasks[i] = (nb_task){.token_count = nb_work_token_count(&batch->micro_batches[i]),
                             .audited = nb_random_unit(&random) < audit_fraction};
    return tasks;
}

/* Each call has a thread, so freed chunks pile up in all of malloc's arenas. */
static void tidy_memory(nb_learner *l)
{
    enum { INTERVAL_SECONDS = 5 };
    if (nb_now_seconds() - l->tidied_seconds < INTERVAL_SECONDS)
        return;
    l->tidied_seconds = nb_now_seconds();
    nb_release_free_memory();
}

static void publish(nb_learner *l, const nb_adapter *adapter)
{
    if (l->published == adapter)
        return;
    double start_seconds = nb_now_seconds();
    /* A step moves one of DoRA's magnitudes by far less than bf16 can tell. */
    bool with_bf16 = nb_exchange_wants_bf16(l->live->exchange) && !adapter->lora.use_dora;
    nb_outgoing_adapter_encode(&l->outgoing, adapter, with_bf16, l->live->options.thread_count);
    l->published = adapter;
    nb_trace_span("server", "publish the adapter", start_seconds);
}

void nb_learner_forget_adapter(nb_learner *learner)
{
    learner->published = NULL;
}

void nb_learner_start_round(nb_learner *learner, nb_open_step round, const nb_adapter *adapter)
{
    if (round.batch->micro_batch_count > 0)
        publish(learner, adapter);
    round.tasks = learner->tasks =
        describe_tasks(round.batch, learner->live->options.audit_fraction);
    round.fp32 = learner->outgoing.fp32;
    round.bf16 = learner->outgoing.bf16;
    learner->round_number = round.number;
    nb_exchange_start_step(learner->live->exchange, &round);
    tidy_memory(learner); /* while the workers compute */
}

static void refuse_as_too_large(const nb_learner *l)
{
    nb_error error;
    if (l->job->is_driven)
        nb_fail(&error, "the gradient is too large to sum; scale the weights down");
    else
        nb_fail(&error, "step %d: the gradient is too large to sum; lower --learning-rate",
                l->round_number);
    nb_exchange_fail_step(l->live->exchange, error.message);
}

bool nb_learner_collect(nb_learner *learner, int64_t *gradient, int64_t *loss_sum, nb_error *err)
{
    nb_contribution *next;
    bool ok;
    while ((ok = nb_exchange_take_contribution(learner->live->exchange, &next, err)) && next) {
        double start_seconds = nb_now_seconds();
        bool fits = nb_contribution_add_to(next, gradient, learner->live->options.thread_count) &&
                    nb_add_exactly(loss_sum, &nb_contribution_trailer(next)->loss_sum, 1);
        nb_contribution_free(next);
        nb_trace_span("server", "add a contribution", start_seconds);
        if (!fits)
            refuse_as_too_large(learner);
    }
    free(learner->tasks);
    learner->tasks = NULL;
    return ok;
}

/* -- Steps -- */

void nb_learner_start_clock(nb_learner *learner)
{
    learner->step_start_seconds = nb_now_seconds();
}

/* With the job's lock held, so that no checkpoint can have the step without its line. */
static void finish_step(nb_learner *l, const nb_step_metrics *metrics)
{
    nb_job *job = l->job;
    if (metrics->was_evaluated && (job->best.step == 0 || metrics->eval_loss < job->best.loss)) {
        job->best = (nb_best){metrics->step, metrics->eval_loss};
        memcpy(job->best_values, job->adapter->values,
               (size_t)job->adapter->value_count * sizeof(float));
    }
    job->steps_done = metrics->step;
    nb_job_snapshot_free(&job->before_update);
    nb_output_folder_log_step(l->live->output, metrics);
}

bool nb_learner_update(nb_learner *learner, const nb_adam *adam, nb_drive drive,
                       nb_step_metrics *metrics, nb_error *err)
{
    nb_job *job = learner->job;
    nb_job_snapshot before = {0};
    if (metrics->was_evaluated && !nb_job_take_snapshot(job, &before, NB_SNAPSHOT_UPDATED, err))
        return false;
    metrics->learning_rate = adam->learning_rate;
    learner->published = NULL;
    pthread_mutex_lock(&job->state_lock);
    job->before_update = before;
    job->drive = drive;
    double start_seconds = nb_now_seconds();
    /* A step without any rows changes nothing, not even by momentum. */
    bool finite = metrics->is_empty ||
                  nb_optimizer_step(job->optimizer, job->adapter->values, learner->gradient,
                                    drive.adam_steps, adam, &metrics->gradient_norm);
    nb_trace_span("server", "AdamW", start_seconds);
    metrics->seconds = nb_now_seconds() - learner->step_start_seconds;
    learner->step_start_seconds += metrics->seconds;
    job->spoilt = !finite;
    if (finite && !metrics->was_evaluated)
        finish_step(learner, metrics);
    pthread_mutex_unlock(&job->state_lock);
    return finite ||
           nb_fail(err, "step %d: the update is not finite; lower --learning-rate", metrics->step);
}

void nb_learner_finish_evaluated_step(nb_learner *learner, const nb_step_metrics *metrics)
{
    pthread_mutex_lock(&learner->job->state_lock);
    finish_step(learner, metrics);
    pthread_mutex_unlock(&learner->job->state_lock);
}
