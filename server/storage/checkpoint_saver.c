#include "server/storage/checkpoint_saver.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/thread.h"
#include "server/storage/job_card.h"
#include "server/storage/saved_job.h"

enum { CHECK_MS = 250 };

struct nb_checkpoint_saver {
    nb_job *job;
    nb_output_folder *output;
    nb_exchange *exchange;
    const json_t *fingerprint;
    nb_save_options options;
    pthread_t thread;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool busy; /* someone is saving, and alone may change the three below */
    int32_t saved_step;
    uint64_t saved_call_count;
    char *saved_path;
    nb_job_snapshot pending; /* handed to the thread, together with `busy` */
    double tried_seconds;
    bool quitting;
    bool has_lost_folder; /* for the trainer alone */
};

static void take_turn(nb_checkpoint_saver *s)
{
    pthread_mutex_lock(&s->lock);
    while (s->busy)
        pthread_cond_wait(&s->changed, &s->lock);
    s->busy = true;
    pthread_mutex_unlock(&s->lock);
}

static void end_turn(nb_checkpoint_saver *s)
{
    pthread_mutex_lock(&s->lock);
    s->busy = false;
    s->tried_seconds = nb_now_seconds();
    pthread_cond_broadcast(&s->changed);
    pthread_mutex_unlock(&s->lock);
}

/* Returns the checkpoint's path, or NULL. */
static char *write_checkpoint(nb_checkpoint_saver *s, const nb_job_snapshot *snapshot,
                              nb_error *err)
{
    nb_fleet_status now = nb_exchange_status(s->exchange);
    free(now.workers);
    json_t *description =
        nb_saved_job_format(s->job, s->fingerprint, &now.history, snapshot->drive);
    nb_card card = nb_job_card(s->job, s->output, &snapshot->adapter, snapshot->step);
    nb_checkpoint_content state = {
        .step = snapshot->step,
        .job = description,
        .config = &s->job->config,
        .base_model = s->job->settings.model,
        .adapter = &snapshot->adapter,
        .moments = snapshot->moments,
        .best = snapshot->best,
        .best_values = snapshot->best_values,
        .references = snapshot->references,
        .card = &card,
    };
    /* The metrics go first: after a resume, the lines up to this step are never written again. */
    char *folder = nb_output_folder_path(s->output, NULL);
    char *path = nb_output_folder_hold(s->output, err) && nb_output_folder_sync(s->output, err)
                     ? nb_checkpoints_write(folder, &state, err)
                     : NULL;
    nb_output_folder_fail(s->output, err);
    free(folder);
    nb_job_card_free(&card);
    json_decref(description);
    return path;
}

/* Frees the snapshot. */
static bool write_snapshot(nb_checkpoint_saver *s, nb_job_snapshot *snapshot, nb_error *err)
{
    int32_t step = snapshot->step;
    uint64_t call_count = snapshot->drive.call_count;
    char *path = write_checkpoint(s, snapshot, err);
    nb_job_snapshot_free(snapshot);
    if (!path) {
        nb_fail_at(err, "cannot save step %d", step);
        nb_exchange_set_obstacle(s->exchange, err->message);
        return false;
    }
    nb_exchange_set_obstacle(s->exchange, NULL);
    if (*err->message)
        nb_warn("%s", err->message);
    char *shown = nb_output_folder_shown(s->output, path);
    nb_log("saved step %d in %s", step, shown);
    free(shown);
    pthread_mutex_lock(&s->lock);
    free(s->saved_path);
    s->saved_path = path;
    s->saved_step = step;
    s->saved_call_count = call_count;
    pthread_mutex_unlock(&s->lock);
    return true;
}

/* With the turn. A checkpoint that has been removed counts no more. */
static bool is_saved(nb_checkpoint_saver *s)
{
    pthread_mutex_lock(&s->job->state_lock);
    /* A client may have loaded another state since the step. */
    bool is_current = s->job->steps_done == s->saved_step &&
                      (s->saved_step == 0 || s->job->drive.call_count == s->saved_call_count);
    pthread_mutex_unlock(&s->job->state_lock);
    return is_current && (!s->saved_path || !s->job->is_loaded || nb_path_exists(s->saved_path));
}

static void warn_and_go_on(const nb_error *err)
{
    nb_warn("%s; training goes on, and earlier checkpoints are kept", err->message);
}

bool nb_checkpoint_saver_save(nb_checkpoint_saver *saver, char **path, nb_error *err)
{
    nb_job_snapshot snapshot;
    take_turn(saver);
    bool ok =
        is_saved(saver) || (nb_job_take_snapshot(saver->job, &snapshot, NB_SNAPSHOT_WHOLE, err) &&
                            write_snapshot(saver, &snapshot, err));
    if (ok && path)
        *path = saver->saved_path ? nb_output_folder_shown(saver->output, saver->saved_path) : NULL;
    end_turn(saver);
    return ok;
}

