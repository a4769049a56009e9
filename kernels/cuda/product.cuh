/* Matrix products, by cuBLAS. */
#pragma once

#include "kernels/cuda/stream.cuh"

namespace nb
{

/* A bf16 factor, as it is stored or transposed. */
struct factor {
    nb_tensor stored;
    bool is_transposed = false;
};

inline factor transposed(nb_tensor stored)
{
    return {stored, true};
}

enum class output { replace, add };

/* c = scale * a b, or c += that. Sums are made in fp32; c is bf16 or fp32. */
void multiply(nb_stream *s, nb_tensor c, output mode, factor a, factor b, float scale = 1);

} // namespace nb
