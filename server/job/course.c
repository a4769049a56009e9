#include "server/job/course.h"

#include "base/log.h"
#include "job/skips.h"
#include "server/job/fingerprint.h"
#include "server/job/uploads.h"

#define SKIPS "skipped_lines"
#define EARLIER_LENGTHS "extended_from"

static bool skip_lines(nb_job *job, nb_error *err)
{
    const nb_skip_source sources[] = {[NB_SKIP_TRAINING] = {job->dataset, job->batcher},
                                      [NB_SKIP_HELD_OUT] = {job->held_out, job->eval_batcher}};
    const json_t *recorded = json_object_get(job->course, SKIPS);
    json_t *skips = json_is_array(recorded) ? json_deep_copy(recorded) : json_array();
    bool ok = nb_skips_apply(skips, job->settings.skip_lines, job->steps_done + 1, sources, err);
    for (size_t i = 0; i < json_array_size(skips); i++)
        nb_hide_upload_paths_in(job->uploads, json_array_get(skips, i));
    if (json_array_size(skips) > json_array_size(recorded) && job->steps_done < job->total_steps)
        json_object_set(job->course, SKIPS, skips);
    json_decref(skips);
    nb_job_measure_batches(job);
    return ok;
}

static bool extend(nb_job *job, int32_t old_length, nb_error *err)
{
    int32_t length = job->total_steps;
    if (length == old_length)
        return true;
    if (length < old_length)
        return nb_fail(err,
                       "the job has %d steps, and --extend cannot lower that to %d; raise "
                       "--max-steps or --epochs",
                       old_length, length);
    if (nb_job_patience_is_spent(job))
        return nb_fail(err,
                       "--patience ended the job after step %d, so it cannot be extended; to "
                       "train on regardless, give a new --output and --init-adapter%s",
                       job->steps_done,
                       job->objective == NB_OBJECTIVE_DPO ? ", which then becomes the reference"
                                                          : "");
    if (!json_is_array(json_object_get(job->course, EARLIER_LENGTHS)))
        json_object_set_new(job->course, EARLIER_LENGTHS, json_array());
    json_array_append_new(json_object_get(job->course, EARLIER_LENGTHS), json_integer(old_length));
    nb_log("extending the job from %d to %d steps", old_length, length);
    return true;
}

/* A warm-up starts at the rate 0. Whoever states both it and a length of one step is obeyed, as by
 * transformers: that is how a job file gets a trial run. */
static bool check_learns(const nb_job *job, nb_error *err)
{
    nb_schedule schedule = nb_settings_schedule(&job->settings, job->objective);
    if (job->total_steps > 1 || job->steps_done > 0 || schedule.peak_rate == 0 ||
        nb_schedule_rate(&schedule, 1, 1) > 0)
        return true;
    nb_fail(err,
            "the job has one step, to which --warmup-steps %g gives the rate 0, so nothing would "
            "be learned; give --warmup-steps 0, or more steps with %s",
            schedule.warmup,
            job->settings.max_steps ? "--max-steps" : "--epochs or a lower --batch-size");
    if (job->settings.max_steps)
        nb_warn("%s", err->message);
    return job->settings.max_steps != 0;
}

bool nb_course_set(nb_job *job, const json_t *saved, nb_error *err)
{
    if (!check_learns(job, err) || !skip_lines(job, err) ||
        (saved && job->settings.extend && !extend(job, nb_fingerprint_length(saved, job), err)))
        return false;
    if (nb_job_patience_is_spent(job))
        job->total_steps = job->steps_done;
    return true;
}

int32_t nb_course_length_at(const nb_job *job, int32_t step)
{
    const json_t *lengths = json_object_get(job->course, EARLIER_LENGTHS);
    for (size_t i = 0; i < json_array_size(lengths); i++)
        if (json_integer_value(json_array_get(lengths, i)) >= step)
            return (int32_t)json_integer_value(json_array_get(lengths, i));
    return job->total_steps;
}
