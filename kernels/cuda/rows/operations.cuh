/* The table's entries that work along rows. kernels.h says what each does. */
#pragma once

#include "kernels/cuda/runtime/stream.cuh"

namespace nb
{

/* moves.cu */
void zero(nb_stream *s, nb_tensor t);
void copy(nb_stream *s, nb_tensor y, nb_tensor x);
void gather_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor rows);
void gather_rows_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor rows);
void scatter_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor rows);
void move_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor y_rows, nb_tensor x_rows);

/* sample.cu */
void sample(nb_stream *s, nb_tensor tokens, nb_tensor logits, int64_t vocab_size,
            nb_tensor uniforms, const nb_sampler *sampler);

/* elementwise.cu */
void scale(nb_stream *s, nb_tensor x, float factor);
void scale_rows(nb_stream *s, nb_tensor x, nb_tensor weights);
void add(nb_stream *s, nb_tensor y, nb_tensor x);

/* indexed.cu */
void add_to_rows(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor rows);
void swap_cols(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor cols);

/* dora.cu */
void drop(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual, const nb_dropout *dropout,
          uint32_t site, bool the_rest);
void dora(nb_stream *s, nb_tensor y, nb_tensor z, nb_tensor residual, const nb_linear_part *part,
          bool has_rest);
void dora_backward(nb_stream *s, nb_tensor dz, nb_tensor d_rest, nb_tensor dy, nb_tensor z,
                   const nb_dora *dora);

/* zip.cu */
void unzip_heads(nb_stream *s, nb_tensor x, int32_t head_size);
void zip_heads(nb_stream *s, nb_tensor x, int32_t head_size);

/* rms_norm.cu */
void rms_norm(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual, const nb_weight *w,
              float eps);
void rms_norm_backward(nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x, nb_tensor residual,
                       const nb_weight *w, float eps);
/* The same, and y = the norm of x unless y is absent. */
void rms_norm_both_ways(nb_stream *s, nb_tensor dx, nb_tensor y, nb_tensor dy, nb_tensor x,
                        nb_tensor residual, const nb_weight *w, float eps);

/* rope.cu */
void rope(nb_stream *s, nb_tensor y, nb_tensor x, const nb_rope *rope);
void rope_backward(nb_stream *s, nb_tensor gradient, nb_tensor x, const nb_rope *rope);

/* glu.cu */
void glu(nb_stream *s, nb_tensor y, nb_tensor gate, nb_tensor up, nb_activation activation);
void glu_backward(nb_stream *s, nb_tensor d_gate, nb_tensor d_up, nb_tensor dy, nb_tensor gate,
                  nb_tensor up, nb_activation activation);

/* accumulate.cu */
void accumulate(nb_stream *s, nb_tensor sum, nb_tensor fault, nb_tensor gradient, float limit);

} // namespace nb
