/* The base's product for the few rows of sampling, which reads the weights as they are packed. */
#pragma once

#include "kernels/cuda/products/weights.cuh"

namespace nb
{

bool suits_few_rows(const nb_stream *s, nb_tensor x, const weight_stack &stack);
/* y = scale * x stack^T. y may be fp32, of any width. */
void multiply_few_rows(nb_stream *s, arena scratch, nb_tensor y, nb_tensor x,
                       const weight_stack &stack, float scale);

} // namespace nb
