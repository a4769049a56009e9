/* W + scale * B A for each adapted weight, with DoRA's lengths and the trained tokens' rows, and
 * every other weight as it is. */
#include <stdlib.h>

#include "base/choice.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/wording.h"
#include "model/adapter/from_base.h"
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
    if (config->stored.has_mxfp4_experts && quant != NB_QUANT_NONE)
        return quant == NB_QUANT_NF4 ? "the base's MXFP4 experts, and its other weights quantized "
                                       "to NF4 and dequantized"
                                     : "the base's MXFP4 experts, and its other weights quantized "
                                       "to FP8 and dequantized";
    return quant == NB_QUANT_NF4   ? "the base's weights, quantized to NF4 and dequantized"
           : quant == NB_QUANT_FP8 ? "the base's weights, quantized to FP8 and dequantized"
                                   : "the base's original weights";
}

/* MXFP4 cannot hold a sum, but what the adapter does not touch can stay four times smaller. */
static bool keeps_mxfp4(const nb_model_config *config, const nb_adapter *adapter)
{
    return config->stored.has_mxfp4_experts && !nb_lora_adapts_experts(&adapter->lora);
}

/* Trained rows that the two share leave them equal, and nothing else does. */
static bool unties(const nb_model_config *config, const nb_lora *lora)
{
    bool changes_tables = lora->embedding_tokens.count > 0 || nb_lora_changes_head(lora, config);
    return changes_tables && (nb_lora_adapts_head(lora) || !nb_lora_shares_rows(lora, config));
}

static size_t expected_bytes(const nb_model_config *config, const nb_adapter *adapter)
{
    size_t size_bytes = 0;
    for (int32_t index = 0; index < nb_shard_count(config); index++) {
        nb_slot slots[NB_MAX_SHARD_WEIGHTS];
        for (int i = 0, count = nb_shard_slots(slots, config, index); i < count; i++) {
            size_t value_count = (size_t)slots[i].rows * slots[i].cols;
            if (nb_slot_is_stack(&slots[i]) && keeps_mxfp4(config, adapter))
                size_bytes += value_count / 2 + value_count / NB_MXFP4_BLOCK_VALUES;
            else if (slots[i].role != NB_ROLE_HEAD || !config->tied_embeddings ||
                     unties(config, &adapter->lora))
                size_bytes += value_count * sizeof(uint16_t);
        }
    }
    return size_bytes;
}

static nb_weight_format merged_format(const nb_exporter *exporter)
{
    return nb_exporter_float_format(exporter) == NB_WEIGHT_F16 ? NB_WEIGHT_F16 : NB_WEIGHT_BF16;
}

typedef struct {
    const nb_adapter *adapter;
    const char *folder;
    nb_survival *survival;
} merging;

static bool is_table(const nb_slot *slot)
{
    return slot->role == NB_ROLE_EMBEDDING || slot->role == NB_ROLE_HEAD;
}

/* With the rows by which the adapter makes the vocabulary grow. */
static nb_slot merged_slot(const nb_exporter *exporter, const nb_slot *slot, const merging *job)
{
    nb_slot merged = *slot;
    if (is_table(slot)) {
        merged.rows = (uint32_t)nb_lora_vocab_size(&job->adapter->lora, &exporter->config);
        merged.shape = nb_matrix_shape(merged.rows, merged.cols);
        merged.module = slot->role == NB_ROLE_HEAD ? NB_LM_HEAD : NB_EMBED_TOKENS;
    }
    return merged;
}

static void declare_weight(nb_exporter *exporter, const nb_slot *slot, const void *context)
{
    const nb_slot merged = merged_slot(exporter, slot, context);
    nb_dense_declare(exporter->files, &merged, merged_format(exporter));
}

/* NULL if the adapter has no such tensor. */
static const float *find_values(const nb_adapter *adapter, int32_t stage, nb_module_id module,
                                nb_parameter_role role)
{
    const nb_parameter *p = nb_find_parameter(&adapter->parameters, stage, module, role);
    return p ? adapter->values + p->offset : NULL;
}

/* The `rows` of a table's update. The caller frees the array. */
static const float **list_trained_rows(const nb_adapter *adapter, const nb_model_config *config,
                                       const nb_slot *slot)
{
    const nb_lora *lora = &adapter->lora;
    bool is_own_head = slot->module == NB_LM_HEAD && !nb_lora_shares_rows(lora, config);
    const nb_trained_tokens *tokens = is_own_head ? &lora->head_tokens : &lora->embedding_tokens;
    const float *values =
        is_own_head ? find_values(adapter, slot->stage, NB_LM_HEAD, NB_TOKEN_ROWS)
                    : find_values(adapter, NB_EMBEDDING_STAGE, NB_EMBED_TOKENS, NB_TOKEN_ROWS);
    const float **rows = nb_alloc(slot->rows, sizeof *rows);
    for (int32_t i = 0; i < tokens->count; i++)
        rows[tokens->ids[i]] = values + (size_t)i * slot->cols;
    return rows;
}

