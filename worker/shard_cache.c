#include "worker/shard_cache.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"

#define SHARD_FOLDER "%s/shards"

static char *shard_path(const char *cache_dir, nb_hash hash)
{
    return nb_format(SHARD_FOLDER "/%s", cache_dir, nb_hash_hex(hash).text);
}

bool nb_shard_cache_find(nb_mapping *mapping, const char *cache_dir, nb_hash hash)
{
    nb_error absent;
    char *path = shard_path(cache_dir, hash);
    bool found = nb_map_file(mapping, path, &absent);
    if (found && !nb_hash_equal(nb_hash_of(mapping->data, mapping->size_bytes), hash)) {
        nb_warn("the cached shard %s is damaged; fetching it again", path);
        nb_unmap_file(mapping);
        found = false;
    }
    free(path);
    return found;
}

nb_atomic_file *nb_shard_cache_begin(const char *cache_dir, nb_hash hash, nb_error *err)
{
    char *folder = nb_format(SHARD_FOLDER, cache_dir), *path = shard_path(cache_dir, hash);
    nb_atomic_file *file =
        nb_make_directories(folder, err) ? nb_atomic_file_open(path, 0666, err) : NULL;
    free(folder);
    free(path);
    return file;
}
