/* The table's convolution and gated delta rule. kernels.h says what each does. */
#pragma once

#include "kernels/cuda/runtime/stream.cuh"

namespace nb
{

/* A stream must not be opened for heads that fail this. Zeros pass. */
bool check_delta_heads(nb_delta_heads heads, nb_error *err);

void convolve(nb_stream *s, nb_tensor y, nb_tensor x, const nb_convolution *convolution);
void convolve_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                       const nb_convolution *convolution);
void delta_rule(nb_stream *s, nb_tensor o, nb_tensor qkv, nb_tensor gates,
                const nb_delta_rule *rule);
void delta_rule_backward(nb_stream *s, nb_tensor dqkv, nb_tensor d_gates, nb_tensor d_o,
                         nb_tensor qkv, nb_tensor gates, const nb_delta_rule *rule);

} // namespace nb
