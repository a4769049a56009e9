/* Weights that a checkpoint stores in bitsandbytes' NF4 or in FP8. Their codes are copied as bytes,
 * whatever type the file calls them, and never quantized again. */
#pragma once

#include "model/shards/pack/plan.h"

/* If the weight's tensor is quantized, takes and checks the tensors that scale it and completes the
 * plan. Otherwise does nothing. */
bool nb_plan_prequantized(nb_weight_plan *weight, nb_tensor_files *checkpoint,
                          const nb_model_config *config, nb_error *err);
/* The same for a tensor that no slot calls for, such as a tower's, whose shape is then its own. It
 * makes the plan, whose source_format stays NB_WEIGHT_ABSENT unless the tensor is quantized. */
bool nb_plan_other_prequantized(nb_weight_plan *weight, const nb_stored_tensor *tensor,
                                nb_tensor_files *checkpoint, const nb_model_config *config,
                                nb_error *err);
/* Whether a tensor is one of those that scale these codes. */
bool nb_scales_weight(const nb_stored_tensor *tensor, const nb_stored_tensor *codes);
/* Whether a tensor of an FP8 checkpoint serves only to quantize activations, as nibble never does.
 */
bool nb_scales_activations(const char *tensor_name);

/* Fills the weight's arrays in `bytes`. Refuses a code or a scale that is not finite. */
bool nb_copy_prequantized(uint8_t *bytes, const nb_weight_offsets *at, const nb_weight_plan *weight,
                          nb_error *err);
/* The same without the codes. */
bool nb_copy_prequantized_scales(uint8_t *bytes, const nb_weight_offsets *at,
                                 const nb_weight_plan *weight, nb_error *err);
