#include "cli/process/serving.h"

#include <pthread.h>

#include "cli/process/local_workers.h"
#include "cli/process/notify.h"
#include "cli/process/signals.h"

static struct {
    pthread_mutex_t lock;
    pthread_cond_t signalled;
    nb_server *server;
    bool released;
} serving = {.lock = PTHREAD_MUTEX_INITIALIZER, .signalled = PTHREAD_COND_INITIALIZER};

static bool on_signal(int number)
{
    (void)number;
    nb_notify_stopping();
    pthread_mutex_lock(&serving.lock);
    /* After its end the job needs only moments more, and then has a status of its own to give. */
    if (serving.server && !serving.released && nb_server_has_ended(serving.server)) {
        serving.released = true;
        nb_server_give_up(serving.server);
        pthread_cond_signal(&serving.signalled);
        pthread_mutex_unlock(&serving.lock);
        return true;
    }
    /* The lock is kept, so that the server is not freed under us before the process dies. */
    nb_local_workers_kill();
    if (serving.server)
        nb_server_suspend(serving.server);
    return false;
}

void nb_serving_handle_signals(void)
{
    nb_handle_signals(on_signal);
}

nb_server *nb_serving_start(const nb_options *options, const char *listen, nb_error *err)
{
    nb_server_options settings = {
        .job = options->job,
        .max_running_jobs = options->max_jobs,
        .max_upload_bytes = options->max_upload_bytes,
        .output = options->output,
        .save_steps = options->save_steps,
        .save_seconds = options->save_seconds,
        .audit_fraction = options->audit_fraction,
        .prometheus = options->prometheus,
        .cache = options->cache,
        .listen = listen,
        .advertise = options->advertise,
        .credentials = options->credentials,
        .insecure = options->connect.insecure,
        .thread_count = options->thread_count,
    };
    nb_server *server = nb_server_start(&settings, err);
    pthread_mutex_lock(&serving.lock);
    serving.server = server;
    pthread_mutex_unlock(&serving.lock);
    return server;
}

void nb_serving_linger(void)
{
    pthread_mutex_lock(&serving.lock);
    while (!serving.released)
        pthread_cond_wait(&serving.signalled, &serving.lock);
    pthread_mutex_unlock(&serving.lock);
}

void nb_serving_end(void)
{
    pthread_mutex_lock(&serving.lock);
    nb_server *server = serving.server;
    serving.server = NULL;
    pthread_mutex_unlock(&serving.lock);
    nb_server_free(server);
}
