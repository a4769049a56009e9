#include "model/export/merger.h"

#include "base/log.h"
#include "base/memory.h"
#include "model/adapter/from_base.h"
#include "model/adapter/peft.h"
#include "model/shards/digest.h"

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

bool nb_merger_open(nb_merger *merger, const nb_export_options *options,
                    const nb_merge_options *merge, nb_error *err)
{
    *merger = (nb_merger){.options = merge};
    if (!nb_exporter_open(&merger->exporter, options, err))
        return false;
    raise_special_tokens(merger->exporter.config_json);
    merger->adapter = nb_peft_read(merge->adapter, &merger->exporter.config, err);
    return merger->adapter != NULL;
}

bool nb_merger_stage(nb_merger *merger, nb_error *err)
{
    const nb_merge_options *merge = merger->options;
    nb_exporter *exporter = &merger->exporter;
    return nb_exporter_stage(exporter, err) &&
           (!merge->amend || merge->amend(merge->context, nb_staging_folder(exporter->staging),
                                          exporter->config_json, err));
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

bool nb_merger_open_base(nb_merger *merger, size_t output_bytes, nb_error *err)
{
    nb_exporter *exporter = &merger->exporter;
    if (!nb_exporter_open_base(exporter, merger->options->quant, output_bytes, err) ||
        !check_base(exporter, merger->options, err) ||
        !nb_lora_check_tie(&merger->adapter->lora, &exporter->config,
                           !nb_exporter_stores_head(exporter), err))
        return false;
    nb_log("adding the adapter to %s", nb_merger_describe_base(merger));
    return true;
}

void nb_merger_close(nb_merger *merger)
{
    nb_adapter_free(merger->adapter);
    nb_exporter_close(&merger->exporter);
}

const char *nb_merger_describe_base(const nb_merger *merger)
{
    const nb_model_config *config = &merger->exporter.config;
    nb_quant quant = nb_quant_in_effect(config, merger->options->quant);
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

/* Trained rows that the two share leave them equal, and nothing else does. */
bool nb_merger_unties(const nb_merger *merger)
{
    const nb_model_config *config = &merger->exporter.config;
    const nb_lora *lora = &merger->adapter->lora;
    bool changes_tables = lora->embedding_tokens.count > 0 || nb_lora_changes_head(lora, config);
    return changes_tables && (nb_lora_adapts_head(lora) || !nb_lora_shares_rows(lora, config));
}

bool nb_merger_changes_table(const nb_merger *merger, const nb_slot *slot)
{
    const nb_lora *lora = &merger->adapter->lora;
    if (slot->role == NB_ROLE_EMBEDDING)
        return lora->embedding_tokens.count > 0;
    return slot->role == NB_ROLE_HEAD && nb_lora_changes_head(lora, &merger->exporter.config);
}

nb_slot nb_merger_slot(const nb_merger *merger, const nb_slot *of_base)
{
    nb_slot slot = *of_base;
    if (nb_slot_is_table(&slot)) {
        slot.rows = (uint32_t)nb_lora_vocab_size(&merger->adapter->lora, &merger->exporter.config);
        slot.shape = nb_matrix_shape(slot.rows, slot.cols);
        slot.module = slot.role == NB_ROLE_HEAD ? NB_LM_HEAD : NB_EMBED_TOKENS;
    }
    return slot;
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

bool nb_merger_find_update(nb_weight_update *update, nb_merger *merger, const nb_slot *slot,
                           const nb_weight *weight, nb_error *err)
{
    const nb_adapter *adapter = merger->adapter;
    const nb_model_config *config = &merger->exporter.config;
    const nb_lora *lora = &adapter->lora;
    *update = (nb_weight_update){
        .rank = lora->rank, .scale = nb_lora_scale(lora), .survival = &merger->survival};
    if (nb_merger_changes_table(merger, slot)) {
        if (!nb_peft_check_copy(merger->options->adapter, lora, config, slot->module, weight, err))
            return false;
        update->rows = list_trained_rows(adapter, config, slot);
    } else if (slot->role != NB_ROLE_LINEAR) {
        return true;
    }
    update->a = find_values(adapter, slot->stage, slot->module, NB_LORA_A);
    update->b = find_values(adapter, slot->stage, slot->module, NB_LORA_B);
    update->magnitudes = find_values(adapter, slot->stage, slot->module, NB_DORA_MAGNITUDES);
    return true;
}

void nb_merger_warn_of_rounding(const nb_merger *merger, nb_rounding rounding)
{
    const nb_survival survival = merger->survival;
    const double least_share = 0.9;
    if (survival.kept < least_share * survival.wanted)
        nb_warn("the adapter's changes are so small that only %.0f%% of them outlast rounding to "
                "%s; compare the losses with `nibble eval`, or serve the adapter beside its base",
                100 * survival.kept / survival.wanted, nb_rounding_name(rounding));
}
