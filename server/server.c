#include "server/server.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "job/starting_point.h"
#include "server/access/entrance.h"
#include "server/job/course.h"
#include "server/job/fingerprint.h"
#include "server/monitor/prometheus.h"
#include "server/service/service.h"
#include "server/storage/final_adapters.h"
#include "server/storage/job_card.h"
#include "server/storage/saved_job.h"
#include "server/training/trainer.h"

enum {
    ABSENT_WORKER_WAIT_MS = 10000,
    /* Longer than a waiting worker's pause between tries, so that each gets to hear of the end. */
    SHORTEST_LIFE_MS = 1500,
    RETRY_MS = 500,
};

struct nb_server {
    nb_server_options options;
    nb_found_checkpoint resumed;
    json_t *fingerprint;
    nb_service service;
    nb_live_job *live; /* the service's */
    nb_entrance entrance;
    nb_listener *listener;
    nb_prometheus_file *textfile; /* or NULL */
    int64_t listening_since_ms;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool is_giving_up;
};

/* -- The job, new or resumed -- */

static bool is_same_job(const nb_server *server, nb_error *err)
{
    return server->resumed.step == 0 || nb_saved_job_check(&server->resumed, server->fingerprint,
                                                           server->options.job.extend, err);
}

static bool open_job(nb_server *server, nb_error *err)
{
    const nb_server_options *options = &server->options;
    nb_found_checkpoint *resumed = &server->resumed;
    if (!nb_checkpoints_find(resumed, options->output, err))
        return false;
    if (resumed->step == 0 &&
        !nb_final_adapters_check_fresh(server->live->output, &options->job, err))
        return false;

    const char *commit = nb_saved_job_commit(resumed, options->job.model);
    nb_job *job = server->live->job =
        nb_job_open(&options->job, resumed->path, commit, options->thread_count, err);
    if (!job)
        return false;
    if (resumed->step > 0)
        nb_saved_job_resume(job, resumed);
    server->fingerprint = nb_fingerprint_of_job(job);
    if (resumed->step == 0)
        return true;
    return is_same_job(server, err) && nb_job_keep_reference(job, err) &&
           nb_output_folder_recall(server->live->output, resumed->step, err) &&
           nb_checkpoints_load(resumed, &job->config, job->adapter,
                               nb_optimizer_moments(job->optimizer), job->best_values,
                               &job->references, err);
}

/* -- Listening -- */

static bool start_service(nb_server *server, nb_error *err)
{
    const nb_server_options *given = &server->options;
    nb_entrance_options entrance = {.output = given->output,
                                    .listen = given->listen,
                                    .advertise = given->advertise,
                                    .credentials = given->credentials,
                                    .insecure = given->insecure};
    if (!nb_entrance_open(&server->entrance, &entrance, err))
        return false;
    server->live->audit_fraction = given->audit_fraction;
    server->live->exchange =
        nb_exchange_new(server->resumed.step, nb_saved_job_devices(&server->resumed));
    server->service.traffic = nb_traffic_new(server->live->job->adapter->value_count);
    server->live->saver = nb_checkpoint_saver_start(
        server->live->job, server->live->output, server->live->exchange, server->fingerprint,
        &server->resumed, &(nb_save_options){given->save_steps, given->save_seconds});

    const char *textfile = given->prometheus;
    server->textfile = textfile ? nb_prometheus_file_start(textfile, server->live, err) : NULL;
    if (textfile && !server->textfile)
        return false;

    nb_listener_options options = nb_service_listener_options(&server->service);
    options.address = given->listen;
    options.credentials = server->entrance.credentials;
    server->listener = nb_listener_start(&options, err);
    server->listening_since_ms = nb_now_ms();
    return server->listener &&
           nb_entrance_announce(&server->entrance, nb_listener_port(server->listener), err);
}

nb_server *nb_server_start(const nb_server_options *options, nb_error *err)
{
    nb_server *server = nb_alloc(1, sizeof *server);
    server->options = *options;
    server->live = &server->service.live;
    pthread_mutex_init(&server->lock, NULL);
    pthread_cond_init(&server->changed, NULL);
    server->live->activity = nb_activity_new();
    nb_log_set_listener(nb_activity_listener(server->live->activity));
    /* Locked first, so that no other server saves there after we have looked. */
    server->live->output = nb_output_folder_open(options->output, err);
    if (server->live->output && open_job(server, err) && start_service(server, err))
        return server;
    nb_server_free(server);
    return NULL;
}

