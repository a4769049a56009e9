#include "model/export/weight_files.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "model/formats/tensor_files.h"

typedef struct {
    size_t first_tensor, tensor_count;
    size_t end_byte; /* in the data of all files */
} planned_file;

struct nb_weight_files {
    const char *folder;
    size_t file_limit_bytes;
    nb_tensor_to_write *tensors; /* owns their names */
    planned_file *files;
    size_t tensor_count, file_count, size_bytes;

    size_t done_file_count, done_bytes;
    nb_atomic_file *open; /* or NULL between files */
};

nb_weight_files *nb_weight_files_new(const char *folder, size_t file_limit_bytes)
{
    nb_weight_files *files = nb_alloc(1, sizeof *files);
    *files = (nb_weight_files){.folder = folder, .file_limit_bytes = file_limit_bytes};
    return files;
}

void nb_weight_files_free(nb_weight_files *files)
{
    if (!files)
        return;
    nb_atomic_file_free(files->open);
    for (size_t i = 0; i < files->tensor_count; i++)
        free((void *)files->tensors[i].name);
    free(files->tensors);
    free(files->files);
    free(files);
}

static planned_file *file_with_room(nb_weight_files *files, size_t size_bytes)
{
    size_t first_byte = files->file_count > 1 ? files->files[files->file_count - 2].end_byte : 0;
    bool is_full = files->size_bytes - first_byte + size_bytes > files->file_limit_bytes;
    /* An empty tensor starts no file, since no write would follow to make it. */
    if (files->file_count == 0 || (is_full && size_bytes > 0)) {
        files->files = nb_realloc(files->files, files->file_count + 1, sizeof *files->files);
        files->files[files->file_count++] = (planned_file){.first_tensor = files->tensor_count};
    }
    return &files->files[files->file_count - 1];
}

void nb_weight_files_declare(nb_weight_files *files, const nb_tensor_to_write *group, size_t count)
{
    NB_ASSERT(files->done_bytes == 0);
    size_t size_bytes = 0;
    for (size_t i = 0; i < count; i++)
        size_bytes += nb_size_to_write(&group[i]);
    planned_file *file = file_with_room(files, size_bytes);
    file->tensor_count += count;
    file->end_byte = files->size_bytes += size_bytes;

    files->tensors = nb_realloc(files->tensors, files->tensor_count + count, sizeof *group);
    for (size_t i = 0; i < count; i++)
        files->tensors[files->tensor_count++] =
            (nb_tensor_to_write){nb_strdup(group[i].name), group[i].dtype, group[i].shape, NULL};
}

size_t nb_weight_files_size_bytes(const nb_weight_files *files)
{
    return files->size_bytes;
}

/* The caller frees it. */
static char *name_of(const nb_weight_files *files, size_t index)
{
    return files->file_count == 1
               ? nb_strdup(NB_WEIGHTS_FILE)
               : nb_format("model-%05zu-of-%05zu.safetensors", index + 1, files->file_count);
}

static bool write_index(const nb_weight_files *files, nb_error *err)
{
    json_t *places = json_object();
    for (size_t f = 0; f < files->file_count; f++) {
        const planned_file *file = &files->files[f];
        char *name = name_of(files, f);
        for (size_t i = 0; i < file->tensor_count; i++)
            json_object_set_new(places, files->tensors[file->first_tensor + i].name,
                                json_string(name));
        free(name);
    }
    json_t *index = json_pack("{s{sI} so}", "metadata", "total_size", (json_int_t)files->size_bytes,
                              "weight_map", places);
    char *path = nb_format("%s/" NB_WEIGHTS_INDEX_FILE, files->folder);
    bool ok = nb_json_write(path, index, 0666, err);
    free(path);
    json_decref(index);
    return ok;
}

static bool begin_file(nb_weight_files *files, nb_error *err)
{
    const planned_file *file = &files->files[files->done_file_count];
    char *name = name_of(files, files->done_file_count);
    char *path = nb_format("%s/%s", files->folder, name);
    files->open =
        nb_safetensors_begin(path, files->tensors + file->first_tensor, file->tensor_count, err);
    free(path);
    free(name);
    return files->open != NULL;
}

static bool end_file(nb_weight_files *files, nb_error *err)
{
    if (!nb_atomic_file_commit(files->open, err))
        return false;
    nb_atomic_file_free(files->open);
    files->open = NULL;
    files->done_file_count++;
    return files->file_count == 1 || !nb_weight_files_are_complete(files) ||
           write_index(files, err);
}

bool nb_weight_files_write(nb_weight_files *files, const void *data, size_t size_bytes,
                           nb_error *err)
{
    NB_ASSERT(!nb_weight_files_are_complete(files));
    size_t end_byte = files->files[files->done_file_count].end_byte;
    NB_ASSERT(files->done_bytes + size_bytes <= end_byte);
    if ((!files->open && !begin_file(files, err)) ||
        !nb_atomic_file_write(files->open, data, size_bytes, err))
        return false;
    files->done_bytes += size_bytes;
    nb_progress("writing the model", (double)files->done_bytes / (double)files->size_bytes,
                "%s of %s", nb_bytes_text((double)files->done_bytes).text,
                nb_bytes_text((double)files->size_bytes).text);
    return files->done_bytes < end_byte || end_file(files, err);
}

bool nb_weight_files_are_complete(const nb_weight_files *files)
{
    return files->done_file_count == files->file_count;
}
