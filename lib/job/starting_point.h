/* The base and the adapter that a job's settings name. */
#pragma once

#include "job/settings.h"
#include "model/adapter/adapter.h"
#include "model/hub/source.h"
#include "model/shards/cache/shard_cache.h"

/* Of a new adapter. The source must have been given the settings' new tokens. */
bool nb_lora_of_settings(nb_lora *lora, const nb_job_settings *settings, nb_model_source *source,
                         const nb_model_config *config, nb_error *err);
/* The settings' init_adapter, or else a new one, which may yet have to start from the base. */
nb_adapter *nb_initial_adapter(const nb_job_settings *settings, nb_model_source *source,
                               const nb_model_config *config, nb_error *err);
/* Fetches and packs a model's weights, and logs the result. Cache and listener may be NULL. */
nb_packed_model *nb_load_base(nb_model_source *source, const nb_model_config *config,
                              nb_quant quant, const nb_shard_cache *cache, int thread_count,
                              const nb_shard_listener *listener, nb_error *err);
