/* Single shards in the cache. None is handed out before its bytes have matched its name. */
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "model/cache/folder.h"

typedef enum { ABSENT, DAMAGED, WHOLE } shard_state;

/* Only a whole shard stays mapped. */
static shard_state map_shard(nb_mapping *mapping, const char *path)
{
    if (!nb_cached_map(mapping, path))
        return ABSENT;
    nb_hash_text hash = nb_hash_hex(nb_hash_of(mapping->data, mapping->size_bytes));
    if (strncmp(strrchr(path, '/') + 1, hash.text, strlen(hash.text)) == 0)
        return WHOLE;
    nb_unmap_file(mapping);
    return DAMAGED;
}

bool nb_shard_cache_find(const nb_shard_cache *cache, nb_mapping *mapping, nb_hash hash)
{
    char *path = nb_cached_path(cache, NB_CACHED_SHARD, hash);
    shard_state state = map_shard(mapping, path);
    if (state == DAMAGED) {
        nb_warn("the cached shard %s is damaged; replacing it", path);
        nb_remove_unless_held(path);
    }
    free(path);
    return state == WHOLE;
}

nb_atomic_file *nb_shard_cache_begin(const nb_shard_cache *cache, nb_hash hash, nb_error *err)
{
    return nb_cached_begin(cache, NB_CACHED_SHARD, hash, err);
}

bool nb_shard_cache_commit(nb_atomic_file *file, nb_mapping *mapping, nb_error *err)
{
    const char *path = nb_atomic_file_path(file);
    bool is_first;
    if (!nb_atomic_file_commit_if_absent(file, &is_first, err))
        return false;
    /* Processes that wrote one shard at once all take the first copy, and so share its memory. */
    if (!is_first && map_shard(mapping, path) == WHOLE)
        return true;
    if (!is_first && !nb_atomic_file_commit(file, err))
        return false;
    return map_shard(mapping, path) == WHOLE ||
           nb_fail(err, "%s does not read back as it should; check the disk or change --cache-dir",
                   path);
}
