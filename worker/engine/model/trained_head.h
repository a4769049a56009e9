/* The head, where the adapter changes it. These functions only enqueue work. */
#pragma once

#include "engine/model/job_cases.h"
#include "engine/model/pass.h"

/* Fills memory->head.logits, for x[n, D]. `first` counts the predictions before these. */
void nb_trained_head_forward(const nb_pass *p, nb_tensor x, int64_t first);
/* After that: dx = the gradient of x, given memory->head.d_logits, which it leaves undefined. Adds
 * to the gradients of the head's adapter and of any rows that it shares with the embedding. */
void nb_trained_head_backward(const nb_pass *p, nb_tensor dx, nb_tensor x, int64_t first);

void nb_trained_head_add_cases(nb_job_cases *cases);
