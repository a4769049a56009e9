#include "server/api/named_states.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/random.h"
#include "model/adapter/peft.h"
#include "server/job/fingerprint.h"
#include "server/storage/checkpoint_manifest.h"
#include "server/storage/job_card.h"
#include "server/storage/saved_job.h"

#define STATES_FOLDER "states"

bool nb_state_name_parse(nb_state_name *name, const char *text, const char *own_job, nb_error *err)
{
    const char *slash = strchr(text, '/'), *state = slash ? slash + 1 : text;
    char *job = slash ? nb_format("%.*s", (int)(slash - text), text) : nb_strdup(own_job);
    bool ok = nb_check_name(job, "a state's job", err) && nb_check_name(state, "a state", err);
    snprintf(name->job, sizeof name->job, "%s", job);
    snprintf(name->state, sizeof name->state, "%s", state);
    free(job);
    return ok;
}

static char *folder_of(const char *root, const nb_state_name *name)
{
    return nb_format("%s/%s/" STATES_FOLDER "/%s", root, name->job, name->state);
}

nb_rpc_code nb_state_find(const char *root, const nb_state_name *name, nb_error *err)
{
    char *folder = folder_of(root, name);
    bool exists = nb_path_exists(folder);
    free(folder);
    if (!exists)
        nb_fail(err,
                "the job %s has no state named %s; its states are in its folder " STATES_FOLDER "/",
                name->job, name->state);
    return exists ? NB_RPC_OK : NB_RPC_NOT_FOUND;
}

uint64_t nb_state_stamp(const char *root, const char *text, const nb_live_job *live)
{
    nb_state_name name;
    if (!nb_state_name_parse(&name, text, live->options.name, &(nb_error){0}))
        return 0;
    char *folder = folder_of(root, &name);
    struct stat status;
    bool exists = stat(folder, &status) == 0;
    free(folder);
    return exists ? nb_mix(nb_mix(status.st_ino, (uint64_t)status.st_mtim.tv_sec),
                           (uint64_t)status.st_mtim.tv_nsec)
                  : 0;
}

/* -- Saving -- */

static void count_name(void *count, const char *name)
{
    *(int *)count += *name != '.'; /* a draft is none */
}

static bool write_files(const nb_live_job *live, const char *folder, uint64_t call_number,
                        nb_error *err)
{
    const nb_job *job = live->job;
    nb_fleet_status now = nb_exchange_status(live->exchange);
    free(now.workers);
    json_t *description = nb_saved_job_format(job, live->fingerprint, &now.history,
                                              (nb_drive){call_number, job->drive.adam_steps});
    nb_card card = nb_job_card(job, live->output, job->adapter, job->steps_done);
    const nb_checkpoint_content content = {.step = job->steps_done,
                                           .job = description,
                                           .config = &job->config,
                                           .base_model = job->settings.model,
                                           .adapter = job->adapter,
                                           .moments = nb_optimizer_moments(job->optimizer),
                                           .card = &card};
    bool ok = nb_checkpoint_write_files(folder, &content, err);
    nb_job_card_free(&card);
    json_decref(description);
    return ok;
}

static bool write_state(const nb_live_job *live, const char *states, const char *folder,
                        uint64_t call_number, nb_error *err)
{
    char *draft = nb_format("%s/.draft", states),
         *output = nb_output_folder_path(live->output, NULL);
    bool ok = nb_output_folder_hold(live->output, err) && nb_make_directories(states, err) &&
              nb_sync_folder(output, err) && nb_remove_tree(draft, err) &&
              write_files(live, draft, call_number, err) &&
              (rename(draft, folder) == 0 || nb_fail_errno(err, "cannot make %s", folder)) &&
              nb_sync_folder(states, err);
    nb_remove_tree(draft, &(nb_error){0});
    free(output);
    free(draft);
    return ok || nb_output_folder_fail(live->output, err);
}

nb_rpc_code nb_state_save(const nb_live_job *live, const char *name, uint64_t call_number,
                          nb_error *err)
{
    if (!nb_check_name(name, "a state", err))
        return NB_RPC_INVALID_ARGUMENT;
    char *states = nb_output_folder_path(live->output, STATES_FOLDER);
    char *folder = nb_format("%s/%s", states, name);
    int count = 0;
    nb_list_folder(states, count_name, &count, err);
    nb_rpc_code code = NB_RPC_OK;
    if (nb_path_exists(folder)) {
        code = nb_saved_job_call_count(folder) == call_number ? NB_RPC_OK : NB_RPC_ALREADY_EXISTS;
        nb_fail(err, "there is a state named %s already, and none is replaced; choose another name",
                name);
    } else if (count >= NB_MAX_STATES) {
        code = NB_RPC_FAILED_PRECONDITION;
        nb_fail(err, "the job has %d states; remove old ones from its folder " STATES_FOLDER "/",
                count);
    } else if (!write_state(live, states, folder, call_number, err)) {
        code = NB_RPC_INTERNAL;
    }
    free(folder);
    free(states);
    return code;
}

void nb_state_remove(const nb_live_job *live, const char *name)
{
    char *within = nb_format(STATES_FOLDER "/%s", name);
    char *folder = nb_output_folder_path(live->output, within);
    nb_remove_tree(folder, &(nb_error){0});
    free(folder);
    free(within);
}

/* -- Loading -- */

static bool read_state(nb_loaded_state *state, const char *folder, const json_t *saved,
                       bool with_optimizer, const nb_live_job *live, nb_error *err)
{
    const nb_job *job = live->job;
    if (!nb_fingerprints_share_base(saved, live->fingerprint))
        return nb_fail(err, "it was trained on other weights than this server's");
    state->adapter = nb_peft_read(folder, &job->config, err);
    if (!state->adapter)
        return false;
    if (!nb_loras_are_alike(&state->adapter->lora, &job->adapter->lora))
        return nb_fail(err,
                       "its adapter has another rank, alpha, kind, targets or tokens than this "
                       "learner's; make a learner from the state");
    if (!with_optimizer)
        return true;
    state->adam_steps = nb_saved_job_drive(saved).adam_steps;
    int64_t count = job->adapter->value_count;
    state->moments = nb_try_alloc(2 * (size_t)count, sizeof(float), "the optimizer", err);
    return state->moments && nb_checkpoint_read_moments(state->moments, count, folder, err);
}

nb_rpc_code nb_state_load(nb_loaded_state *state, const char *root, const char *text,
                          bool with_optimizer, const nb_live_job *live, nb_error *err)
{
    *state = (nb_loaded_state){0};
    nb_state_name name;
    if (!nb_state_name_parse(&name, text, live->options.name, err))
        return NB_RPC_INVALID_ARGUMENT;
    nb_rpc_code code = nb_state_find(root, &name, err);
    if (code != NB_RPC_OK)
        return code;
    char *folder = folder_of(root, &name);
    json_t *manifest = NULL;
    if (nb_checkpoint_manifest_verify(&manifest, folder, NB_ANY_STEP, err) != NB_WHOLE) {
        code = NB_RPC_DATA_LOSS;
    } else if (!read_state(state, folder, nb_json_get(manifest, "job"), with_optimizer, live,
                           err)) {
        code = NB_RPC_FAILED_PRECONDITION;
    }
    if (code != NB_RPC_OK) {
        nb_fail_at(err, "the state %s/%s", name.job, name.state);
        nb_loaded_state_free(state);
    }
    json_decref(manifest);
    free(folder);
    return code;
}

void nb_loaded_state_free(nb_loaded_state *state)
{
    nb_adapter_free(state->adapter);
    free(state->moments);
    *state = (nb_loaded_state){0};
}
