/* A merged model as a folder for transformers. */
#include <stdlib.h>

#include "base/choice.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "model/export/dense.h"
#include "model/export/merger.h"

/* MXFP4 cannot hold a sum, but what the adapter does not touch can stay four times smaller. */
static bool keeps_mxfp4(const nb_merger *merger)
{
    return merger->exporter.config.stored.has_mxfp4_experts &&
           !nb_lora_adapts_experts(&merger->adapter->lora);
}

static size_t expected_bytes(const nb_merger *merger)
{
    const nb_model_config *config = &merger->exporter.config;
    size_t size_bytes = 0;
    for (int32_t index = 0; index < nb_shard_count(config); index++) {
        nb_slot slots[NB_MAX_SHARD_WEIGHTS];
        for (int i = 0, count = nb_shard_slots(slots, config, index); i < count; i++) {
            size_t value_count = (size_t)slots[i].rows * slots[i].cols;
            if (nb_slot_is_stack(&slots[i]) && keeps_mxfp4(merger))
                size_bytes += value_count / 2 + value_count / NB_MXFP4_BLOCK_VALUES;
            else if (slots[i].role != NB_ROLE_HEAD || !config->tied_embeddings ||
                     nb_merger_unties(merger))
                size_bytes += value_count * sizeof(uint16_t);
        }
    }
    return size_bytes;
}

static nb_weight_format merged_format(const nb_exporter *exporter)
{
    return nb_exporter_float_format(exporter) == NB_WEIGHT_F16 ? NB_WEIGHT_F16 : NB_WEIGHT_BF16;
}

static void declare_weight(nb_exporter *exporter, const nb_slot *of_base, void *merger)
{
    const nb_slot slot = nb_merger_slot(merger, of_base);
    nb_dense_declare(exporter->files, &slot, merged_format(exporter));
}

static bool write_weight(nb_exporter *exporter, const nb_slot *of_base, const nb_weight *weight,
                         void *merger, nb_error *err)
{
    const nb_slot slot = nb_merger_slot(merger, of_base);
    nb_weight_update update;
    bool ok = nb_merger_find_update(&update, merger, &slot, weight, err) &&
              nb_dense_write(exporter->files, &slot, merged_format(exporter), weight,
                             update.a || update.rows ? &update : NULL,
                             exporter->options.thread_count, err);
    free((void *)update.rows);
    return ok;
}

/* In the text model's part of config.json, and at its top too if that has the key. */
static void set_text_option(nb_exporter *exporter, const char *key, json_t *value)
{
    json_t *text = nb_json_get(exporter->config_json, "text_config");
    json_object_set(text, key, value);
    if (!text || json_object_get(exporter->config_json, key))
        json_object_set(exporter->config_json, key, value);
    json_decref(value);
}

static void describe_tables(nb_merger *merger)
{
    nb_exporter *exporter = &merger->exporter;
    const nb_lora *lora = &merger->adapter->lora;
    const nb_model_config *config = &exporter->config;
    if (nb_lora_vocab_size(lora, config) > config->vocab_size)
        set_text_option(exporter, "vocab_size", json_integer(nb_lora_vocab_size(lora, config)));
    if (!nb_merger_unties(merger) || !(config->tied_embeddings || config->stored.is_tie_disputed))
        return;
    nb_log(
        "the adapter changes the head and the embedding differently, so they are no longer tied");
    set_text_option(exporter, "tie_word_embeddings", json_false());
    nb_exporter_set_option(exporter, "tie_word_embeddings", json_false());
}

static bool write_model(nb_merger *merger, nb_error *err)
{
    nb_exporter *exporter = &merger->exporter;
    const nb_lora *lora = &merger->adapter->lora;
    nb_weight_format format = merged_format(exporter);
    nb_weight_writer writer = {.float_format = format,
                               .leaves_experts = keeps_mxfp4(merger),
                               .changes_embedding = lora->embedding_tokens.count > 0,
                               .changes_head = nb_lora_changes_head(lora, &exporter->config),
                               .unties = nb_merger_unties(merger),
                               .declare = declare_weight,
                               .write = write_weight,
                               .context = merger};
    if (exporter->config.stored.has_mxfp4_experts && !writer.leaves_experts)
        nb_log("MXFP4 cannot hold the adapted experts, so they are written in %s",
               nb_torch_dtype(format));
    if (!nb_exporter_write_weights(exporter, &writer, err))
        return false;

    nb_merger_warn_of_rounding(merger, nb_rounding_to(format));
    describe_tables(merger);
    if (!writer.leaves_experts)
        nb_exporter_set_option(exporter, "quantization_config", NULL);
    nb_exporter_set_option(exporter, "compression_config", NULL);
    char *summary = nb_format("A %s adapter of rank %d, added by `nibble merge` to %s. The sums "
                              "are rounded to %s.",
                              lora->use_dora ? "DoRA" : "LoRA", lora->rank,
                              nb_merger_describe_base(merger), nb_torch_dtype(format));
    nb_quant quant = nb_quant_in_effect(&exporter->config, merger->options->quant);
    nb_short_text quant_name = nb_choice_name(NB_QUANT_NAMES, (int)quant);
    nb_training_record record = merger->options->record;
    record.merged_onto = quant_name.text;
    json_t *json = nb_training_record_format(&record);
    nb_card card = {.kind = NB_CARD_MERGED, .summary = summary, .record = json};
    bool ok = nb_exporter_finish(exporter, format, card, err);
    json_decref(json);
    free(summary);
    return ok;
}

bool nb_export_merged(const nb_export_options *options, const nb_merge_options *merge,
                      nb_error *err)
{
    nb_merger merger;
    bool ok = nb_merger_open(&merger, options, merge, err) && nb_merger_stage(&merger, err) &&
              nb_merger_open_base(&merger, expected_bytes(&merger), err) &&
              write_model(&merger, err);
    nb_merger_close(&merger);
    return ok;
}
