/* The frozen model that a server holds, once for all its jobs. */
#pragma once

#include "job/settings.h"
#include "model/hub/source.h"
#include "server/transfer/shelf.h"

typedef struct {
    char *model; /* as the user named it */
    nb_quant quant;
    nb_precision precision;
    nb_model_source *source;
    nb_model_config config;
    nb_buffer config_json;
    nb_shelf *shelf;
    nb_packed_model *packed; /* NULL until it is loaded */
} nb_base;

/* Reads the config of the settings' model. `commit` pins a hub model, unless it is NULL. */
nb_base *nb_base_open(const nb_job_settings *settings, const char *commit, nb_error *err);
void nb_base_free(nb_base *base); /* accepts NULL */

typedef struct {
    void (*on_packing)(void *context); /* the cache lacks it */
    void (*on_shelved)(void *context); /* one more shard is on the shelf */
    void *context;
} nb_base_listener;

/* Fetches and packs the weights. Without a folder for the cache, they are kept in memory only. */
bool nb_base_load(nb_base *base, const nb_shard_cache *cache, int thread_count,
                  nb_base_listener listener, nb_error *err);
