#include "server/training/job_run.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "server/storage/final_adapters.h"
#include "server/training/trainer.h"

enum { RETRY_MS = 500 };

/* No room will ever bring the folder back, so the workers are let go. */
static void strand(const nb_live_job *live, const nb_job_host *host, nb_error *err)
{
    char *access = host->name_access(host->context, live);
    nb_fail(err,
            "%s, so the adapter of step %d is only in this server's memory; take it with: nibble "
            "fetch %s --output DIR",
            err->message, nb_job_steps_done(live->job), access);
    free(access);
    nb_exchange_end(live->exchange, NB_FAILED, err->message);
    nb_warn("%s", err->message);
    nb_log("answering until SIGTERM or Ctrl-C");
    while (host->rest(host->context, RETRY_MS))
        continue;
}

/* Saves the job and then, if it is finished, writes its result: the checkpoint is what tells the
 * next run that the adapter is its own. Tries until that succeeds, unless a new run could as well.
 */
static bool store(const nb_live_job *live, const nb_job_host *host, bool is_finished, nb_error *err)
{
    for (bool is_first = true;; is_first = false) {
        int64_t start_ms = nb_now_ms();
        bool is_saved = nb_checkpoint_saver_save(live->saver, NULL, err);
        if (is_saved && (!is_finished || nb_final_adapters_write(live->job, live->output, err)))
            break;
        if (!nb_output_folder_check(live->output, err)) {
            strand(live, host, err);
            return false;
        }
        if (is_saved && !err->is_transient)
            return false;
        char *obstacle =
            nb_format("%s; waiting %s, while nibble fetch can take the adapter", err->message,
                      err->is_transient ? "for room" : "until it can be written");
        nb_exchange_set_obstacle(live->exchange, obstacle);
        if (is_first)
            nb_warn("%s", obstacle);
        free(obstacle);
        /* A large checkpoint may take long to fail, and keeps the disk full meanwhile. */
        if (!host->rest(host->context, RETRY_MS + 4 * (nb_now_ms() - start_ms)) ||
            nb_exchange_ending(live->exchange) == NB_STOPPED)
            return false;
    }
    nb_exchange_set_obstacle(live->exchange, NULL);
    return true;
}

static bool run_steps(const nb_live_job *live, const nb_job_host *host, nb_error *err)
{
    if (nb_train(live, err))
        return true;
    nb_exchange_end(live->exchange, NB_FAILED, err->message);
    /* After an update that was not finite, there is nothing to save. */
    nb_error unsaved;
    if (!live->job->spoilt || live->job->before_update.moments)
        store(live, host, false, &unsaved);
    return false;
}

static bool finish(const nb_live_job *live, const nb_job_host *host, nb_error *err)
{
    if (live->resumed.step == live->job->total_steps) {
        if (nb_final_adapters_is_whole(live->job, live->output, live->resumed.path)) {
            nb_log("this job has already finished; its adapter is in %s", live->options.output);
            return true;
        }
        nb_log("this job has finished, but its result is not whole; it is restored from %s",
               live->resumed.path);
    }
    return store(live, host, true, err);
}

bool nb_job_run(const nb_live_job *live, const nb_job_host *host, nb_error *err)
{
    if ((!nb_live_job_has_steps_left(live) || run_steps(live, host, err)) &&
        finish(live, host, err)) {
        nb_exchange_end(live->exchange, NB_FINISHED, NULL);
        return true;
    }
    nb_exchange_end(live->exchange, NB_FAILED, err->message);
    return nb_exchange_ending(live->exchange) == NB_STOPPED;
}
