#include "model/shards/pack/records.h"

/* That of transformers' FineGrainedFP8Config. */
static const nb_fp8_block own_block = {128, 128};

static nb_weight_record record_for(const nb_slot *slot, nb_weight_format format)
{
    return (nb_weight_record){.format = format, .rows = slot->rows, .cols = slot->cols};
}

static int32_t fit(int32_t block_size, uint32_t size)
{
    return block_size == 0 ? (int32_t)size : NB_MIN(block_size, (int32_t)size);
}

nb_weight_record nb_fp8_record(const nb_slot *slot, nb_fp8_block block)
{
    nb_weight_record record = record_for(slot, NB_WEIGHT_FP8);
    record.block = (nb_fp8_block){fit(block.rows, slot->rows), fit(block.cols, slot->cols)};
    return record;
}

static int64_t greatest_common_divisor(int64_t a, int64_t b)
{
    while (b != 0) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

nb_weight_record nb_fp8_stack_record(const nb_slot *slot, int64_t run_rows, nb_fp8_block block)
{
    block.rows = (int32_t)greatest_common_divisor(run_rows, fit(block.rows, (uint32_t)run_rows));
    return nb_fp8_record(slot, block);
}

nb_weight_record nb_mxfp4_record(const nb_slot *slot)
{
    return record_for(slot, NB_WEIGHT_MXFP4);
}

static bool is_skipped(const nb_slot *slot, const nb_model_config *config)
{
    return config->stored.skipped.has[nb_stage_layer(slot->stage)][slot->module];
}

nb_weight_record nb_nf4_record(const nb_slot *slot, bool is_double_quantized)
{
    nb_weight_record record = record_for(slot, NB_WEIGHT_NF4);
    record.is_double_quantized = is_double_quantized;
    return record;
}

nb_weight_record nb_floats_record(const nb_slot *slot, nb_weight_format stored,
                                  const nb_model_config *config, nb_quant quant)
{
    if (slot->is_stored_less_one)
        return record_for(slot, NB_WEIGHT_F32);
    /* What a prequantized model leaves in 16 bits, it leaves so on purpose. But bitsandbytes leaves
     * a stack because it has no form for one. */
    if (nb_slot_is_stack(slot) && config->stored.linear_format == NB_WEIGHT_NF4 &&
        !is_skipped(slot, config))
        return nb_nf4_record(slot, true);
    if (slot->role != NB_ROLE_LINEAR || quant == NB_QUANT_NONE ||
        nb_is_quantized(config->stored.linear_format))
        return record_for(slot, stored);
    return quant == NB_QUANT_FP8 ? nb_fp8_record(slot, own_block) : nb_nf4_record(slot, true);
}

nb_weight_record nb_expected_record(const nb_slot *slot, const nb_model_config *config,
                                    nb_quant quant)
{
    const nb_stored_formats *stored = &config->stored;
    bool is_chosen = slot->role == NB_ROLE_LINEAR
                         ? !is_skipped(slot, config)
                         : slot->role == NB_ROLE_HEAD && stored->packs_head;
    if (is_chosen && nb_slot_is_stack(slot)) {
        if (stored->has_mxfp4_experts)
            return nb_mxfp4_record(slot);
        if (stored->linear_format == NB_WEIGHT_NF4) /* transformers 5 saves them as floats */
            return nb_floats_record(slot, stored->float_format, config, quant);
        if (stored->linear_format == NB_WEIGHT_FP8)
            return nb_fp8_stack_record(slot, slot->rows / nb_separate_count(slot), stored->block);
    }
    if (is_chosen && stored->linear_format == NB_WEIGHT_NF4)
        return nb_nf4_record(slot, stored->is_double_quantized);
    if (is_chosen && stored->linear_format == NB_WEIGHT_FP8)
        return nb_fp8_record(slot, stored->block);
    return nb_floats_record(slot, stored->float_format, config, quant);
}

/* As nb_shard_slots, without a head that config.json ties. */
static int expected_slots(nb_slot slots[NB_MAX_SHARD_WEIGHTS], const nb_model_config *config,
                          int32_t index)
{
    int count = nb_shard_slots(slots, config, index);
    return count - (config->tied_embeddings && slots[count - 1].role == NB_ROLE_HEAD);
}

typedef nb_weight_record record_choice(const nb_slot *slot, const nb_model_config *config,
                                       nb_quant quant);

static size_t shard_bytes(record_choice *choose, const nb_model_config *config, nb_quant quant,
                          int32_t index)
{
    nb_slot slots[NB_MAX_SHARD_WEIGHTS];
    nb_weight_record records[NB_MAX_SHARD_WEIGHTS] = {0};
    nb_weight_offsets offsets[NB_MAX_SHARD_WEIGHTS];
    int count = expected_slots(slots, config, index);
    for (int i = 0; i < count; i++)
        records[i] = choose(&slots[i], config, quant);
    return nb_shard_lay_out(offsets, records, count);
}

size_t nb_expected_shard_bytes(const nb_model_config *config, nb_quant quant, int32_t index)
{
    return shard_bytes(nb_expected_record, config, quant, index);
}

/* The experts of a bitsandbytes checkpoint are packed only after the download. */
static nb_weight_record downloaded_record(const nb_slot *slot, const nb_model_config *config,
                                          nb_quant quant)
{
    if (nb_slot_is_stack(slot) && config->stored.linear_format == NB_WEIGHT_NF4)
        return record_for(slot, config->stored.float_format);
    return nb_expected_record(slot, config, quant);
}

size_t nb_expected_download_bytes(const nb_model_config *config)
{
    size_t size_bytes = 0;
    for (int32_t index = 0; index < nb_shard_count(config); index++)
        size_bytes += shard_bytes(downloaded_record, config, NB_QUANT_NONE, index);
    return size_bytes;
}
