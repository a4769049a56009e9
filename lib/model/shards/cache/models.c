/* Whole models in the cache. An index needs no checksum: a damaged hash names no shard. */
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "model/shards/cache/folder.h"
#include "model/shards/cache/packing_key.h"
#include "model/shards/pack/packer.h"

enum { INDEX_VERSION = 1 };

/* An index is this, and then each shard's hash. */
typedef struct {
    char magic[8];
    uint32_t version;
    int32_t shard_count;
} index_header;

static index_header header_for(int32_t shard_count)
{
    return (index_header){{'n', 'i', 'b', 'i', 'n', 'd', 'e', 'x'}, INDEX_VERSION, shard_count};
}

static bool write_index(const nb_shard_cache *cache, nb_hash key, const nb_packed_model *model,
                        nb_error *err)
{
    index_header header = header_for(model->shard_count);
    nb_atomic_file *file = nb_cached_begin(cache, NB_CACHED_INDEX, key, err);
    bool ok = file && nb_atomic_file_write(file, &header, sizeof header, err);
    for (int32_t i = 0; ok && i < model->shard_count; i++)
        ok = nb_atomic_file_write(file, &model->shards[i].hash, sizeof(nb_hash), err);
    ok = ok && nb_atomic_file_commit(file, err);
    nb_atomic_file_free(file);
    return ok;
}

/* Sets the hashes of the model's shards. It is read, not mapped, as it may be cut short meanwhile.
 */
static bool read_index(const nb_shard_cache *cache, nb_hash key, nb_packed_model *model)
{
    char *path = nb_cached_path(cache, NB_CACHED_INDEX, key);
    index_header header = header_for(model->shard_count);
    size_t size_bytes = sizeof header + (size_t)model->shard_count * sizeof(nb_hash);
    nb_buffer index = {0};
    bool ok = nb_read_file(&index, path, size_bytes, &(nb_error){0}) && index.size == size_bytes &&
              memcmp(index.data, &header, sizeof header) == 0;
    for (int32_t i = 0; ok && i < model->shard_count; i++)
        model->shards[i].hash = ((const nb_hash *)(index.data + sizeof header))[i];
    if (ok)
        nb_cached_note_use(path);
    nb_buffer_free(&index);
    free(path);
    return ok;
}

/* Moves a shard from the heap into the cache. */
static bool store_shard(const nb_shard_cache *cache, nb_shard *shard, nb_error *err)
{
    nb_atomic_file *file = nb_shard_cache_begin(cache, shard->hash, err);
    bool ok = file && nb_atomic_file_write(file, shard->data, shard->size_bytes, err) &&
              nb_shard_cache_commit(cache, file, shard, err);
    nb_atomic_file_free(file);
    return ok;
}

/* -- A shard with the table of the layers' inputs. It may be larger than the host's memory, so it
 * is read twice instead of being held: once for its name, and once to write it. -- */

static bool is_streamed(const nb_model_config *config, int32_t index)
{
    return index == NB_EMBEDDING_STAGE && config->layer_input_size > 0;
}

static bool add_to_hash(void *hasher, const void *bytes, size_t size_bytes, nb_error *err)
{
    (void)err;
    nb_hasher_add(hasher, bytes, size_bytes);
    return true;
}

static bool add_to_file(void *file, const void *bytes, size_t size_bytes, nb_error *err)
{
    return nb_atomic_file_write(file, bytes, size_bytes, err);
}

static bool hash_streamed(nb_shard *shard, const nb_model_plan *plan, nb_error *err)
{
    nb_hasher *hasher = nb_hasher_new();
    bool ok = nb_stream_embedding_shard(plan, add_to_hash, hasher, err);
    *shard = (nb_shard){.hash = nb_hasher_result(hasher)};
    nb_hasher_free(hasher);
    return ok;
}

static bool store_streamed(const nb_shard_cache *cache, nb_shard *shard, const nb_model_plan *plan,
                           nb_error *err)
{
    nb_atomic_file *file = nb_shard_cache_begin(cache, shard->hash, err);
    bool ok = file && nb_stream_embedding_shard(plan, add_to_file, file, err) &&
              nb_shard_cache_commit(cache, file, shard, err);
    nb_atomic_file_free(file);
    return ok;
}

/* -- Loading -- */

typedef struct {
    const nb_shard_cache *cache;
    const char *folder;
    const nb_model_config *config;
    nb_quant quant;
    int thread_count;
    const nb_shard_listener *listener;

    nb_packed_model *model;
    nb_hash key;
    nb_model_plan *plan; /* NULL while the cache has had every shard */
    bool is_on_heap;     /* new shards stay there, since the cache cannot take them */
} loader;

/* Returns how many of the first shards the index led to. */
static int32_t take_cached(const loader *l)
{
    nb_packed_model *model = l->model;
    if (!read_index(l->cache, l->key, model))
        return 0;
    int32_t count = 0;
    for (; count < model->shard_count; count++) {
        nb_progress("checking the cached base", (double)count / model->shard_count,
                    "%d of %d shards", count, model->shard_count);
        if (!nb_shard_cache_find(l->cache, &model->shards[count]))
            break;
        nb_assembly_add(model, count, l->listener);
    }
    return count;
}

