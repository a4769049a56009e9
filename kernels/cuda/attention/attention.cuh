/* The table's attention entries; kernels/kernels.h says what they compute.
 *
 * Tensors are bf16, but for log_sums, and their rows start on 16-byte boundaries. */
#pragma once

#include <type_traits>

#include "kernels/cuda/contracts.cuh"

/* Calls run(d), where d() is head_size as a constant, or fails if it has no kernels. */
template <class Run> bool nb_cuda_with_head_size(int32_t head_size, nb_error *err, Run run)
{
    if (head_size == 64)
        run(std::integral_constant<int, 64>());
    else if (head_size == 96)
        run(std::integral_constant<int, 96>());
    else if (head_size == 128)
        run(std::integral_constant<int, 128>());
    else if (head_size == 256)
        run(std::integral_constant<int, 256>());
    else if (head_size == 512)
        run(std::integral_constant<int, 512>());
    else
        return nb_fail(err,
                       "the model's head size is %d, but on a GPU it must be 64, 96, 128, 256 or "
                       "512; use --device cpu",
                       head_size);
    return true;
}

inline bool nb_cuda_check_head_size(int32_t head_size, nb_error *err)
{
    return nb_cuda_with_head_size(head_size, err, [](auto) {});
}

void nb_cuda_attention(nb_stream *s, nb_tensor o, nb_tensor log_sums, nb_tensor q, nb_tensor k,
                       nb_tensor v, const nb_attention *attention);
void nb_cuda_attend_to_caches(nb_stream *s, nb_tensor o, nb_tensor q, nb_tensor k, nb_tensor v,
                              const nb_key_ranges *ranges, const nb_attention *attention);
void nb_cuda_rope_attention(nb_stream *s, const nb_rope_attention *t);
void nb_cuda_attention_backward(nb_stream *s, nb_tensor dq, nb_tensor dk, nb_tensor dv,
                                nb_tensor d_o, nb_tensor o, nb_tensor log_sums, nb_tensor q,
                                nb_tensor k, nb_tensor v, const nb_attention *attention);
void nb_cuda_rope_attention_backward(nb_stream *s, nb_tensor dx, nb_tensor dv, nb_tensor d_o,
                                     const nb_rope_attention *t);