/* Sooner than the next save would tell. */
static void watch_folder(nb_checkpoint_saver *s)
{
    nb_error err;
    bool had_lost = s->has_lost_folder;
    s->has_lost_folder = !nb_output_folder_check(s->output, &err);
    if (!s->has_lost_folder || had_lost)
        return;
    nb_warn("%s; training goes on in memory, from where nibble fetch can take the adapter",
            err.message);
    nb_exchange_set_obstacle(s->exchange, err.message);
}

void nb_checkpoint_saver_step_done(nb_checkpoint_saver *saver, int32_t step)
{
    watch_folder(saver);
    if (saver->options.steps == 0 || step % saver->options.steps != 0)
        return;
    nb_error err;
    nb_job_snapshot snapshot;
    take_turn(saver);
    if (step == saver->saved_step) {
        end_turn(saver);
    } else if (!nb_job_take_snapshot(saver->job, &snapshot, NB_SNAPSHOT_WHOLE, &err)) {
        warn_and_go_on(&err);
        end_turn(saver);
    } else {
        pthread_mutex_lock(&saver->lock);
        saver->pending = snapshot;
        pthread_cond_broadcast(&saver->changed);
        pthread_mutex_unlock(&saver->lock);
    }
}

static bool is_due(const nb_checkpoint_saver *s)
{
    return !s->busy && s->options.seconds > 0 &&
           nb_now_seconds() - s->tried_seconds >= s->options.seconds;
}

/* Waits until there is something to write: a snapshot that was handed over, or else, as *snapshot
 * is empty, whatever the job has reached. False when it is time to quit. */
static bool await_work(nb_checkpoint_saver *s, nb_job_snapshot *snapshot)
{
    pthread_mutex_lock(&s->lock);
    while (!s->pending.moments && !s->quitting && !is_due(s))
        nb_wait_ms(&s->changed, &s->lock, CHECK_MS);
    *snapshot = s->pending;
    s->pending = (nb_job_snapshot){0};
    bool has_work = snapshot->moments || !s->quitting;
    /* The turn is taken here: waiting for it later could be waiting for our own next snapshot. */
    s->busy |= has_work;
    pthread_mutex_unlock(&s->lock);
    return has_work;
}

static void *write_checkpoints(void *argument)
{
    nb_checkpoint_saver *s = argument;
    for (nb_job_snapshot snapshot; await_work(s, &snapshot); end_turn(s)) {
        nb_error err;
        if (!snapshot.moments && is_saved(s))
            continue;
        if (!(snapshot.moments ||
              nb_job_take_snapshot(s->job, &snapshot, NB_SNAPSHOT_WHOLE, &err)) ||
            !write_snapshot(s, &snapshot, &err))
            warn_and_go_on(&err);
    }
    return NULL;
}

static char *path_within(const nb_output_folder *output, const char *checkpoint)
{
    char *name = nb_format(NB_CHECKPOINTS_FOLDER "%s", strrchr(checkpoint, '/'));
    char *path = nb_output_folder_path(output, name);
    free(name);
    return path;
}

nb_checkpoint_saver *nb_checkpoint_saver_start(nb_job *job, nb_output_folder *output,
                                               nb_exchange *exchange, const json_t *fingerprint,
                                               const nb_found_checkpoint *resumed,
                                               const nb_save_options *options)
{
    nb_checkpoint_saver *saver = nb_alloc(1, sizeof *saver);
    *saver = (nb_checkpoint_saver){
        .job = job,
        .output = output,
        .exchange = exchange,
        .fingerprint = fingerprint,
        .options = *options,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .saved_step = resumed->step,
        .saved_call_count = job->drive.call_count,
        .saved_path = resumed->path ? path_within(output, resumed->path) : NULL,
        .tried_seconds = nb_now_seconds(),
    };
    bool is_started = nb_thread_start(&saver->thread, write_checkpoints, saver);
    NB_ASSERT(is_started);
    return saver;
}

void nb_checkpoint_saver_free(nb_checkpoint_saver *saver)
{
    if (!saver)
        return;
    pthread_mutex_lock(&saver->lock);
    saver->quitting = true;
    pthread_cond_broadcast(&saver->changed);
    pthread_mutex_unlock(&saver->lock);
    pthread_join(saver->thread, NULL);
    free(saver->saved_path);
    free(saver);
}

int32_t nb_checkpoint_saver_saved_step(nb_checkpoint_saver *saver)
{
    pthread_mutex_lock(&saver->lock);
    int32_t step = saver->saved_step;
    pthread_mutex_unlock(&saver->lock);
    return step;
}

uint64_t nb_checkpoint_saver_saved_call_count(nb_checkpoint_saver *saver)
{
    pthread_mutex_lock(&saver->lock);
    uint64_t count = saver->saved_call_count;
    pthread_mutex_unlock(&saver->lock);
    return count;
}
