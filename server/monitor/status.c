#include "server/monitor/status.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "rpc/messages/message.h"
#include "server/monitor/limit.h"

static Nibble__V1__LossPoint *new_point(nb_loss_point point)
{
    Nibble__V1__LossPoint *message = nb_message_alloc(&nibble__v1__loss_point__descriptor);
    message->step = (uint32_t)point.step;
    message->loss = point.loss;
    return message;
}

static Nibble__V1__WorkerFigures *new_figures(const nb_worker_figures *figures)
{
    Nibble__V1__WorkerFigures *message = nb_message_alloc(&nibble__v1__worker_figures__descriptor);
    *message = nb_figures_message(figures);
    message->placement = nb_strdup(figures->placement);
    return message;
}

static void add_workers(Nibble__V1__Status *status, const nb_fleet_status *now)
{
    status->mixed_fleet = now->history.mixed;
    status->n_workers = now->worker_count;
    status->workers = nb_alloc(now->worker_count, sizeof(Nibble__V1__WorkerStatus *));
    for (size_t i = 0; i < now->worker_count; i++) {
        const nb_worker_status *worker = &now->workers[i];
        Nibble__V1__WorkerStatus *message =
            nb_message_alloc(&nibble__v1__worker_status__descriptor);
        message->name = nb_strdup(worker->identity.name);
        message->state = nb_strdup(nb_choice_name(NB_MEMBER_STATE_NAMES, (int)worker->state).text);
        message->device_kind = nb_strdup(worker->identity.device_kind);
        message->device_count = worker->identity.device_count;
        message->micro_batches = worker->counted_count;
        message->figures = new_figures(&worker->figures);
        status->workers[i] = message;
    }
}

static void add_state(Nibble__V1__Status *status, const nb_fleet_status *now,
                      const nb_activity_view *activity)
{
    bool is_loading = now->state == NB_JOB_LOADING;
    nb_job_state state = is_loading && activity->is_quantizing ? NB_JOB_QUANTIZING : now->state;
    status->state = nb_strdup(nb_job_state_name(state).text);
    status->error = nb_strdup(now->error.message);
    const char *task = is_loading ? activity->task : "",
               *detail = is_loading ? activity->task_detail : "";
    status->activity = nb_format("%s%s%s", task, *detail ? ": " : "", detail);
    status->activity_fraction = is_loading ? activity->task_fraction : 0;
}

static void add_steps(Nibble__V1__Status *status, const nb_fleet_status *now,
                      const nb_history *history, int32_t total_steps)
{
    /* A step is logged a moment before the exchange hears of it, and the loss must be its own. */
    status->step = (uint32_t)NB_MAX(now->steps_finished, history->last.step);
    status->total_steps = (uint32_t)total_steps;
    status->loss = history->last.loss;
    status->tokens_per_second = nb_metrics_tokens_per_second(&history->last);
    if (total_steps > 0 && !nb_job_state_is_final(now->state))
        status->seconds_left = nb_history_seconds_left(history, total_steps);
    status->eval = new_point(history->eval);
    status->best_eval = new_point(history->best_eval);
    status->initial_eval_loss = history->initial_eval_loss;
    status->reward_accuracy = history->last.rewards.accuracy;
    status->reward_margin = history->last.rewards.margin;
    status->eval_reward_accuracy = history->eval_rewards.accuracy;
    status->eval_reward_margin = history->eval_rewards.margin;
    status->n_loss_curve = (size_t)history->point_count;
    status->loss_curve = nb_alloc(status->n_loss_curve, sizeof(Nibble__V1__LossPoint *));
    for (size_t i = 0; i < status->n_loss_curve; i++)
        status->loss_curve[i] = new_point(history->curve[i]);
}

static void add_events(Nibble__V1__Status *status, const nb_activity_view *activity)
{
    status->n_events = activity->event_count;
    status->events = nb_alloc(status->n_events, sizeof(Nibble__V1__Event *));
    for (size_t i = 0; i < status->n_events; i++) {
        status->events[i] = nb_message_alloc(&nibble__v1__event__descriptor);
        status->events[i]->unix_seconds = activity->events[i].unix_seconds;
        status->events[i]->text = nb_strdup(activity->events[i].text);
    }
}

/* Frees the list of workers. */
static Nibble__V1__Status *new_status(nb_fleet_status *now, nb_activity *source, const char *model)
{
    nb_activity_view activity = nb_activity_read(source);
    nb_limit limit = nb_limit_of(now);
    Nibble__V1__Status *status = nb_message_alloc(&nibble__v1__status__descriptor);
    status->model = nb_printable_copy(model);
    status->limit = nb_strdup(nb_choice_name(NB_LIMIT_NAMES, (int)limit.kind).text);
    status->limit_text = nb_strdup(limit.text);
    add_state(status, now, &activity);
    add_workers(status, now);
    add_events(status, &activity);
    free(now->workers);
    return status;
}

Nibble__V1__Status *nb_status_take(const nb_live_job *live)
{
    const nb_job *job = live->job;
    nb_fleet_status now = nb_exchange_status(live->exchange);
    nb_history history = nb_output_folder_history(live->output);
    Nibble__V1__Status *status = new_status(&now, live->options.activity, job->settings.model);
    status->name = nb_strdup(live->options.name);
    status->objective = nb_strdup(
        job->is_driven ? "custom" : nb_choice_name(NB_OBJECTIVE_NAMES, (int)job->objective).text);
    status->saved_step = (uint32_t)nb_checkpoint_saver_saved_step(live->saver);
    add_steps(status, &now, &history, job->total_steps);
    return status;
}

Nibble__V1__Status *nb_status_of_fleet(nb_fleet *fleet, nb_activity *activity, const char *model)
{
    nb_fleet_status now = nb_fleet_status_take(fleet);
    Nibble__V1__Status *status = new_status(&now, activity, model);
    status->takes_jobs = true;
    status->eval = new_point((nb_loss_point){0});
    status->best_eval = new_point((nb_loss_point){0});
    return status;
}