/* For the shards from `first` on. `err` holds why the cache cannot take them, which is fatal only
 * if memory cannot either. */
static bool fall_back_on_heap(loader *l, int32_t first, nb_error *err)
{
    nb_error shortage;
    if (!nb_assembly_check_memory(nb_model_plan_bytes(l->plan, first), &shortage))
        return nb_fail_at(err, "the base is too large for memory, and cannot be cached");
    nb_warn("the base stays in memory, and a restart will pack it again: %s", err->message);
    l->is_on_heap = true;
    return true;
}

static bool pack_shard(loader *l, int32_t index, nb_error *err)
{
    nb_shard *shard = &l->model->shards[index];
    if (!l->is_on_heap && is_streamed(l->config, index)) {
        if (!hash_streamed(shard, l->plan, err))
            return false;
        if (nb_shard_cache_find(l->cache, shard) || store_streamed(l->cache, shard, l->plan, err))
            return true;
        nb_shard_release(shard);
        if (!fall_back_on_heap(l, index, err))
            return false;
    }
    return nb_pack_shard(shard, l->plan, index, l->thread_count, err) &&
           (nb_shard_cache_find(l->cache, shard) || l->is_on_heap ||
            store_shard(l->cache, shard, err) || fall_back_on_heap(l, index + 1, err));
}

/* Only one shard is on the heap at a time. */
static bool pack_rest(loader *l, int32_t first, nb_error *err)
{
    l->plan = nb_model_plan_open(l->folder, l->config, l->quant, err);
    if (!l->plan || (!nb_shard_cache_reserve(l->cache, nb_model_plan_bytes(l->plan, first), err) &&
                     !fall_back_on_heap(l, first, err)))
        return false;
    if (l->listener)
        l->listener->on_packing(l->listener->context);
    for (int32_t i = first; i < l->plan->shard_count; i++) {
        if (!pack_shard(l, i, err))
            return false;
        nb_assembly_add(l->model, i, l->listener);
    }
    return true;
}

/* Shards of two versions of the weights would make a model that never existed. */
static bool check_unchanged(const loader *l, nb_error *err)
{
    nb_hash now;
    return nb_packing_key(&now, l->folder, l->config, l->quant, err) &&
           (nb_hash_equal(now, l->key) ||
            nb_fail(err, "the weights in %s changed while they were read; run the command again",
                    l->folder));
}

static bool load(loader *l, nb_error *err)
{
    if (!nb_packing_key(&l->key, l->folder, l->config, l->quant, err))
        return false;
    int32_t cached_count = take_cached(l);
    if (cached_count == l->model->shard_count)
        return true;
    if (!pack_rest(l, cached_count, err) || !check_unchanged(l, err))
        return false;
    nb_error problem;
    if (!l->is_on_heap && !write_index(l->cache, l->key, l->model, &problem))
        nb_warn("a restart will pack the base again: %s", problem.message);
    return true;
}

nb_packed_model *nb_shard_cache_load_model(const nb_shard_cache *cache, const char *folder,
                                           const nb_model_config *config, nb_quant quant,
                                           int thread_count, const nb_shard_listener *listener,
                                           bool *was_cached, nb_error *err)
{
    loader l = {cache,
                folder,
                config,
                quant,
                thread_count,
                listener,
                .model = nb_assembly_begin(nb_shard_count(config))};
    bool ok = load(&l, err);
    *was_cached = ok && !l.plan;
    nb_model_plan_free(l.plan);
    return nb_assembly_end(l.model, ok, listener);
}

/* -- Mending -- */

bool nb_shard_repack(nb_shard *fresh, const nb_shard *damaged, int32_t index,
                     const nb_shard_origin *origin, nb_error *err)
{
    const nb_shard_cache *cache = nb_shard_cache_of(damaged);
    *fresh = (nb_shard){.hash = damaged->hash};
    if (cache && nb_shard_cache_find(cache, fresh))
        return true;
    nb_model_plan *plan = nb_model_plan_open(origin->folder, origin->config, origin->quant, err);
    bool streams = cache && is_streamed(origin->config, index);
    bool ok =
        plan &&
        (streams ? hash_streamed(fresh, plan, err) : nb_pack_shard(fresh, plan, index, 1, err)) &&
        (nb_hash_equal(fresh->hash, damaged->hash) ||
         nb_fail(err, "the weights in %s have changed since the job began; put them back",
                 origin->folder)) &&
        (!streams || store_streamed(cache, fresh, plan, err));
    nb_progress_clear();
    nb_model_plan_free(plan);
    nb_error problem;
    if (!ok)
        nb_shard_release(fresh);
    else if (cache && !streams && !store_shard(cache, fresh, &problem))
        nb_warn("a shard of the base stays in memory: %s", problem.message);
    return ok;
}
