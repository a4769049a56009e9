#include "job/starting_point.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/wording.h"
#include "model/adapter/peft.h"

static bool agrees_with_settings(const nb_lora *found, const nb_job_settings *settings,
                                 const nb_model_config *config, nb_error *err)
{
    nb_lora stated = *found;
    if (settings->target_modules.count > 0 &&
        !nb_lora_set_targets(&stated, config, settings->target_modules, err))
        return false;
    const char *option = NULL;
    if (settings->lora_rank != 0 && settings->lora_rank != found->rank)
        option = "--lora-r";
    else if (settings->lora_alpha != 0 && settings->lora_alpha != found->alpha)
        option = "--lora-alpha";
    else if (!nb_module_sets_equal(&stated.targets, &found->targets))
        option = "--target-modules";
    return !option || nb_fail(err,
                              "%s disagrees with the adapter in %s, which brings its own rank "
                              "(%d), alpha (%g) and targets; leave the option out",
                              option, settings->init_adapter, found->rank, found->alpha);
}

static nb_adapter *read_init_adapter(const nb_job_settings *settings, const nb_model_config *config,
                                     nb_error *err)
{
    nb_adapter *adapter = nb_peft_read(settings->init_adapter, config, err);
    if (adapter && agrees_with_settings(&adapter->lora, settings, config, err))
        return adapter;
    nb_adapter_free(adapter);
    return NULL;
}

nb_adapter *nb_initial_adapter(const nb_job_settings *settings, const nb_model_config *config,
                               nb_error *err)
{
    nb_adapter *adapter = NULL;
    nb_lora lora = {.rank = settings->lora_rank, .alpha = settings->lora_alpha};
    if (settings->init_adapter)
        adapter = read_init_adapter(settings, config, err);
    else if (nb_lora_set_targets(&lora, config, settings->target_modules, err))
        adapter = nb_adapter_new(&lora, config, settings->batches.seed, err);
    if (!adapter)
        return NULL;
    adapter->lora.dropout = settings->lora_dropout;
    if (nb_lora_check_dropout(&adapter->lora, err))
        return adapter;
    nb_adapter_free(adapter);
    return NULL;
}

nb_packed_model *nb_load_base(nb_model_source *source, const nb_model_config *config,
                              nb_quant quant, const nb_shard_cache *cache, int thread_count,
                              const nb_shard_listener *listener, nb_error *err)
{
    if (!nb_model_source_fetch_weights(source, err))
        return NULL;
    double start_seconds = nb_now_seconds();
    const char *folder = nb_model_source_folder(source);
    bool was_cached = false;
    nb_packed_model *base =
        cache ? nb_shard_cache_load_model(cache, folder, config, quant, thread_count, listener,
                                          &was_cached, err)
              : nb_packed_model_load(folder, config, quant, thread_count, listener, err);
    if (base)
        nb_log("base: %s, %d layers, %s as %s, %s in %.1f s", config->family, config->layer_count,
               nb_bytes_text((double)base->size_bytes).text,
               nb_packed_model_describe(base, config).text,
               was_cached ? "found in the cache" : "packed", nb_now_seconds() - start_seconds);
    return base;
}
