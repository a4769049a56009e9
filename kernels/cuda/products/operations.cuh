/* The table's entries that read or multiply by weights. kernels.h says what each does. */
#pragma once

#include "kernels/cuda/runtime/stream.cuh"

namespace nb
{

/* peak.cu */
double measure_peak_flops(nb_device *device);

/* weights.cu */
void embed(nb_stream *s, nb_tensor y, const nb_weight *table, nb_tensor tokens);

/* prepared.cu */
void prepare_base(nb_stream *s, const nb_linear *linear);
void prepare_adapter(nb_stream *s, const nb_linear *linear);

/* linear.cu */
void linear(nb_stream *s, nb_tensor y, nb_tensor u, nb_tensor x, nb_tensor residual,
            const nb_linear *linear, const nb_dropout *dropout);
void norm_linear(nb_stream *s, const nb_norm_linear *t);
void glu_linear(nb_stream *s, const nb_glu_linear *t);
void mlp(nb_stream *s, const nb_norm_linear *gate_up, const nb_glu_linear *down);
void linear_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x, nb_tensor u,
                     const nb_linear *linear, const nb_dropout *dropout);
void norm_linear_backward(nb_stream *s, nb_tensor dx, nb_tensor dn, nb_tensor dy,
                          const nb_norm_linear *t);
void glu_linear_backward(nb_stream *s, nb_tensor dm, nb_tensor dy, const nb_glu_linear *t);

/* dora_scales.cu */
void dora_scales(nb_stream *s, const nb_linear_part *part, nb_tensor products, float factor);

/* multiply.cu */
void multiply_tensors(nb_stream *s, nb_tensor y, bool adds, nb_operand a, nb_operand b);

/* head_loss.cu */
void cross_entropy(nb_stream *s, nb_tensor losses, nb_tensor d_logits, nb_tensor logits,
                   int64_t vocab_size, nb_tensor labels, nb_tensor weights, float scale, float cap);
void head_loss(nb_stream *s, nb_tensor losses, nb_tensor dx, nb_tensor x, const nb_weight *head,
               nb_tensor labels, float scale, float cap);

} // namespace nb
