#include "job/starting_point.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/wording.h"
#include "job/new_tokens.h"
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
    else if (settings->is_dora_stated && settings->use_dora != found->use_dora)
        option = "--dora";
    return !option || nb_fail(err,
                              "%s disagrees with the adapter in %s, which brings its own rank "
                              "(%d), alpha (%g) and targets, %s DoRA; leave the option out",
                              option, settings->init_adapter, found->rank, found->alpha,
                              found->use_dora ? "with" : "without");
}

static bool has_stated_tokens(const nb_lora *found, const nb_job_settings *settings,
                              nb_model_source *source, const nb_model_config *config, nb_error *err)
{
    nb_trained_tokens stated;
    if (!nb_find_tokens_to_train(&stated, settings, source, config, err))
        return false;
    for (int32_t i = 0; i < stated.count; i++)
        if (nb_find_trained_token(&found->embedding_tokens, stated.ids[i]) < 0)
            return nb_fail(
                err,
                "the adapter in %s brings its own trained tokens, and id %d is not among "
                "them; leave out --add-tokens and --train-tokens, or merge the adapter "
                "and train a new one on the result",
                settings->init_adapter, stated.ids[i]);
    return true;
}

static nb_adapter *read_init_adapter(const nb_job_settings *settings, nb_model_source *source,
                                     const nb_model_config *config, nb_error *err)
{
    nb_adapter *adapter = nb_peft_read(settings->init_adapter, config, err);
    if (!adapter)
        return NULL;
    adapter->lora.dropout = settings->lora_dropout;
    if (agrees_with_settings(&adapter->lora, settings, config, err) &&
        (!settings->are_tokens_stated ||
         has_stated_tokens(&adapter->lora, settings, source, config, err)) &&
        nb_lora_check(&adapter->lora, config, err))
        return adapter;
    nb_adapter_free(adapter);
    return NULL;
}

bool nb_lora_of_settings(nb_lora *lora, const nb_job_settings *settings, nb_model_source *source,
                         const nb_model_config *config, nb_error *err)
{
    *lora = (nb_lora){.rank = settings->lora_rank,
                      .alpha = settings->lora_alpha,
                      .use_dora = settings->use_dora,
                      .dropout = settings->lora_dropout};
    if (!nb_lora_set_targets(lora, config, settings->target_modules, err) ||
        !nb_find_tokens_to_train(&lora->embedding_tokens, settings, source, config, err))
        return false;
    /* PEFT gives an untied head either rows or a LoRA, and a LoRA trains every row. */
    if (!config->tied_embeddings && !nb_lora_adapts_head(lora))
        lora->head_tokens = lora->embedding_tokens;
    return nb_lora_check(lora, config, err);
}

nb_adapter *nb_initial_adapter(const nb_job_settings *settings, nb_model_source *source,
                               const nb_model_config *config, nb_error *err)
{
    if (settings->init_adapter)
        return read_init_adapter(settings, source, config, err);
    nb_lora lora;
    return nb_lora_of_settings(&lora, settings, source, config, err)
               ? nb_adapter_new(&lora, config, settings->batches.seed, err)
               : NULL;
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
