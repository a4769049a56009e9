#include "cli/commands/local_model.h"

#include "job/starting_point.h"
#include "model/adapter/from_base.h"
#include "model/adapter/peft.h"

bool nb_local_model_open(nb_local_model *model, const nb_options *options, nb_error *err)
{
    *model = (nb_local_model){.settings = options->job};
    if (!nb_backend_choose(&model->backend, &options->device, err) ||
        !nb_backend_set_precision(&model->backend, options->job.precision, err))
        return false;
    nb_backend_warn_if_slow(&model->backend);
    model->source = nb_trained_open(&model->trained, &model->settings, options->adapter, NULL,
                                    &model->config, NULL, err);
    if (!model->source)
        return false;
    if (options->adapter)
        model->adapter = nb_peft_read(options->adapter, &model->config, err);
    if (model->adapter)
        model->settings.rows.grown_vocab_size =
            nb_lora_vocab_size(&model->adapter->lora, &model->config);
    return !options->adapter || model->adapter;
}

static bool check_base(nb_local_model *model, nb_error *err)
{
    const nb_training_record *record = &model->trained.record;
    if (!record->digest || model->settings.allows_other_base)
        return true;
    json_t *digest = nb_digest_base(model->source, &model->config, err);
    bool ok = digest && nb_training_record_check_base(record, model->settings.model, digest, err);
    json_decref(digest);
    return ok;
}

bool nb_local_model_pack(nb_local_model *model, const nb_options *options, nb_error *err)
{
    if (!check_base(model, err))
        return false;
    const nb_shard_cache *cache = options->cache.folder ? &options->cache : NULL;
    model->base = nb_load_base(model->source, &model->config, model->settings.quant, cache,
                               options->thread_count, NULL, err);
    return model->base &&
           (!model->adapter || nb_lora_check_base(&model->adapter->lora, options->adapter,
                                                  &model->config, model->base->shards, err));
}

void nb_local_model_close(nb_local_model *model)
{
    nb_packed_model_free(model->base);
    nb_adapter_free(model->adapter);
    nb_model_source_free(model->source);
    nb_trained_free(&model->trained);
}
