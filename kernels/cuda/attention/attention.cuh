/* The table's attention entries; kernels/kernels.h says what they compute.
 *
 * Tensors are bf16, but for log_sums, and their rows start on 16-byte boundaries. */
#pragma once

#include "kernels/cuda/contracts.cuh"

/* A stream must not be opened for any other head size. */
inline bool nb_cuda_check_head_size(int32_t head_size, nb_error *err)
{
    return head_size == 64 || head_size == 128 ||
           nb_fail(err,
                   "the model's head size is %d, but on a GPU it must be 64 or 128; use "
                   "--device cpu",
                   head_size);
}

void nb_cuda_attention(nb_stream *s, nb_tensor o, nb_tensor log_sums, nb_tensor q, nb_tensor k,
                       nb_tensor v, const nb_attention *attention);
void nb_cuda_rope_attention(nb_stream *s, const nb_rope_attention *t);
void nb_cuda_attention_backward(nb_stream *s, nb_tensor dq, nb_tensor dk, nb_tensor dv,
                                nb_tensor d_o, nb_tensor o, nb_tensor log_sums, nb_tensor q,
                                nb_tensor k, nb_tensor v, const nb_attention *attention);
void nb_cuda_rope_attention_backward(nb_stream *s, nb_tensor dx, nb_tensor dv, nb_tensor d_o,
                                     const nb_rope_attention *t);
