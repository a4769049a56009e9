#include "model/formats/tensor_files.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"

typedef struct {
    const char *name;
    const nb_stored_tensor *tensor;
    bool taken;
} entry;

struct nb_tensor_files {
    size_t file_count;
    nb_safetensors **files;
    size_t entry_count;
    entry *entries;      /* sorted by name */
    size_t taken_before; /* every entry below this index is taken */
};

static bool is_plain_file_name(const char *name)
{
    return name && name[0] != '\0' && name[0] != '.' && !strchr(name, '/');
}

static bool collect_files(json_t *files, json_t *weight_map, const char *path, nb_error *err)
{
    if (json_object_size(weight_map) == 0)
        return nb_fail(err, "%s has no weight_map; download or export the model again", path);
    const char *tensor;
    json_t *file;
    json_object_foreach (weight_map, tensor, file) {
        if (!is_plain_file_name(json_string_value(file)))
            return nb_fail(err, "%s must place %.200s in a file beside it, by a name without /",
                           path, tensor);
        json_object_set_new(files, json_string_value(file), json_null());
    }
    return true;
}

json_t *nb_tensor_files_list(const char *folder, nb_error *err)
{
    char *path = nb_format("%s/" NB_WEIGHTS_INDEX_FILE, folder);
    json_t *index = nb_json_read(path, 0, err), *files = json_object();
    if (!index || !collect_files(files, nb_json_get(index, "weight_map"), path, err)) {
        json_decref(files);
        files = NULL;
    }
    json_decref(index);
    free(path);
    return files;
}

static bool add_file(nb_tensor_files *c, const char *path, nb_error *err)
{
    nb_safetensors *file = nb_safetensors_open(path, err);
    if (!file)
        return false;
    c->files = nb_realloc(c->files, c->file_count + 1, sizeof(nb_safetensors *));
    c->files[c->file_count++] = file;
    c->entries = nb_realloc(c->entries, c->entry_count + file->tensor_count, sizeof *c->entries);
    for (size_t i = 0; i < file->tensor_count; i++)
        c->entries[c->entry_count++] = (entry){file->tensors[i].name, &file->tensors[i], false};
    return true;
}

static bool add_listed_files(nb_tensor_files *c, const char *folder, nb_error *err)
{
    json_t *files = nb_tensor_files_list(folder, err), *unused;
    bool ok = files != NULL;
    const char *name;
    json_object_foreach (files, name, unused) {
        char *path = nb_format("%s/%s", folder, name);
        if (nb_path_exists(path))
            ok = add_file(c, path, err);
        else
            ok =
                nb_fail(err, "%s is missing, though the index lists it; finish the download", path);
        free(path);
        if (!ok)
            break;
    }
    json_decref(files);
    return ok;
}

static bool add_folder(nb_tensor_files *c, const char *folder, nb_error *err)
{
    if (nb_folder_holds(folder, NB_WEIGHTS_FILE)) {
        char *path = nb_format("%s/" NB_WEIGHTS_FILE, folder);
        bool ok = add_file(c, path, err);
        free(path);
        return ok;
    }
    if (nb_folder_holds(folder, NB_WEIGHTS_INDEX_FILE))
        return add_listed_files(c, folder, err);
    if (nb_folder_holds(folder, "pytorch_model.bin") ||
        nb_folder_holds(folder, "pytorch_model.bin.index.json"))
        return nb_fail(err,
                       "%s has its weights only as PyTorch .bin files; convert them to safetensors "
                       "with transformers' save_pretrained",
                       folder);
    return nb_fail(err,
                   "%s has neither " NB_WEIGHTS_FILE " nor " NB_WEIGHTS_INDEX_FILE
                   "; download the model's weights into it",
                   folder);
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(((const entry *)left)->name, ((const entry *)right)->name);
}

static bool sort_entries(nb_tensor_files *c, nb_error *err)
{
    if (c->entry_count > 1)
        qsort(c->entries, c->entry_count, sizeof *c->entries, compare_names);
    for (size_t i = 1; i < c->entry_count; i++) {
        const nb_stored_tensor *a = c->entries[i - 1].tensor, *b = c->entries[i].tensor;
        if (strcmp(a->name, b->name) == 0)
            return nb_fail(err, "%.200s is in both %s and %s; download or export the model again",
                           a->name, a->file->path, b->file->path);
    }
    return true;
}

static nb_tensor_files *open_with(bool (*add)(nb_tensor_files *, const char *, nb_error *),
                                  const char *path, nb_error *err)
{
    nb_tensor_files *checkpoint = nb_alloc(1, sizeof *checkpoint);
    if (add(checkpoint, path, err) && sort_entries(checkpoint, err))
        return checkpoint;
    nb_tensor_files_free(checkpoint);
    return NULL;
}

bool nb_folder_holds_model(const char *folder)
{
    return nb_folder_holds(folder, NB_WEIGHTS_FILE) ||
           nb_folder_holds(folder, NB_WEIGHTS_INDEX_FILE);
}

nb_tensor_files *nb_tensor_files_open_folder(const char *folder, nb_error *err)
{
    return open_with(add_folder, folder, err);
}

nb_tensor_files *nb_tensor_files_open_file(const char *path, nb_error *err)
{
    return open_with(add_file, path, err);
}

void nb_tensor_files_free(nb_tensor_files *checkpoint)
{
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->file_count; i++)
        nb_safetensors_free(checkpoint->files[i]);
    free(checkpoint->files);
    free(checkpoint->entries);
    free(checkpoint);
}

const nb_safetensors *nb_tensor_files_at(const nb_tensor_files *checkpoint, size_t index)
{
    return index < checkpoint->file_count ? checkpoint->files[index] : NULL;
}

const nb_stored_tensor *nb_tensor_files_tensor_at(const nb_tensor_files *checkpoint, size_t index)
{
    return index < checkpoint->entry_count ? checkpoint->entries[index].tensor : NULL;
}

const nb_stored_tensor *nb_tensor_files_take(nb_tensor_files *checkpoint, const char *name)
{
    entry *found = bsearch(&(entry){.name = name}, checkpoint->entries, checkpoint->entry_count,
                           sizeof *found, compare_names);
    if (!found)
        return NULL;
    found->taken = true;
    return found->tensor;
}

const nb_stored_tensor *nb_tensor_files_take_leftover(nb_tensor_files *checkpoint)
{
    while (checkpoint->taken_before < checkpoint->entry_count) {
        entry *next = &checkpoint->entries[checkpoint->taken_before++];
        if (!next->taken) {
            next->taken = true;
            return next->tensor;
        }
    }
    return NULL;
}
