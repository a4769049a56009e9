/* Single shards in the cache. None is handed out before its bytes have matched its name. */
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "model/cache/folder.h"

/* Unmaps a shard whose bytes do not match its name. */
static bool keep_if_whole(nb_mapping *mapping, const char *path)
{
    nb_hash_text hash = nb_hash_hex(nb_hash_of(mapping->data, mapping->size_bytes));
    bool whole = strncmp(strrchr(path, '/') + 1, hash.text, strlen(hash.text)) == 0;
    if (!whole)
        nb_unmap_file(mapping);
    return whole;
}

bool nb_shard_cache_find(const nb_shard_cache *cache, nb_mapping *mapping, nb_hash hash)
{
    char *path = nb_cached_path(cache, NB_CACHED_SHARD, hash);
    bool is_there = nb_cached_map(mapping, path), whole = is_there && keep_if_whole(mapping, path);
    if (is_there && !whole) {
        nb_warn("the cached shard %s is damaged; replacing it", path);
        nb_remove_unless_held(path);
    }
    free(path);
    return whole;
}

nb_atomic_file *nb_shard_cache_begin(const nb_shard_cache *cache, nb_hash hash, nb_error *err)
{
    return nb_cached_begin(cache, NB_CACHED_SHARD, hash, err);
}

/* Processes that wrote one shard at once all take the first copy, and so share its memory. */
static bool commit_or_share(nb_atomic_file *file, nb_mapping *mapping, nb_error *err)
{
    bool is_first;
    if (!nb_atomic_file_commit_if_absent(file, &is_first, err))
        return false;
    if (is_first)
        return true;
    const char *path = nb_atomic_file_path(file);
    nb_mapping first;
    if (!nb_cached_map(&first, path) || !keep_if_whole(&first, path))
        return nb_atomic_file_commit(file, err);
    nb_unmap_file(mapping);
    *mapping = first;
    return true;
}

bool nb_shard_cache_commit(nb_atomic_file *file, nb_mapping *mapping, nb_error *err)
{
    const char *path = nb_atomic_file_path(file);
    if (!nb_atomic_file_map(file, mapping, err))
        return false;
    if (!keep_if_whole(mapping, path))
        return nb_fail(
            err, "%s does not read back as it should; check the disk or change --cache-dir", path);
    if (commit_or_share(file, mapping, err))
        return true;
    nb_unmap_file(mapping);
    return false;
}