void nb_server_free(nb_server *server)
{
    if (!server)
        return;
    nb_listener_free(server->listener);
    nb_prometheus_file_free(server->textfile);
    nb_checkpoint_saver_free(server->live->saver);
    nb_exchange_free(server->live->exchange);
    nb_traffic_free(server->service.traffic);
    nb_output_folder_free(server->live->output);
    nb_job_free(server->live->job);
    nb_entrance_free(&server->entrance);
    json_decref(server->fingerprint);
    nb_found_checkpoint_free(&server->resumed);
    nb_log_set_listener(NULL);
    nb_activity_free(server->live->activity);
    free(server);
}

const char *nb_server_join_file(const nb_server *server)
{
    return server->entrance.join_file;
}

bool nb_server_has_steps_left(nb_server *server)
{
    return nb_job_steps_done(server->live->job) < server->live->job->total_steps;
}

/* -- Running -- */

static bool load_data(nb_server *server, nb_error *err)
{
    nb_job *job = server->live->job;
    if (!nb_job_load_data(job, server->options.thread_count, err))
        return false;
    nb_fingerprint_add_data(server->fingerprint, job);
    return is_same_job(server, err) && nb_job_prepare_references(job, err) &&
           nb_course_set(job, server->resumed.job, err);
}

static void note_packing(void *context)
{
    const nb_live_job *live = context;
    nb_activity_set_quantizing(live->activity, true);
}

static void offer_shard(void *context, int32_t index, const nb_shard *shard)
{
    (void)index;
    const nb_live_job *live = context;
    nb_exchange_offer_shard(live->exchange, shard);
}

static void withdraw_shards(void *context)
{
    const nb_live_job *live = context;
    nb_shelf_clear(nb_exchange_shelf(live->exchange));
}

static bool load_base(nb_server *server, nb_error *err)
{
    const nb_server_options *options = &server->options;
    nb_job *job = server->live->job;
    nb_shard_listener listener = {.on_packing = note_packing,
                                  .on_shard = offer_shard,
                                  .on_failure = withdraw_shards,
                                  .context = server->live};
    if (!nb_job_card_prepare(job, err))
        return false;
    job->base = nb_load_base(job->source, &job->config, job->settings.quant,
                             options->cache.folder ? &options->cache : NULL, options->thread_count,
                             &listener, err);
    nb_activity_set_quantizing(server->live->activity, false);
    if (!job->base)
        return false;
    nb_fingerprint_add_base(server->fingerprint, job->base);
    if (!job->is_resumed)
        job->identity = nb_fingerprint_id(server->fingerprint, &job->config);
    if (!nb_job_meet_base(job, options->thread_count, err))
        return false;
    job->is_loaded = true;
    return is_same_job(server, err);
}

/* The data comes first, so that a mistake in it shows before the weights are even downloaded. */
bool nb_server_load(nb_server *server, nb_error *err)
{
    if (!load_data(server, err) || !load_base(server, err) ||
        !nb_final_adapters_check_own(server->live->job, server->live->output, err))
        return false;
    json_t *hyperparameters = nb_job_hyperparameters(server->live->job);
    bool ok =
        nb_output_folder_rewind(server->live->output, server->resumed.step, hyperparameters, err);
    json_decref(hyperparameters);
    if (ok && server->resumed.step > 0 && nb_server_has_steps_left(server))
        nb_log("resuming after step %d, from %s", server->resumed.step, server->resumed.path);
    return ok;
}

/* -- The end, at which nothing is dropped that is only in memory -- */

/* No room will ever bring the folder back, so the workers are let go. */
static void strand(nb_server *server, nb_error *err)
{
    char *joining = nb_entrance_rescue(&server->entrance);
    nb_fail(err,
            "%s, so the adapter of step %d is only in this server's memory; take it with: nibble "
            "fetch %s --output DIR",
            err->message, nb_job_steps_done(server->live->job), joining);
    free(joining);
    nb_exchange_end(server->live->exchange, NB_FAILED, err->message);
    nb_warn("%s", err->message);
    nb_log("answering until SIGTERM or Ctrl-C");
    pthread_mutex_lock(&server->lock);
    while (!server->is_giving_up)
        pthread_cond_wait(&server->changed, &server->lock);
    pthread_mutex_unlock(&server->lock);
}

/* False once there is no more use in waiting. */
static bool rest(nb_server *server, int64_t duration_ms)
{
    pthread_mutex_lock(&server->lock);
    if (!server->is_giving_up)
        nb_wait_ms(&server->changed, &server->lock, duration_ms);
    bool go_on = !server->is_giving_up;
    pthread_mutex_unlock(&server->lock);
    return go_on && nb_exchange_ending(server->live->exchange) != NB_STOPPED;
}

