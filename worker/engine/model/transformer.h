/* The model from its tokens to the final norm, written once against kernels.h. loss.h goes on from
 * there. These functions only enqueue work. */
#pragma once

#include "engine/model/job_cases.h"
#include "engine/model/pass.h"

/* Leaves the head's input in memory->n, a row for each prediction. */
void nb_transformer_forward(const nb_pass *p);
/* After nb_head_loss: adds the adapter's gradient to memory->sum, last stage first. A value that is
 * not below `gradient_limit` sets memory->fault. */
void nb_transformer_backward(const nb_pass *p, float gradient_limit);

/* For generating. The first needs no micro-batch, and the second must follow each forward pass. */
void nb_transformer_copy_text(const nb_pass *p, nb_text_copy copy);
void nb_transformer_trim_texts(const nb_pass *p);

/* For a table with a preparation: its two steps for one layer. They need no micro-batch, and only
 * the first needs the layer's weights to be in place. */
void nb_transformer_prepare_base(const nb_pass *p, int32_t layer);
void nb_transformer_prepare_adapter(const nb_pass *p, int32_t layer);

/* Once a stage's adapter has changed, and with its weights in place: makes DoRA's scales again. */
void nb_transformer_refresh_dora(const nb_pass *p, int32_t stage);

/* For what it computes outside the layers. */
void nb_transformer_add_cases(nb_job_cases *cases);
