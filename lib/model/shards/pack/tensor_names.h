/* Finds a weight's tensors under the names that its family is published or saved with. */
#pragma once

#include "model/shards/pack/plan.h"

/* Sets the weight's tensor, or for separate experts its parts, and gives each slot the name that
 * was found. A tensor that is missing stays NULL. `experts` is the model's, or NULL. */
void nb_take_tensors(nb_weight_plan *weight, const nb_model_plan *plan,
                     const nb_experts_kind *experts);
