/* A checkpoint's folder only ever changes by being renamed, between these names:
 *
 *     step-00000042         committed
 *     .step-00000042.old    still a checkpoint, but set aside for a new one of the same step
 *     .step-00000042.tmp    rubbish: half written or half removed
 */
#include "server/storage/checkpoints.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "model/adapter/peft.h"
#include "model/formats/safetensors.h"
#include "server/storage/checkpoint_manifest.h"

#define MOMENTS_TENSOR "moments"
#define BEST_TENSOR "best_adapter"
#define REFERENCES_TENSOR "reference_losses"

/* -- Names -- */

typedef enum { COMMITTED, SET_ASIDE, RUBBISH, STAGE_COUNT } stage;

typedef struct {
    int32_t step;
    stage stage;
} entry;

typedef struct {
    char *folder;
    entry *entries; /* the newest first */
    size_t count;
} listing;

static nb_short_text name_of(entry e)
{
    static const char *const suffixes[STAGE_COUNT] = {"", ".old", ".tmp"};
    nb_short_text name;
    snprintf(name.text, sizeof name.text, "%sstep-%08d%s", e.stage == COMMITTED ? "" : ".", e.step,
             suffixes[e.stage]);
    return name;
}

static char *path_of(const listing *list, entry e)
{
    return nb_format("%s/%s", list->folder, name_of(e).text);
}

static void add_if_ours(void *context, const char *name)
{
    listing *list = context;
    long step = strtol(name + strcspn(name, "0123456789"), NULL, 10);
    for (entry e = {(int32_t)NB_MIN(step, INT32_MAX), 0}; e.stage < STAGE_COUNT; e.stage++) {
        if (strcmp(name, name_of(e).text) == 0) {
            list->entries = nb_realloc(list->entries, list->count + 1, sizeof *list->entries);
            list->entries[list->count++] = e;
        }
    }
}

static int compare_newest_first(const void *left, const void *right)
{
    const entry *a = left, *b = right;
    return a->step != b->step ? b->step - a->step : (int)a->stage - (int)b->stage;
}

static listing listing_of(const char *output_folder)
{
    size_t length = strlen(output_folder);
    bool has_slash = length > 0 && output_folder[length - 1] == '/';
    return (listing){
        .folder = nb_format("%s%s" NB_CHECKPOINTS_FOLDER, output_folder, has_slash ? "" : "/")};
}

static bool refresh(listing *list, nb_error *err)
{
    list->count = 0;
    bool ok = nb_list_folder(list->folder, add_if_ours, list, err);
    if (list->count > 1)
        qsort(list->entries, list->count, sizeof *list->entries, compare_newest_first);
    return ok;
}

static void free_listing(listing *list)
{
    free(list->entries);
    free(list->folder);
}

static bool is_whole(const listing *list, entry e)
{
    char *folder = path_of(list, e);
    bool whole = nb_checkpoint_manifest_is_whole(folder, e.step);
    free(folder);
    return whole;
}

/* -- Writing -- */

static bool exists(const listing *list, entry e)
{
    char *path = path_of(list, e);
    struct stat status;
    /* In doubt it exists, so that nothing is renamed over it. */
    bool found = lstat(path, &status) == 0 || errno != ENOENT;
    free(path);
    return found;
}

static bool move(const listing *list, entry e, stage destination, nb_error *err)
{
    char *from = path_of(list, e), *to = path_of(list, (entry){e.step, destination});
    bool ok = rename(from, to) == 0 || nb_fail_errno(err, "cannot rename %s to %s", from, to);
    free(to);
    free(from);
    return ok;
}

static bool discard(const listing *list, entry e, nb_error *err)
{
    char *rubbish = path_of(list, (entry){e.step, RUBBISH});
    bool ok = nb_remove_tree(rubbish, err) &&
              (e.stage == RUBBISH || (move(list, e, RUBBISH, err) && nb_remove_tree(rubbish, err)));
    free(rubbish);
    return ok;
}

/* Undoes or completes what an interrupted write left. Nothing that fails here endangers a save. */
static void tidy(listing *list, nb_error *problem)
{
    refresh(list, problem);
    for (size_t i = 0; i < list->count; i++) {
        entry e = list->entries[i];
        bool is_replaced = i > 0 && list->entries[i - 1].step == e.step;
        if (e.stage == SET_ASIDE && !is_replaced)
            move(list, e, COMMITTED, problem);
        else if (e.stage != COMMITTED)
            discard(list, e, problem);
    }
}

