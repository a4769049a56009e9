/* W + scale * B A for each adapted weight, and every other weight as it is. */
#include <stdlib.h>

#include "base/choice.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "model/adapter/peft.h"
#include "model/export/dense.h"
#include "model/export/exporter.h"
#include "model/shards/digest.h"

static const char *describe_base(const nb_model_config *config, nb_quant quant)
{
    if (config->stored.linear_format == NB_WEIGHT_NF4)
        return "the base's NF4 weights, dequantized";
    if (config->stored.linear_format == NB_WEIGHT_FP8)
        return "the base's FP8 weights, dequantized";
    return quant == NB_QUANT_NF4   ? "the base's weights, quantized to NF4 and dequantized"
           : quant == NB_QUANT_FP8 ? "the base's weights, quantized to FP8 and dequantized"
                                   : "the base's original weights";
}

static size_t expected_bytes(const nb_model_config *config)
{
    size_t value_count = 0;
    for (int32_t index = 0; index < nb_shard_count(config); index++) {
        nb_slot slots[NB_MAX_SHARD_WEIGHTS];
        for (int i = 0, count = nb_shard_slots(slots, config, index); i < count; i++)
            if (slots[i].role != NB_ROLE_HEAD || !config->tied_embeddings)
                value_count += (size_t)slots[i].rows * slots[i].cols;
    }
    return value_count * sizeof(uint16_t);
}

static nb_weight_format merged_format(const nb_exporter *exporter)
{
    return nb_exporter_float_format(exporter) == NB_WEIGHT_F16 ? NB_WEIGHT_F16 : NB_WEIGHT_BF16;
}

typedef struct {
    const nb_adapter *adapter;
    nb_survival *survival;
} merging;

static void declare_weight(nb_exporter *exporter, const nb_slot *slot)
{
    nb_dense_declare(exporter->files, slot, merged_format(exporter));
}

static bool write_weight(nb_exporter *exporter, const nb_slot *slot, const nb_weight *weight,
                         const void *context, nb_error *err)
{
    const merging *job = context;
    const nb_adapter *adapter = job->adapter;
    const nb_lora *lora = &adapter->lora;
    nb_low_rank update = {
        .rank = lora->rank, .scale = nb_lora_scale(lora), .survival = job->survival};
    const nb_parameter *a =
        nb_find_parameter(&adapter->parameters, slot->stage, slot->module, NB_LORA_A);
    if (a) {
        const nb_parameter *b =
            nb_find_parameter(&adapter->parameters, slot->stage, slot->module, NB_LORA_B);
        update.a = adapter->values + a->offset;
        update.b = adapter->values + b->offset;
    }
    return nb_dense_write(exporter->files, slot, merged_format(exporter), weight,
                          update.a ? &update : NULL, exporter->options.thread_count, err);
}

static void warn_of_rounding(nb_survival survival, nb_weight_format format)
{
    const double least_share = 0.9;
    if (survival.kept < least_share * survival.wanted)
        nb_warn("the adapter's changes are so small that only %.0f%% of them outlast rounding to "
                "%s; compare the losses with `nibble eval`, or serve the adapter beside its base",
                100 * survival.kept / survival.wanted, nb_torch_dtype(format));
}

static bool write_model(nb_exporter *exporter, const nb_adapter *adapter,
                        const nb_merge_options *merge, nb_error *err)
{
    nb_quant quant = nb_quant_in_effect(&exporter->config, merge->quant);
    const char *base = describe_base(&exporter->config, quant);
    nb_log("adding the adapter to %s", base);
    nb_survival survival = {0};
    nb_weight_format format = merged_format(exporter);
    nb_weight_writer writer = {format, declare_weight, write_weight,
                               &(merging){adapter, &survival}};
    if (!nb_exporter_write_weights(exporter, &writer, err))
        return false;

    warn_of_rounding(survival, format);
    nb_exporter_set_option(exporter, "quantization_config", NULL);
    nb_exporter_set_option(exporter, "compression_config", NULL);
    char *summary = nb_format("A LoRA adapter of rank %d, added by `nibble merge` to %s. The sums "
                              "are rounded to %s.",
                              adapter->lora.rank, base, nb_torch_dtype(format));
    nb_short_text quant_name = nb_choice_name(NB_QUANT_NAMES, (int)quant);
    nb_training_record record = merge->record;
    record.merged_onto = quant_name.text;
    json_t *json = nb_training_record_format(&record);
    nb_card card = {.kind = NB_CARD_MERGED, .summary = summary, .record = json};
    bool ok = nb_exporter_finish(exporter, format, card, err);
    json_decref(json);
    free(summary);
    return ok;
}

static bool check_base(const nb_exporter *exporter, const nb_merge_options *merge, nb_error *err)
{
    if (!merge->record.digest || merge->allows_other_base)
        return true;
    json_t *digest = nb_model_digest(exporter->base, err);
    bool ok = digest &&
              nb_training_record_check_base(&merge->record, exporter->options.model, digest, err);
    json_decref(digest);
    return ok;
}

/* Whoever adds end tokens does so at the top of config.json, where they hide the text model's. */
static void raise_special_tokens(json_t *config)
{
    static const char *const keys[] = {"bos_token_id", "eos_token_id", "pad_token_id"};
    for (size_t i = 0; i < NB_COUNT(keys); i++) {
        json_t *token = nb_json_get(nb_json_get(config, "text_config"), keys[i]);
        if (token && !nb_json_get(config, keys[i]))
            json_object_set(config, keys[i], token);
    }
}

bool nb_export_merged(const nb_export_options *options, const nb_merge_options *merge,
                      nb_error *err)
{
    nb_exporter exporter;
    nb_adapter *adapter = nb_exporter_open(&exporter, options, err)
                              ? nb_peft_read(merge->adapter, &exporter.config, err)
                              : NULL;
    raise_special_tokens(exporter.config_json);
    bool ok =
        adapter && nb_exporter_stage(&exporter, err) &&
        (!merge->amend || merge->amend(merge->context, nb_staging_folder(exporter.staging),
                                       exporter.config_json, err)) &&
        nb_exporter_open_base(&exporter, merge->quant, expected_bytes(&exporter.config), err) &&
        check_base(&exporter, merge, err) && write_model(&exporter, adapter, merge, err);
    nb_adapter_free(adapter);
    nb_exporter_close(&exporter);
    return ok;
}
