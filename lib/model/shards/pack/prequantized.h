/* Weights that a checkpoint stores in bitsandbytes' NF4, in FP8 or in MXFP4. Their codes are copied
 * as bytes, whatever type the file calls them, and never quantized again. */
#pragma once

#include "model/shards/pack/plan.h"

/* What follows a stack's name in those of its two tensors. */
#define NB_MXFP4_CODES "_blocks"
#define NB_MXFP4_SCALES "_scales"

/* If the weight's tensor is quantized, takes and checks the tensors that scale it and completes the
 * plan. Otherwise does nothing. */
bool nb_plan_prequantized(nb_weight_plan *weight, nb_tensor_files *checkpoint,
                          const nb_model_config *config, nb_error *err);
/* The same for a tensor that no slot calls for, such as a tower's, whose shape is then its own. It
 * makes the plan, whose source_format stays NB_WEIGHT_ABSENT unless the tensor is quantized. */
bool nb_plan_other_prequantized(nb_weight_plan *weight, const nb_stored_tensor *tensor,
                                nb_tensor_files *checkpoint, const nb_model_config *config,
                                nb_error *err);
/* Completes the plan of a stack whose parts are planned, and all quantized alike. */
bool nb_plan_prequantized_stack(nb_weight_plan *stack, nb_error *err);
/* Whether a tensor is one of those that scale these codes. */
bool nb_scales_weight(const nb_stored_tensor *tensor, const nb_stored_tensor *codes);
/* Whether a tensor of an FP8 checkpoint serves only to quantize activations, as nibble never does.
 */
bool nb_scales_activations(const char *tensor_name);

/* Fills the weight's arrays in `bytes`, but for its codes. Refuses a scale that is not finite. */
bool nb_copy_prequantized_scales(uint8_t *bytes, const nb_weight_offsets *at,
                                 const nb_weight_plan *weight, nb_error *err);
/* Refuses a NaN among the weight's codes[count], which start at value `first`. */
bool nb_check_codes(const uint8_t *codes, const nb_weight_plan *weight, int64_t first,
                    int64_t count, nb_error *err);
/* All the values of a weight that is one plain matrix. The caller frees them. */
float *nb_decode_prequantized(const nb_weight_plan *weight, nb_error *err);
