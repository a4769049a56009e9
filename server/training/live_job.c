#include "server/training/live_job.h"

#include <stdlib.h>

#include "base/memory.h"
#include "server/job/course.h"
#include "server/job/fingerprint.h"
#include "server/storage/final_adapters.h"
#include "server/storage/job_card.h"
#include "server/storage/saved_job.h"

static bool is_same_job(const nb_live_job *live, nb_error *err)
{
    return live->resumed.step == 0 || nb_saved_job_check(&live->resumed, live->fingerprint,
                                                         live->options.settings.extend, err);
}

static bool open_job(nb_live_job *live, nb_error *err)
{
    const nb_live_job_options *options = &live->options;
    nb_found_checkpoint *resumed = &live->resumed;
    if (!nb_checkpoints_find(resumed, options->output, err))
        return false;
    if (resumed->step == 0 && !nb_final_adapters_check_fresh(live->output, &options->settings, err))
        return false;

    const char *commit =
        options->commit ? options->commit : nb_saved_job_commit(resumed, options->settings.model);
    nb_job *job = live->job =
        nb_job_open(&options->settings, resumed->path, commit, options->thread_count, err);
    if (!job)
        return false;
    job->is_driven = options->is_driven;
    job->uploads = options->uploads;
    if (resumed->step > 0)
        nb_saved_job_resume(job, resumed);
    live->fingerprint = nb_fingerprint_of_job(job);
    if (resumed->step == 0)
        return true;
    return is_same_job(live, err) && nb_job_keep_reference(job, err) &&
           nb_output_folder_recall(live->output, resumed->step, err) &&
           nb_checkpoints_load(resumed, &job->config, job->adapter,
                               nb_optimizer_moments(job->optimizer), job->best_values,
                               &job->references, err);
}

nb_live_job *nb_live_job_open(const nb_live_job_options *options, nb_error *err)
{
    nb_live_job *live = nb_alloc(1, sizeof *live);
    live->options = *options;
    /* Locked first, so that no other server saves there after we have looked. */
    live->output = nb_output_folder_open(options->output, err);
    if (live->output && open_job(live, err))
        return live;
    nb_live_job_free(live);
    return NULL;
}

void nb_live_job_join(nb_live_job *live, nb_fleet *fleet)
{
    live->exchange = nb_exchange_new(fleet, nb_activity_listener(live->options.activity),
                                     live->resumed.step, nb_saved_job_devices(&live->resumed));
    live->saver =
        nb_checkpoint_saver_start(live->job, live->output, live->exchange, live->fingerprint,
                                  &live->resumed, &live->options.saving);
}

void nb_live_job_free(nb_live_job *live)
{
    if (!live)
        return;
    nb_checkpoint_saver_free(live->saver);
    nb_exchange_free(live->exchange);
    nb_output_folder_free(live->output);
    nb_job_free(live->job);
    json_decref(live->fingerprint);
    nb_found_checkpoint_free(&live->resumed);
    free(live);
}

static bool load_examples(nb_live_job *live, nb_error *err)
{
    nb_job *job = live->job;
    if (!nb_job_load_data(job, live->options.thread_count, err))
        return false;
    nb_fingerprint_add_data(live->fingerprint, job);
    return is_same_job(live, err) && nb_job_prepare_references(job, err) &&
           nb_course_set(job, live->resumed.job, err);
}

bool nb_live_job_load_data(nb_live_job *live, nb_error *err)
{
    if (live->job->is_driven)
        nb_job_set_driven_limits(live->job);
    return (live->job->is_driven || load_examples(live, err)) &&
           nb_job_card_prepare(live->job, err);
}

bool nb_live_job_meet_base(nb_live_job *live, const nb_packed_model *base, nb_error *err)
{
    nb_job *job = live->job;
    job->base = base;
    nb_fingerprint_add_base(live->fingerprint, base);
    if (!job->is_resumed)
        job->identity = nb_fingerprint_id(live->fingerprint, &job->config);
    if (!nb_job_meet_base(job, live->options.thread_count, err))
        return false;
    job->is_loaded = true;
    if (!is_same_job(live, err) || !nb_final_adapters_check_own(job, live->output, err))
        return false;

    json_t *hyperparameters = nb_job_hyperparameters(job);
    bool ok = nb_output_folder_rewind(live->output, live->resumed.step, hyperparameters, err);
    json_decref(hyperparameters);
    if (ok && live->resumed.step > 0 && nb_live_job_has_steps_left(live))
        nb_log("resuming after step %d, from %s", live->resumed.step, live->resumed.path);
    return ok;
}

bool nb_live_job_has_steps_left(const nb_live_job *live)
{
    return nb_job_steps_done(live->job) < live->job->total_steps;
}

void nb_live_job_suspend(const nb_live_job *live)
{
    nb_error err;
    nb_exchange_set_paused(live->exchange, true);
    if (!nb_checkpoint_saver_save(live->saver, NULL, &err))
        nb_warn("%s", err.message);
}
