/* The entries of the CPU table, and the scratch memory that they need. */
#pragma once

#include "kernels/cpu/stream.h"

/* rowwise.c */
nb_scratch_need nb_rowwise_need(const nb_routines *routines, const nb_kernel_limits *limits);
void nb_cpu_copy(nb_stream *s, nb_tensor y, nb_tensor x);
void nb_cpu_embed(nb_stream *s, nb_tensor y, const nb_weight *table, nb_tensor tokens);
void nb_cpu_scale(nb_stream *s, nb_tensor x, float factor);
void nb_cpu_scale_rows(nb_stream *s, nb_tensor x, nb_tensor weights);
void nb_cpu_add(nb_stream *s, nb_tensor y, nb_tensor x);
void nb_cpu_unzip_heads(nb_stream *s, nb_tensor x, int32_t head_size);
void nb_cpu_zip_heads(nb_stream *s, nb_tensor x, int32_t head_size);
void nb_cpu_rms_norm(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual, const nb_weight *w,
                     float eps);
void nb_cpu_rms_norm_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                              nb_tensor residual, const nb_weight *w, float eps);
void nb_cpu_rope(nb_stream *s, nb_tensor y, nb_tensor x, const nb_rope *rope);
void nb_cpu_rope_backward(nb_stream *s, nb_tensor gradient, nb_tensor x, const nb_rope *rope);
void nb_cpu_glu(nb_stream *s, nb_tensor y, nb_tensor gate, nb_tensor up, nb_activation activation);
void nb_cpu_glu_backward(nb_stream *s, nb_tensor d_gate, nb_tensor d_up, nb_tensor dy,
                         nb_tensor gate, nb_tensor up, nb_activation activation);
void nb_cpu_accumulate(nb_stream *s, nb_tensor sum, nb_tensor fault, nb_tensor gradient,
                       float limit);

/* linear.c */
nb_scratch_need nb_linear_need(const nb_routines *routines, const nb_kernel_limits *limits);
void nb_cpu_linear(nb_stream *s, nb_tensor y, nb_tensor u, nb_tensor x, nb_tensor residual,
                   const nb_linear *linear, const nb_dropout *dropout);
void nb_cpu_linear_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x, nb_tensor u,
                            const nb_linear *linear, const nb_dropout *dropout);

/* multiply.c */
nb_scratch_need nb_multiply_need(const nb_routines *routines, const nb_kernel_limits *limits);
void nb_cpu_multiply(nb_stream *s, nb_tensor y, bool adds, nb_operand a, nb_operand b);

/* gather.c */
void nb_cpu_gather_rows_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor rows);

/* pieces.c */
void nb_cpu_add_to_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor rows);
void nb_cpu_drop(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual,
                 const nb_dropout *dropout, uint32_t site, bool the_rest);
void nb_cpu_dora_scales(nb_stream *s, const nb_linear_part *part, nb_tensor products, float factor);
void nb_cpu_dora(nb_stream *s, nb_tensor y, nb_tensor z, nb_tensor residual,
                 const nb_linear_part *part, bool has_rest);
void nb_cpu_dora_backward(nb_stream *s, nb_tensor dz, nb_tensor d_rest, nb_tensor dy, nb_tensor z,
                          const nb_dora *dora);

/* attention.c */
nb_scratch_need nb_attention_need(const nb_routines *routines, const nb_kernel_limits *limits);
void nb_cpu_attention(nb_stream *s, nb_tensor o, nb_tensor log_sums, nb_tensor q, nb_tensor k,
                      nb_tensor v, const nb_attention *attention);
void nb_cpu_attend_to_caches(nb_stream *s, nb_tensor o, nb_tensor q, nb_tensor k, nb_tensor v,
                             const nb_key_ranges *ranges, const nb_attention *attention);
void nb_cpu_attention_backward(nb_stream *s, nb_tensor dq, nb_tensor dk, nb_tensor dv,
                               nb_tensor d_o, nb_tensor o, nb_tensor log_sums, nb_tensor q,
                               nb_tensor k, nb_tensor v, const nb_attention *attention);

/* head_loss.c */
nb_scratch_need nb_head_loss_need(const nb_routines *routines, const nb_kernel_limits *limits);
void nb_cpu_head_loss(nb_stream *s, nb_tensor losses, nb_tensor dx, nb_tensor x,
                      const nb_weight *head, nb_tensor labels, float scale, float cap);
void nb_cpu_cross_entropy(nb_stream *s, nb_tensor losses, nb_tensor d_logits, nb_tensor logits,
                          int64_t vocab_size, nb_tensor labels, nb_tensor weights, float scale,
                          float cap);

/* sample.c */
nb_scratch_need nb_sample_need(const nb_kernel_limits *limits);
void nb_cpu_sample(nb_stream *s, nb_tensor tokens, nb_tensor logits, int64_t vocab_size,
                   nb_tensor uniforms, const nb_sampler *sampler);
