/* Shards on the worker's disk, named by their hash. Several processes may share one cache. */
#pragma once

#include "base/file.h"
#include "base/hash.h"

/* Maps a shard if the cache holds it whole. A damaged one is reported, and counts as absent. */
bool nb_shard_cache_find(nb_mapping *mapping, const char *cache_dir, nb_hash hash);

/* Opens the file that becomes the shard when it is committed. */
nb_atomic_file *nb_shard_cache_begin(const char *cache_dir, nb_hash hash, nb_error *err);
