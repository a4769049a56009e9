#include "server/server.h"

#include <libgen.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/memory.h"
#include "server/access/entrance.h"
#include "server/coordinator/scheduler.h"
#include "server/monitor/prometheus.h"
#include "server/service/service.h"

enum {
    ABSENT_WORKER_WAIT_MS = 10000,
    /* Longer than a waiting worker's pause between tries, so that each gets to hear of the end. */
    SHORTEST_LIFE_MS = 1500,
    CHECK_MS = 200,
};

static_assert((int)NB_MOST_JOBS_AT_ONCE == NB_MAX_RUNNING_JOBS, "the command line's limit");

struct nb_server {
    nb_server_options options;
    nb_service service;
    char *job_name; /* of its only job */
    nb_queue_folder *queue;
    nb_entrance entrance;
    nb_listener *listener;
    nb_prometheus_file *textfile; /* or NULL */
    int64_t listening_since_ms;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool is_giving_up;
};

static bool takes_jobs(const nb_server *server)
{
    return server->options.job.data.count == 0;
}

/* -- What a job needs of its server -- */

static bool rest(void *context, int64_t duration_ms)
{
    nb_server *server = context;
    pthread_mutex_lock(&server->lock);
    if (!server->is_giving_up)
        nb_wait_ms(&server->changed, &server->lock, duration_ms);
    bool go_on = !server->is_giving_up;
    pthread_mutex_unlock(&server->lock);
    return go_on;
}

static char *name_access(void *context, const nb_live_job *live)
{
    const nb_server *server = context;
    char *access = nb_entrance_rescue(&server->entrance);
    char *whole = takes_jobs(server) ? nb_format("%s --job %s", access, live->options.name)
                                     : nb_strdup(access);
    free(access);
    return whole;
}

static nb_job_host host_of(nb_server *server)
{
    return (nb_job_host){rest, name_access, server};
}

/* -- Starting -- */

static bool open_base(nb_server *server, const nb_job_settings *settings, const char *commit,
                      nb_error *err)
{
    nb_service *service = &server->service;
    service->base = nb_base_open(settings, commit, err);
    if (service->base)
        service->fleet = nb_fleet_new(service->base->shelf, takes_jobs(server));
    return service->base != NULL;
}

/* The job comes first, as its checkpoint or its first adapter may say what the base is. */
static bool open_only_job(nb_server *server, nb_error *err)
{
    const nb_server_options *given = &server->options;
    if (nb_folder_holds(given->output, NB_QUEUE_FOLDER))
        return nb_fail(err,
                       "%s holds the jobs of a server that takes them; leave out --data and use "
                       "nibble submit, or choose another --output",
                       given->output);
    char *path = nb_strdup(given->output);
    server->job_name = nb_printable_copy(basename(path));
    free(path);
    const nb_live_job_options options = {.name = server->job_name,
                                         .settings = given->job,
                                         .output = given->output,
                                         .saving = {given->save_steps, given->save_seconds},
                                         .audit_fraction = given->audit_fraction,
                                         .thread_count = given->thread_count,
                                         .activity = server->service.activity};
    nb_live_job *live = server->service.only = nb_live_job_open(&options, err);
    if (!live ||
        !open_base(server, &live->job->settings, nb_model_source_commit(live->job->source), err))
        return false;
    nb_live_job_join(live, server->service.fleet);
    return true;
}

/* A merged model may say how it is to be packed. */
static bool open_shared_base(nb_server *server, nb_error *err)
{
    nb_job_settings settings = server->options.job;
    nb_trained trained = {0};
    nb_model_config *config = nb_alloc(1, sizeof *config);
    nb_model_source *source =
        nb_trained_open(&trained, &settings, NULL,
                        nb_queue_folder_commit(server->queue, settings.model), config, NULL, err);
    bool ok = source && open_base(server, &settings, nb_model_source_commit(source), err);
    nb_model_source_free(source);
    nb_trained_free(&trained);
    free(config);
    return ok;
}

static bool open_job_list(nb_server *server, nb_error *err)
{
    const nb_server_options *given = &server->options;
    nb_service *service = &server->service;
    server->queue = nb_queue_folder_open(given->output, err);
    if (!server->queue || !open_shared_base(server, err))
        return false;
    service->hosting = (nb_hosting){
        .queue = server->queue,
        .base = service->base,
        .fleet = service->fleet,
        .host = host_of(server),
        .upkeep = {{given->save_steps, given->save_seconds}, given->audit_fraction},
        .thread_count = given->thread_count,
    };
    service->max_upload_bytes = given->max_upload_bytes;
    service->jobs = nb_job_list_open(&service->hosting, given->max_running_jobs, err);
    return service->jobs != NULL;
}

static nb_figures take_figures(void *context)
{
    const nb_service *service = context;
    nb_figures figures = {.server = nb_service_status(service)};
    if (service->jobs)
        figures.jobs = nb_job_list_statuses(service->jobs, &figures.job_count);
    return figures;
}

