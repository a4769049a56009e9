/* What the head makes of the final norm's output, memory->n. These only enqueue work. */
#pragma once

#include "engine/model/job_cases.h"
#include "engine/model/pass.h"

/* Fills memory->losses. When training, also leaves in memory->dn the gradient of their weighted sum
 * times `gradient_scale`, and in the stages' memory that of what the adapter has in the head. */
void nb_head_loss(const nb_pass *p, float gradient_scale);

/* For weights that follow from the losses, and a head that is frozen: multiplies each row of
 * memory->dn by that prediction's value in inputs.loss_weights. */
void nb_head_weigh_rows(const nb_pass *p);

/* For generating: draws each prediction's label into inputs.labels, by inputs.uniforms, and fills
 * memory->losses for those. */
void nb_head_draw(const nb_pass *p, const nb_sampling *sampling);

void nb_head_add_cases(nb_job_cases *cases);
