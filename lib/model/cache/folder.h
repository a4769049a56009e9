/* The files of a shard cache:
 *
 *     packed-v1/HASH.shard           a shard, named by the hash of its bytes
 *               FINGERPRINT.model    an index: the hashes of one packed model's shards
 *
 * A file's time of modification is that of its last use. Every file is held (see base/file.h) while
 * it is written or mapped, and nothing with another name is ever removed. */
#pragma once

#include "model/shard_cache.h"

enum { NB_MAX_CACHED_INDEXES = 64 };

typedef enum { NB_CACHED_SHARD, NB_CACHED_INDEX } nb_cached_kind;

/* The caller frees it. */
char *nb_cached_path(const nb_shard_cache *cache, nb_cached_kind kind, nb_hash name);
/* Maps and holds a file if it is there, and marks it as used. */
bool nb_cached_map(nb_mapping *mapping, const char *path);
nb_atomic_file *nb_cached_begin(const nb_shard_cache *cache, nb_cached_kind kind, nb_hash name,
                                nb_error *err);
