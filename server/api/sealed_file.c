#include "server/api/sealed_file.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

static bool make_folder(const char *folder, nb_error *err)
{
    char *parent = nb_format("%s/..", folder);
    bool ok = nb_is_directory(folder) ||
              (nb_make_directories(folder, err) && nb_sync_folder(parent, err));
    free(parent);
    return ok;
}

bool nb_sealed_file_write(const char *folder, const char *name, const void *data, size_t size_bytes,
                          nb_error *err)
{
    char *path = nb_format("%s/%s", folder, name);
    nb_hash hash = nb_hash_of(data, size_bytes);
    nb_atomic_file *file = make_folder(folder, err) ? nb_atomic_file_open(path, 0600, err) : NULL;
    bool ok = file && nb_atomic_file_write(file, data, size_bytes, err) &&
              nb_atomic_file_write(file, &hash, sizeof hash, err) &&
              nb_atomic_file_commit(file, err);
    nb_atomic_file_free(file);
    free(path);
    return ok;
}

bool nb_sealed_file_read(nb_buffer *content, const char *folder, const char *name, nb_error *err)
{
    char *path = nb_format("%s/%s", folder, name);
    bool ok = nb_read_file(content, path, SIZE_MAX, err);
    if (ok) {
        size_t size_bytes = content->size - NB_MIN(content->size, sizeof(nb_hash));
        nb_hash hash = nb_hash_of(content->data, size_bytes);
        ok = (content->size > sizeof hash &&
              memcmp(content->data + size_bytes, &hash, sizeof hash) == 0) ||
             nb_fail(err, "%s is damaged", path);
        nb_buffer_truncate(content, size_bytes);
    }
    free(path);
    return ok;
}
