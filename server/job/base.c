#include "server/job/base.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/wording.h"
#include "job/starting_point.h"
#include "rpc/messages/protocol.h"

nb_base *nb_base_open(const nb_job_settings *settings, const char *commit, nb_error *err)
{
    nb_base *base = nb_alloc(1, sizeof *base);
    base->model = nb_strdup(settings->model);
    base->quant = settings->quant;
    base->precision = settings->precision;
    base->shelf = nb_shelf_new();
    base->source = nb_model_source_open_at(base->model, commit, err);
    bool ok = base->source &&
              nb_model_source_config(base->source, &base->config, &base->config_json, err) &&
              (base->config_json.size <= NB_MAX_MODEL_CONFIG_BYTES ||
               nb_fail(err,
                       "the config.json of %s is larger than %s; remove what the model does not "
                       "need from it",
                       base->model, nb_bytes_text(NB_MAX_MODEL_CONFIG_BYTES).text));
    if (ok)
        return base;
    nb_base_free(base);
    return NULL;
}

void nb_base_free(nb_base *base)
{
    if (!base)
        return;
    nb_shelf_free(base->shelf);
    nb_packed_model_free(base->packed);
    nb_buffer_free(&base->config_json);
    nb_model_source_free(base->source);
    free(base->model);
    free(base);
}

typedef struct {
    nb_base *base;
    nb_base_listener listener;
} loading;

static void note_packing(void *context)
{
    const loading *l = context;
    l->listener.on_packing(l->listener.context);
}

static void shelve(void *context, int32_t index, const nb_shard *shard)
{
    (void)index;
    const loading *l = context;
    nb_shelf_add(l->base->shelf, shard);
    l->listener.on_shelved(l->listener.context);
}

static void clear_shelf(void *context)
{
    const loading *l = context;
    nb_shelf_clear(l->base->shelf);
}

bool nb_base_load(nb_base *base, const nb_shard_cache *cache, int thread_count,
                  nb_base_listener listener, nb_error *err)
{
    const nb_shard_listener of_shards = {.on_packing = note_packing,
                                         .on_shard = shelve,
                                         .on_failure = clear_shelf,
                                         .context = &(loading){base, listener}};
    base->packed = nb_load_base(base->source, &base->config, base->quant,
                                cache->folder ? cache : NULL, thread_count, &of_shards, err);
    return base->packed != NULL;
}