static bool start_service(nb_server *server, nb_error *err)
{
    const nb_server_options *given = &server->options;
    nb_entrance_options entrance = {.output = given->output,
                                    .listen = given->listen,
                                    .advertise = given->advertise,
                                    .credentials = given->credentials,
                                    .insecure = given->insecure,
                                    .has_users = takes_jobs(server)};
    if (!nb_entrance_open(&server->entrance, &entrance, err))
        return false;
    if (given->prometheus) {
        server->textfile = nb_prometheus_file_start(given->prometheus, given->output, take_figures,
                                                    &server->service, err);
        if (!server->textfile)
            return false;
    }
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
    pthread_mutex_init(&server->lock, NULL);
    pthread_cond_init(&server->changed, NULL);
    server->service.traffic = nb_traffic_new();
    server->service.activity = nb_activity_new(NULL);
    nb_log_set_listener(nb_activity_listener(server->service.activity));
    if ((takes_jobs(server) ? open_job_list(server, err) : open_only_job(server, err)) &&
        start_service(server, err))
        return server;
    nb_server_free(server);
    return NULL;
}

void nb_server_free(nb_server *server)
{
    if (!server)
        return;
    nb_service *service = &server->service;
    nb_server_give_up(server);
    if (service->jobs)
        nb_job_list_close(service->jobs);
    nb_listener_free(server->listener);
    nb_prometheus_file_free(server->textfile);
    nb_job_list_free(service->jobs);
    nb_live_job_free(service->only);
    nb_fleet_free(service->fleet);
    nb_traffic_free(service->traffic);
    nb_base_free(service->base);
    nb_queue_folder_free(server->queue);
    nb_entrance_free(&server->entrance);
    nb_log_set_listener(NULL);
    nb_activity_free(service->activity);
    free(server->job_name);
    free(server);
}

const char *nb_server_join_file(const nb_server *server)
{
    return server->entrance.join_file;
}

bool nb_server_has_steps_left(nb_server *server)
{
    return nb_live_job_has_steps_left(server->service.only);
}

/* -- Running -- */

static void note_packing(void *context)
{
    const nb_service *service = context;
    nb_activity_set_quantizing(service->activity, true);
}

static void announce_shard(void *context)
{
    const nb_service *service = context;
    nb_fleet_announce_shard(service->fleet);
}

static bool load_base(nb_server *server, nb_error *err)
{
    nb_service *service = &server->service;
    bool ok = nb_base_load(service->base, &server->options.cache, server->options.thread_count,
                           (nb_base_listener){note_packing, announce_shard, service}, err);
    nb_activity_set_quantizing(service->activity, false);
    return ok;
}

bool nb_server_load(nb_server *server, nb_error *err)
{
    nb_service *service = &server->service;
    if (service->only)
        return nb_live_job_load_data(service->only, err) && load_base(server, err) &&
               nb_live_job_meet_base(service->only, service->base->packed, err);
    if (!load_base(server, err) || !nb_job_list_start(service->jobs, err))
        return false;
    nb_fleet_open(service->fleet);
    nb_log("taking jobs; send one with nibble submit, and its result will be in %s/NAME",
           nb_queue_folder_root(server->queue));
    return true;
}

bool nb_server_train(nb_server *server, nb_error *err)
{
    const nb_live_job *live = server->service.only;
    if (!live) {
        while (!nb_server_has_ended(server))
            nb_sleep_ms(CHECK_MS);
        nb_log("stopped; the same command takes jobs again");
        return true;
    }
    const nb_job_host host = host_of(server);
    if (!nb_job_run(live, &host, err))
        return false;
    if (nb_exchange_ending(live->exchange) == NB_STOPPED)
        nb_log("stopped after step %d; the same command resumes", nb_job_steps_done(live->job));
    return true;
}

void nb_server_await_absent_workers(nb_server *server)
{
    int64_t lived_ms = nb_now_ms() - server->listening_since_ms;
    nb_sleep_ms(NB_MAX(SHORTEST_LIFE_MS - lived_ms, 0));
    nb_fleet_await_farewells(server->service.fleet, ABSENT_WORKER_WAIT_MS);
}

bool nb_server_has_ended(nb_server *server)
{
    return nb_fleet_has_ended(server->service.fleet);
}

nb_server_vitals nb_server_read_vitals(nb_server *server)
{
    const nb_live_job *live = server->service.only;
    nb_fleet_status now =
        live ? nb_exchange_status(live->exchange) : nb_fleet_status_take(server->service.fleet);
    free(now.workers);
    nb_server_vitals vitals = {.state = now.state, .worker_count = now.worker_count};
    if (live) {
        vitals.step = nb_job_steps_done(live->job);
        vitals.total_steps = live->job->total_steps;
        vitals.loss = nb_output_folder_history(live->output).last.loss;
    } else {
        nb_job_list_count(server->service.jobs, &vitals.running_count, &vitals.queued_count);
    }
    return vitals;
}

void nb_server_expect_workers(nb_server *server, int count)
{
    nb_exchange_expect_workers(server->service.only->exchange, count);
}

void nb_server_abort(nb_server *server, const char *reason)
{
    nb_exchange_end(server->service.only->exchange, NB_FAILED, reason);
}

void nb_server_give_up(nb_server *server)
{
    pthread_mutex_lock(&server->lock);
    server->is_giving_up = true;
    pthread_cond_broadcast(&server->changed);
    pthread_mutex_unlock(&server->lock);
}

void nb_server_suspend(nb_server *server)
{
    if (server->service.only)
        nb_live_job_suspend(server->service.only);
    else
        nb_job_list_suspend(server->service.jobs);
}
