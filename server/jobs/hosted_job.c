#include "server/jobs/hosted_job.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "server/monitor/status.h"

nb_hosted_job *nb_hosted_job_new(const nb_hosting *hosting, const nb_job_record *record,
                                 nb_error *err)
{
    nb_hosted_job *hosted = nb_alloc(1, sizeof *hosted);
    hosted->hosting = hosting;
    snprintf(hosted->name, sizeof hosted->name, "%s", record->name);
    hosted->output = nb_queue_folder_output(hosting->queue, record->name);
    hosted->own_folder = nb_queue_folder_path(hosting->queue, record->name, NULL);
    hosted->inputs = nb_queue_folder_path(hosting->queue, record->name, record->inputs);
    hosted->activity = nb_activity_new(hosted->name);
    if (nb_job_request_parse(&hosted->request, record, hosted->inputs, hosting->base,
                             hosting->upkeep, err))
        return hosted;
    nb_hosted_job_free(hosted);
    return NULL;
}

void nb_hosted_job_free(nb_hosted_job *hosted)
{
    if (!hosted)
        return;
    nb_driver_free(hosted->driver);
    nb_live_job_free(hosted->live);
    nb_job_request_free(&hosted->request);
    nb_activity_free(hosted->activity);
    free(hosted->inputs);
    free(hosted->own_folder);
    free(hosted->output);
    free(hosted);
}

/* Before anything is allocated, since running out of memory would end the other jobs too. */
static bool check_size(const nb_hosted_job *hosted, nb_error *err)
{
    const nb_job_settings *settings = &hosted->request.settings;
    const nb_model_config *config = &hosted->hosting->base->config;
    nb_lora lora = {.rank = settings->lora_rank};
    if (settings->init_adapter) /* which --max-upload has bounded */
        return true;
    if (!nb_lora_set_targets(&lora, config, settings->target_modules, err))
        return false;
    nb_parameters table = nb_parameters_new(&lora, config);
    double needed_bytes = nb_job_memory_bytes(table.value_count);
    nb_parameters_free(&table);
    return needed_bytes <= hosted->hosting->memory_bytes ||
           nb_fail(err,
                   "the adapter needs %s on the server, which has %s for jobs; lower --lora-r, or "
                   "name fewer --target-modules",
                   nb_bytes_text(needed_bytes).text,
                   nb_bytes_text(hosted->hosting->memory_bytes).text);
}

bool nb_hosted_job_open(nb_hosted_job *hosted, bool is_learner, nb_error *err)
{
    const nb_hosting *hosting = hosted->hosting;
    const nb_live_job_options options = {
        .name = hosted->name,
        .settings = hosted->request.settings,
        .commit = nb_model_source_commit(hosting->base->source),
        .is_driven = is_learner,
        .uploads = hosted->inputs,
        .output = hosted->output,
        .saving = hosted->request.upkeep.saving,
        .audit_fraction = hosted->request.upkeep.audit_fraction,
        .thread_count = hosting->thread_count,
        .activity = hosted->activity,
    };
    if (hosted->request.assumed_model)
        nb_log("taking the server's %s for the model %.200s", hosting->base->model,
               hosted->request.assumed_model);
    hosted->live = check_size(hosted, err) ? nb_live_job_open(&options, err) : NULL;
    if (!hosted->live)
        return false;
    nb_live_job_join(hosted->live, hosting->fleet);
    if (is_learner)
        hosted->driver =
            nb_driver_new(hosted->live, nb_queue_folder_root(hosting->queue), hosted->own_folder);
    return true;
}

bool nb_hosted_job_load(nb_hosted_job *hosted, nb_error *err)
{
    const nb_base *base = hosted->hosting->base;
    const nb_buffer *config = &hosted->live->job->config_json;
    if (config->size != base->config_json.size ||
        memcmp(config->data, base->config_json.data, config->size) != 0)
        return nb_fail(err,
                       "the config.json of %s has changed since the server started; start it again",
                       base->model);
    return nb_live_job_load_data(hosted->live, err) &&
           nb_live_job_meet_base(hosted->live, base->packed, err);
}

/* Its journal has all that a checkpoint would, so one that cannot be written loses nothing. */
void nb_hosted_job_serve_calls(nb_hosted_job *hosted, nb_parking_check *should_park, void *context)
{
    enum { CHECK_MS = 100 };
    const nb_live_job *live = hosted->live;
    nb_error err;
    if (!nb_driver_start(hosted->driver, &err))
        nb_exchange_end(live->exchange, NB_FAILED, err.message);
    while (nb_exchange_ending(live->exchange) == NB_RUNNING) {
        if (!nb_exchange_is_paused(live->exchange) &&
            should_park(context, nb_driver_idle_ms(hosted->driver)))
            break;
        nb_sleep_ms(CHECK_MS);
    }
    nb_driver_await_rest(hosted->driver);
    if (!live->job->spoilt && !nb_checkpoint_saver_save(live->saver, NULL, &err))
        nb_warn("%s", err.message);
}

Nibble__V1__Status *nb_hosted_job_status(const nb_hosted_job *hosted)
{
    Nibble__V1__Status *status = nb_status_take(hosted->live);
    nb_hide_upload_paths(hosted->inputs, status->error);
    nb_hide_upload_paths(hosted->inputs, status->limit_text);
    nb_hide_upload_paths(hosted->inputs, status->activity);
    for (size_t i = 0; i < status->n_events; i++)
        nb_hide_upload_paths(hosted->inputs, status->events[i]->text);
    return status;
}
