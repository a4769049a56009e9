#include "server/storage/saved_job.h"

#include <string.h>

#include "server/job/fingerprint.h"
#include "server/storage/checkpoint_manifest.h"

json_t *nb_saved_job_format(const nb_job *job, const json_t *fingerprint,
                            const nb_device_history *devices, nb_drive drive)
{
    const char *commit = nb_model_source_commit(job->source);
    json_t *saved = json_deep_copy(fingerprint);
    json_object_update_new(
        saved, json_pack("{ss* ss* ss so ss sb}", "hub_model", commit ? job->settings.model : NULL,
                         "hub_commit", commit, "id", nb_job_id(job), "course", nb_job_course(job),
                         "device_kind", devices->first_kind, "mixed_fleet", devices->mixed));
    if (job->is_driven)
        json_object_set_new(saved, "learner",
                            json_pack("{sI si}", "calls", (json_int_t)drive.call_count,
                                      "adam_steps", drive.adam_steps));
    return saved;
}

nb_drive nb_saved_job_drive(const json_t *saved)
{
    const json_t *learner = nb_json_get(saved, "learner");
    return (nb_drive){(uint64_t)json_integer_value(nb_json_get(learner, "calls")),
                      (int32_t)json_integer_value(nb_json_get(learner, "adam_steps"))};
}

uint64_t nb_saved_job_call_count(const char *folder)
{
    json_t *manifest;
    uint64_t count = 0;
    if (nb_checkpoint_manifest_verify(&manifest, folder, NB_ANY_STEP, &(nb_error){0}) == NB_WHOLE)
        count = nb_saved_job_drive(nb_json_get(manifest, "job")).call_count;
    json_decref(manifest);
    return count;
}

const char *nb_saved_job_commit(const nb_found_checkpoint *checkpoint, const char *model)
{
    const char *saved_model = nb_json_text(checkpoint->job, "hub_model");
    return saved_model && (!model || strcmp(saved_model, model) == 0)
               ? nb_json_text(checkpoint->job, "hub_commit")
               : NULL;
}

nb_device_history nb_saved_job_devices(const nb_found_checkpoint *checkpoint)
{
    const char *kind = nb_json_text(checkpoint->job, "device_kind");
    nb_device_history devices = {.mixed =
                                     json_is_true(nb_json_get(checkpoint->job, "mixed_fleet"))};
    snprintf(devices.first_kind, sizeof devices.first_kind, "%s", kind ? kind : "");
    return devices;
}

/* Format 1 had sentences for these keys. */
static void rename_contents(json_t *contents)
{
    static const char *const keys[][2] = {
        {"the config.json of --model", "config"},
        {"whether there is --eval-data", "has_eval_data"},
        {"the initial adapter (--init-adapter)", "initial_adapter"},
        {"the content of --data", "data"},
        {"the held-out data", "held_out"},
        {"the weights of --model", "weights"},
    };
    for (size_t i = 0; i < NB_COUNT(keys); i++) {
        json_object_set(contents, keys[i][1], json_object_get(contents, keys[i][0]));
        json_object_del(contents, keys[i][0]);
    }
}

void nb_saved_job_resume(nb_job *job, nb_found_checkpoint *checkpoint)
{
    json_t *saved = checkpoint->job, *course = json_object_get(saved, "course");
    /* The first release stored no id. It is that of the fingerprint just as it was written. */
    const char *id = nb_json_text(saved, "id");
    if (id)
        snprintf(job->identity.text, sizeof job->identity.text, "%s", id);
    else
        job->identity = nb_fingerprint_id(saved, &job->config);
    job->is_resumed = true;
    job->steps_done = checkpoint->step;
    job->best = checkpoint->best;
    job->drive = nb_saved_job_drive(saved);
    job->saved_course = json_is_object(course) ? json_incref(course) : NULL;

    if (checkpoint->version == 1)
        rename_contents(json_object_get(saved, "contents"));
    nb_fingerprint_add_defaults(saved, &job->config);
    if (job->settings.rows.objective == NB_OBJECTIVE_AUTO)
        job->objective = nb_fingerprint_objective(saved);
}

bool nb_saved_job_check(const nb_found_checkpoint *checkpoint, const json_t *fingerprint,
                        bool may_extend, nb_error *err)
{
    nb_error description;
    const char *hint = "";
    switch (nb_fingerprint_compare(&description, checkpoint->job, fingerprint)) {
    case NB_NO_DIFFERENCE:
        return true;
    case NB_UNKNOWN_SETTING:
        return nb_fail(err,
                       "%s has the setting %s, which this nibble lacks; resume with the newer "
                       "nibble that wrote it",
                       checkpoint->path, description.message);
    case NB_OTHER_LENGTH:
        return may_extend ||
               nb_fail(err,
                       "the job in the output has another length: %s; undo that, or add --extend "
                       "to train for longer (--init-adapter would start the data again)",
                       description.message);
    case NB_OTHER_EXAMPLES:
        /* The first release, which stored no id, had looser rules for rows. */
        hint = nb_json_text(checkpoint->job, "id")
                   ? " (--skip-lines leaves out a row without one)"
                   : ", or else the older nibble that began the job read some rows differently, "
                     "and only that one can finish it";
        break;
    case NB_OTHER_SETTING:
    case NB_OTHER_CONTENT:
        break;
    }
    return nb_fail(err,
                   "the output holds another job: %s%s; undo that to resume, or choose another "
                   "--output and go on from there with --init-adapter %s%s",
                   description.message, hint, checkpoint->path,
                   nb_fingerprint_objective(fingerprint) == NB_OBJECTIVE_DPO
                       ? ", which then becomes the reference"
                       : "");
}