/* Checkpoints of later steps are left over from before a fall back. They neither count nor go. */
static void prune(listing *list, int32_t newest_step, nb_error *problem)
{
    refresh(list, problem);
    bool *goes = nb_alloc(list->count, sizeof *goes);
    int kept_count = 0;
    for (size_t i = 0; i < list->count; i++) {
        entry e = list->entries[i];
        if (e.stage == COMMITTED && e.step <= newest_step) {
            goes[i] =
                kept_count == NB_KEPT_CHECKPOINTS || (!is_whole(list, e) && e.step != newest_step);
            kept_count += !goes[i];
        }
    }
    /* One that could not be read may yet be sound, so it stays while it could be needed. */
    for (size_t i = 0; kept_count == NB_KEPT_CHECKPOINTS && i < list->count; i++)
        if (goes[i])
            discard(list, list->entries[i], problem);
    free(goes);
}

bool nb_checkpoint_write_files(const char *folder, const nb_checkpoint_content *state,
                               nb_error *err)
{
    int64_t count = state->adapter->value_count;
    nb_tensor_to_write tensors[3] = {{MOMENTS_TENSOR, "F32", {1, {2 * count}}, state->moments}};
    size_t tensor_count = 1;
    if (state->best.step > 0)
        tensors[tensor_count++] =
            (nb_tensor_to_write){BEST_TENSOR, "F32", {1, {count}}, state->best_values};
    if (state->references.values)
        tensors[tensor_count++] = (nb_tensor_to_write){
            REFERENCES_TENSOR, "F32", {1, {state->references.count}}, state->references.values};
    char *path = nb_format("%s/" NB_OPTIMIZER_FILE, folder);
    bool ok = (mkdir(folder, 0777) == 0 || nb_fail_errno(err, "cannot create %s", folder)) &&
              (!state->card || nb_card_write(folder, state->card, err)) &&
              nb_peft_write(folder, state->adapter, state->config, state->base_model,
                            state->card ? state->card->commit : NULL, err) &&
              nb_safetensors_write(path, tensors, tensor_count, err) &&
              nb_checkpoint_manifest_write(folder, state, err) && nb_sync_folder(folder, err);
    free(path);
    return ok;
}

/* Two renames, since one cannot replace a folder, and network file systems cannot swap two. */
static bool commit(const listing *list, int32_t step, nb_error *err)
{
    entry old = {step, COMMITTED};
    return (!exists(list, old) || move(list, old, SET_ASIDE, err)) &&
           move(list, (entry){step, RUBBISH}, COMMITTED, err) && nb_sync_folder(list->folder, err);
}

char *nb_checkpoints_write(const char *output_folder, const nb_checkpoint_content *state,
                           nb_error *err)
{
    NB_ASSERT(state->step >= 0 && json_is_object(state->job));
    listing list = listing_of(output_folder);
    char *draft = path_of(&list, (entry){state->step, RUBBISH}), *path = NULL;
    nb_error untidy = {0};
    if (nb_make_directories(list.folder, err) && nb_sync_folder(output_folder, err)) {
        tidy(&list, &untidy);
        if (nb_checkpoint_write_files(draft, state, err) && commit(&list, state->step, err))
            path = path_of(&list, (entry){state->step, COMMITTED});
        tidy(&list, &untidy);
    }
    if (path) {
        nb_checkpoint_manifest_note_whole(path);
        prune(&list, state->step, &untidy);
        *err = untidy;
    }
    free(draft);
    free_listing(&list);
    return path;
}

/* -- Reading -- */

/* Leaves `found` alone if the checkpoint is damaged. */
static bool consider(nb_found_checkpoint *found, const listing *list, entry e, nb_error *err)
{
    char *path = path_of(list, e);
    json_t *manifest;
    nb_error damage;
    bool ok = true;
    nb_soundness state = nb_checkpoint_manifest_verify(&manifest, path, e.step, &damage);
    if (state == NB_UNREADABLE)
        ok = nb_fail(err,
                     "%s; the checkpoint of step %d may be sound, so make it readable, or else "
                     "move it away to resume from an earlier one",
                     damage.message, e.step);
    else if (state == NB_WHOLE)
        *found = (nb_found_checkpoint){
            e.step, nb_strdup(path), json_incref(json_object_get(manifest, "job")),
            nb_checkpoint_manifest_best(manifest), (int)nb_checkpoint_manifest_version(manifest)};
    else if (nb_checkpoint_manifest_version(manifest) > NB_CHECKPOINT_VERSION)
        ok = nb_fail(err,
                     "%s has format %lld, but this nibble reads up to %d; resume with the newer "
                     "nibble that wrote it",
                     path, nb_checkpoint_manifest_version(manifest), NB_CHECKPOINT_VERSION);
    else
        nb_warn("passing over the damaged checkpoint %s: %s", path, damage.message);
    err->is_transient = state == NB_UNREADABLE && damage.is_transient;
    json_decref(manifest);
    free(path);
    return ok;
}

