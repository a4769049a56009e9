/* In which format each weight of a shard is packed. */
#pragma once

#include "model/shards/shard.h"
#include "model/shards/shard_format.h"

/* What becomes of the layers' modules, unless the model is prequantized. Experts in MXFP4 and all
 * other weights stay as stored, but for norms that are stored less one. */
typedef enum { NB_QUANT_NF4, NB_QUANT_NONE, NB_QUANT_FP8 } nb_quant;
#define NB_QUANT_NAMES "nf4|none|fp8"

/* A prequantized model's own format, and else `asked`. */
static inline nb_quant nb_quant_in_effect(const nb_model_config *config, nb_quant asked)
{
    nb_weight_format stored = config->stored.linear_format;
    return stored == NB_WEIGHT_NF4 ? NB_QUANT_NF4 : stored == NB_WEIGHT_FP8 ? NB_QUANT_FP8 : asked;
}

nb_weight_record nb_nf4_record(const nb_slot *slot, bool is_double_quantized);
nb_weight_record nb_mxfp4_record(const nb_slot *slot);
/* `block` may exceed the weight, and a size of 0 spans it. */
nb_weight_record nb_fp8_record(const nb_slot *slot, nb_fp8_block block);
/* For a stack whose stored blocks begin anew every `run_rows`. Its own blocks have as many rows as
 * leave each within one of those. */
nb_weight_record nb_fp8_stack_record(const nb_slot *slot, int64_t run_rows, nb_fp8_block block);

/* What becomes of a weight that is stored in F32, BF16 or F16. */
nb_weight_record nb_floats_record(const nb_slot *slot, nb_weight_format stored,
                                  const nb_model_config *config, nb_quant quant);

/* What becomes of a weight that is stored as config.json says. */
nb_weight_record nb_expected_record(const nb_slot *slot, const nb_model_config *config,
                                    nb_quant quant);

/* Sizes from config.json alone. They are exact if it tells the truth about the stored tensors: its
 * dtype (bf16 if it has none), its quantization_config and the tying of the embeddings. It does
 * not tell how a bitsandbytes checkpoint holds its experts, so those are taken to be floats. */

/* Of shard `index`, below nb_shard_count. */
size_t nb_expected_shard_bytes(const nb_model_config *config, nb_quant quant, int32_t index);
/* Of the safetensors files, but for their headers and within rounding. */
size_t nb_expected_download_bytes(const nb_model_config *config);
