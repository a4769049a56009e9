/* The plain table's convolution and gated delta rule. */
#pragma once

#include "kernels/kernels.h"

size_t nb_plain_delta_scratch_bytes(const nb_kernel_limits *limits);
void nb_plain_convolve(nb_stream *s, nb_tensor y, nb_tensor x, const nb_convolution *convolution);
void nb_plain_convolve_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                                const nb_convolution *convolution);
void nb_plain_delta_rule(nb_stream *s, nb_tensor o, nb_tensor qkv, nb_tensor gates,
                         const nb_delta_rule *rule);
void nb_plain_delta_rule_backward(nb_stream *s, nb_tensor dqkv, nb_tensor d_gates, nb_tensor d_o,
                                  nb_tensor qkv, nb_tensor gates, const nb_delta_rule *rule);
