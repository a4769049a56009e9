/* The first layer's input, from the tokens. These only enqueue work, and overwrite memory->n. */
#pragma once

#include "engine/model/job_cases.h"
#include "engine/model/pass.h"

void nb_embedding_forward(const nb_pass *p);
/* Adds to the trained rows' gradient, given one term d of that of the first layer's input. */
void nb_embedding_backward(const nb_pass *p, nb_tensor d);

void nb_embedding_add_cases(nb_job_cases *cases);
