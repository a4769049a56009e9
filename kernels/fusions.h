/* The runs of operations that nb_fusions describes: fused where the back end can, and else one
 * operation after another. */
#pragma once

#include "kernels/kernels.h"

void nb_norm_linear_forward(const nb_kernels *op, nb_stream *s, const nb_norm_linear *t);
void nb_glu_linear_forward(const nb_kernels *op, nb_stream *s, const nb_glu_linear *t);
void nb_mlp_forward(const nb_kernels *op, nb_stream *s, const nb_norm_linear *gate_up,
                    const nb_glu_linear *down);
void nb_rope_attention_forward(const nb_kernels *op, nb_stream *s, const nb_rope_attention *t);

/* dx may be absent, which leaves only the adapter's gradients. */
void nb_norm_linear_backward(const nb_kernels *op, nb_stream *s, nb_tensor dx, nb_tensor dn,
                             nb_tensor dy, const nb_norm_linear *t);
void nb_glu_linear_backward(const nb_kernels *op, nb_stream *s, nb_tensor dm, nb_tensor dy,
                            const nb_glu_linear *t);
void nb_rope_attention_backward(const nb_kernels *op, nb_stream *s, nb_tensor dx, nb_tensor dv,
                                nb_tensor d_o, const nb_rope_attention *t);
