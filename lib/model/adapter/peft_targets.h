/* Which modules PEFT adapts and which tokens it trains, given an adapter_config.json. */
#pragma once

#include "base/json.h"
#include "model/adapter/lora.h"

/* Sets the targets as target_modules, exclude_modules, layers_to_transform and
 * target_parameters say. They may be
 * meant for the checkpoint's class, or for the one that gave the adapter's tensors their `prefix`.
 */
bool nb_peft_targets(nb_module_set *targets, const json_t *options, const nb_model_config *config,
                     const char *prefix, nb_error *err);

/* Sets the target_modules, and for experts the target_parameters, that choose these targets and no
 * others. */
void nb_peft_format_targets(json_t *options, const nb_lora *lora, const nb_model_config *config);

/* Sets the trained tokens as trainable_token_indices says, and the reverse. */
bool nb_peft_tokens(nb_lora *lora, const json_t *options, const nb_model_config *config,
                    nb_error *err);
void nb_peft_format_tokens(json_t *options, const nb_lora *lora);