bool nb_checkpoints_find(nb_found_checkpoint *found, const char *output_folder, nb_error *err)
{
    *found = (nb_found_checkpoint){0};
    listing list = listing_of(output_folder);
    bool ok = refresh(&list, err), has_any = false;
    for (size_t i = 0; ok && !found->path && i < list.count; i++) {
        if (list.entries[i].stage == RUBBISH || list.entries[i].step <= 0)
            continue;
        has_any = true;
        ok = consider(found, &list, list.entries[i], err);
    }
    if (ok && has_any && !found->path)
        ok = nb_fail(err,
                     "every checkpoint in %s is damaged; restore one from a backup or, to start "
                     "afresh from step 1, choose another --output or remove this one",
                     list.folder);
    free_listing(&list);
    return ok;
}

void nb_found_checkpoint_free(nb_found_checkpoint *found)
{
    free(found->path);
    json_decref(found->job);
    *found = (nb_found_checkpoint){0};
}

static bool load_adapter(nb_adapter *adapter, const char *folder, const nb_model_config *config,
                         nb_error *err)
{
    nb_adapter *saved = nb_peft_read(folder, config, err);
    if (!saved)
        return false;
    bool fits = nb_loras_are_alike(&saved->lora, &adapter->lora);
    if (fits)
        memcpy(adapter->values, saved->values, (size_t)adapter->value_count * sizeof(float));
    nb_adapter_free(saved);
    return fits || nb_fail(err,
                           "the adapter in %s has another rank, alpha, kind, targets or tokens "
                           "than this job's; "
                           "restore the job's options or choose another --output",
                           folder);
}

static const nb_stored_tensor *find_tensor(const nb_safetensors *file, const char *name)
{
    for (size_t i = 0; i < file->tensor_count; i++)
        if (strcmp(file->tensors[i].name, name) == 0)
            return &file->tensors[i];
    return NULL;
}

static bool read_values(float *values, int64_t count, const nb_safetensors *file, const char *name,
                        nb_error *err)
{
    const nb_stored_tensor *tensor = find_tensor(file, name);
    bool usable = values && tensor && strcmp(tensor->dtype, "F32") == 0 &&
                  tensor->size_bytes == (size_t)count * sizeof *values;
    if (usable && !nb_stored_tensor_read(values, tensor, 0, tensor->size_bytes, err))
        return false;
    for (int64_t i = 0; usable && i < count; i++)
        usable = !isnan(values[i]);
    return usable || nb_fail(err,
                             "%s does not hold this adapter's %s; remove its folder to resume "
                             "from an earlier checkpoint",
                             file->path, name);
}

static bool read_references(nb_reference_losses *references, const nb_safetensors *file,
                            nb_error *err)
{
    const nb_stored_tensor *tensor = find_tensor(file, REFERENCES_TENSOR);
    if (!tensor)
        return true;
    size_t count = tensor->size_bytes / sizeof(float);
    references->values = nb_try_alloc(count, sizeof(float), "the reference losses", err);
    references->count = (int64_t)count;
    return references->values &&
           read_values(references->values, references->count, file, REFERENCES_TENSOR, err);
}

bool nb_checkpoints_load(const nb_found_checkpoint *found, const nb_model_config *config,
                         nb_adapter *adapter, float *moments, float *best_values,
                         nb_reference_losses *references, nb_error *err)
{
    *references = (nb_reference_losses){0};
    if (!load_adapter(adapter, found->path, config, err))
        return false;
    int64_t count = adapter->value_count;
    char *path = nb_format("%s/" NB_OPTIMIZER_FILE, found->path);
    nb_safetensors *file = nb_safetensors_open(path, err);
    bool ok = file && read_values(moments, 2 * count, file, MOMENTS_TENSOR, err) &&
              (found->best.step == 0 || read_values(best_values, count, file, BEST_TENSOR, err)) &&
              read_references(references, file, err);
    nb_safetensors_free(file);
    free(path);
    return ok;
}

bool nb_checkpoint_read_moments(float *moments, int64_t value_count, const char *folder,
                                nb_error *err)
{
    char *path = nb_format("%s/" NB_OPTIMIZER_FILE, folder);
    nb_safetensors *file = nb_safetensors_open(path, err);
    bool ok = file && read_values(moments, 2 * value_count, file, MOMENTS_TENSOR, err);
    nb_safetensors_free(file);
    free(path);
    return ok;
}