/* Saves the job and then, if it is finished, writes its result: the checkpoint is what tells the
 * next run that the adapter is its own. Tries until that succeeds, unless a new run could as well.
 */
static bool store(nb_server *server, bool is_finished, nb_error *err)
{
    for (bool is_first = true;; is_first = false) {
        int64_t start_ms = nb_now_ms();
        bool is_saved = nb_checkpoint_saver_save(server->live->saver, NULL, err);
        if (is_saved &&
            (!is_finished || nb_final_adapters_write(server->live->job, server->live->output, err)))
            break;
        if (!nb_output_folder_check(server->live->output, err)) {
            strand(server, err);
            return false;
        }
        if (is_saved && !err->is_transient)
            return false;
        char *obstacle =
            nb_format("%s; waiting %s, while nibble fetch can take the adapter", err->message,
                      err->is_transient ? "for room" : "until it can be written");
        nb_exchange_set_obstacle(server->live->exchange, obstacle);
        if (is_first)
            nb_warn("%s", obstacle);
        free(obstacle);
        /* A large checkpoint may take long to fail, and keeps the disk full meanwhile. */
        if (!rest(server, RETRY_MS + 4 * (nb_now_ms() - start_ms)))
            return false;
    }
    nb_exchange_set_obstacle(server->live->exchange, NULL);
    return true;
}

static bool run_steps(nb_server *server, nb_error *err)
{
    if (nb_train(server->live, server->options.thread_count, err))
        return true;
    nb_exchange_end(server->live->exchange, NB_FAILED, err->message);
    /* After an update that was not finite, there is nothing to save. */
    nb_error unsaved;
    if (!server->live->job->spoilt || server->live->job->before_update.moments)
        store(server, false, &unsaved);
    return false;
}

static bool finish(nb_server *server, nb_error *err)
{
    const nb_job *job = server->live->job;
    if (server->resumed.step == job->total_steps) {
        if (nb_final_adapters_is_whole(job, server->live->output, server->resumed.path)) {
            nb_log("this job has already finished; its adapter is in %s", server->options.output);
            return true;
        }
        nb_log("this job has finished, but its result is not whole; it is restored from %s",
               server->resumed.path);
    }
    return store(server, true, err);
}

bool nb_server_train(nb_server *server, nb_error *err)
{
    if ((!nb_server_has_steps_left(server) || run_steps(server, err)) && finish(server, err)) {
        nb_exchange_end(server->live->exchange, NB_FINISHED, NULL);
        return true;
    }
    nb_exchange_end(server->live->exchange, NB_FAILED, err->message);
    if (nb_exchange_ending(server->live->exchange) != NB_STOPPED)
        return false;
    nb_log("stopped after step %d; the same command resumes", nb_job_steps_done(server->live->job));
    return true;
}

void nb_server_await_absent_workers(nb_server *server)
{
    int64_t lived_ms = nb_now_ms() - server->listening_since_ms;
    nb_sleep_ms(NB_MAX(SHORTEST_LIFE_MS - lived_ms, 0));
    nb_exchange_await_farewells(server->live->exchange, ABSENT_WORKER_WAIT_MS);
}

bool nb_server_has_ended(nb_server *server)
{
    return nb_exchange_ending(server->live->exchange) != NB_RUNNING;
}

nb_server_vitals nb_server_read_vitals(nb_server *server)
{
    nb_fleet_status now = nb_exchange_status(server->live->exchange);
    free(now.workers);
    return (nb_server_vitals){
        .state = now.state,
        .step = nb_job_steps_done(server->live->job),
        .total_steps = server->live->job->total_steps,
        .loss = nb_output_folder_history(server->live->output).last.loss,
        .worker_count = now.worker_count,
    };
}

void nb_server_expect_workers(nb_server *server, int count)
{
    nb_exchange_expect_workers(server->live->exchange, count);
}

void nb_server_abort(nb_server *server, const char *reason)
{
    nb_exchange_end(server->live->exchange, NB_FAILED, reason);
}

void nb_server_give_up(nb_server *server)
{
    pthread_mutex_lock(&server->lock);
    server->is_giving_up = true;
    pthread_cond_signal(&server->changed);
    pthread_mutex_unlock(&server->lock);
}

void nb_server_suspend(nb_server *server)
{
    nb_error err;
    nb_exchange_set_paused(server->live->exchange, true);
    if (!nb_checkpoint_saver_save(server->live->saver, NULL, &err))
        nb_warn("%s", err.message);
}
