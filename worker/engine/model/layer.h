/* One layer, as its branches on the residual stream. These functions only enqueue work. */
#pragma once

#include "engine/model/job_cases.h"
#include "engine/model/pass.h"

/* From the layer's input to the next layer's, or to memory->output with the narrowed pass's rows.
 */
void nb_layer_forward(const nb_pass *p, int32_t layer);
/* In place: turns memory->d_stream, the gradient of the layer's output, into that of its input if
 * `needs_input`. Leaves the gradient of its adapter in its stage's memory. */
void nb_layer_backward(const nb_pass *p, int32_t layer, bool needs_input);

/* Of forward and backward through its frozen weights, in examples of this length. */
double nb_layer_flops_per_token(const nb_model_config *config, int32_t layer, double length);
void nb_layer_add_cases(nb_job_cases *cases, int32_t layer);