static bool write_weight(nb_exporter *exporter, const nb_slot *of_base, const nb_weight *weight,
                         const void *context, nb_error *err)
{
    const merging *job = context;
    const nb_adapter *adapter = job->adapter;
    const nb_slot slot = merged_slot(exporter, of_base, job);
    if (is_table(&slot) && !nb_peft_check_copy(job->folder, &adapter->lora, &exporter->config,
                                               slot.module, weight, err))
        return false;
    const float **rows =
        is_table(&slot) ? list_trained_rows(adapter, &exporter->config, &slot) : NULL;
    const nb_weight_update update = {
        .rows = rows,
        .a = find_values(adapter, slot.stage, slot.module, NB_LORA_A),
        .b = find_values(adapter, slot.stage, slot.module, NB_LORA_B),
        .rank = adapter->lora.rank,
        .scale = nb_lora_scale(&adapter->lora),
        .magnitudes = find_values(adapter, slot.stage, slot.module, NB_DORA_MAGNITUDES),
        .survival = job->survival,
    };
    bool ok =
        nb_dense_write(exporter->files, &slot, merged_format(exporter), weight,
                       update.a || rows ? &update : NULL, exporter->options.thread_count, err);
    free(rows);
    return ok;
}

static void warn_of_rounding(nb_survival survival, nb_weight_format format)
{
    const double least_share = 0.9;
    if (survival.kept < least_share * survival.wanted)
        nb_warn("the adapter's changes are so small that only %.0f%% of them outlast rounding to "
                "%s; compare the losses with `nibble eval`, or serve the adapter beside its base",
                100 * survival.kept / survival.wanted, nb_torch_dtype(format));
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

static void describe_tables(nb_exporter *exporter, const nb_lora *lora)
{
    const nb_model_config *config = &exporter->config;
    if (nb_lora_vocab_size(lora, config) > config->vocab_size)
        set_text_option(exporter, "vocab_size", json_integer(nb_lora_vocab_size(lora, config)));
    if (!unties(config, lora) || !(config->tied_embeddings || config->stored.is_tie_disputed))
        return;
    nb_log(
        "the adapter changes the head and the embedding differently, so they are no longer tied");
    set_text_option(exporter, "tie_word_embeddings", json_false());
    nb_exporter_set_option(exporter, "tie_word_embeddings", json_false());
}

static bool write_model(nb_exporter *exporter, const nb_adapter *adapter,
                        const nb_merge_options *merge, nb_error *err)
{
    nb_quant quant = nb_quant_in_effect(&exporter->config, merge->quant);
    const char *base = describe_base(&exporter->config, quant);
    nb_log("adding the adapter to %s", base);
    const nb_lora *lora = &adapter->lora;
    nb_survival survival = {0};
    nb_weight_format format = merged_format(exporter);
    nb_weight_writer writer = {.float_format = format,
                               .leaves_experts = keeps_mxfp4(&exporter->config, adapter),
                               .changes_embedding = lora->embedding_tokens.count > 0,
                               .changes_head = nb_lora_changes_head(lora, &exporter->config),
                               .unties = unties(&exporter->config, lora),
                               .declare = declare_weight,
                               .write = write_weight,
                               .context = &(merging){adapter, merge->adapter, &survival}};
    if (exporter->config.stored.has_mxfp4_experts && !writer.leaves_experts)
        nb_log("MXFP4 cannot hold the adapted experts, so they are written in %s",
               nb_torch_dtype(format));
    if (!nb_exporter_write_weights(exporter, &writer, err))
        return false;

    warn_of_rounding(survival, format);
    describe_tables(exporter, lora);
    if (!writer.leaves_experts)
        nb_exporter_set_option(exporter, "quantization_config", NULL);
    nb_exporter_set_option(exporter, "compression_config", NULL);
    char *summary =
        nb_format("A %s adapter of rank %d, added by `nibble merge` to %s. The sums "
                  "are rounded to %s.",
                  lora->use_dora ? "DoRA" : "LoRA", lora->rank, base, nb_torch_dtype(format));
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
    bool ok = adapter && nb_exporter_stage(&exporter, err) &&
              (!merge->amend || merge->amend(merge->context, nb_staging_folder(exporter.staging),
                                             exporter.config_json, err)) &&
              nb_exporter_open_base(&exporter, merge->quant,
                                    expected_bytes(&exporter.config, adapter), err) &&
              check_base(&exporter, merge, err) &&
              nb_lora_check_tie(&adapter->lora, &exporter.config,
                                !nb_exporter_stores_head(&exporter), err) &&
              write_model(&exporter, adapter, merge, err);
    nb_adapter_free(adapter);
    nb_exporter_close(&exporter);
    return ok;
}
