/* Everything that a linear needs of its input, in one pass over it. */
#pragma once

#include "kernels/cuda/products/addends.cuh"
#include "kernels/cuda/products/fp8_rows.cuh"
#include "kernels/cuda/products/prepared.cuh"

namespace nb
{

/* What a linear's x is made from: by a norm, by a GLU, or with neither, from nothing. */
struct origin {
    nb_tensor source;
    const nb_weight *norm;
    float eps;
    nb_activation activation = NB_SILU;
    /* Or NULL: the two addends that gate and up still lack, which are then added in place. They
     * have no residual, and at most one term, without a mask. */
    const addends *pending = nullptr;

    bool is_glu() const
    {
        return source.data && !norm;
    }
    glu_inputs as_glu() const
    {
        const int64_t cols = source.cols / 2;
        return {nb_tensor_cols(source, 0, cols), nb_tensor_cols(source, cols, cols),
                nb_gate_of(activation)};
    }
};

struct linear_input {
    nb_tensor x;        /* [T, I] */
    nb_tensor packed_u; /* [T, R]: dropout(x) A^T */
    nb_tensor u;        /* the same, as the table keeps it */
    fp8_rows fp8_x;     /* or absent; with it, an x that has an origin is left undefined */
};

/* For a linear of low rank. */
void make_input(nb_stream *s, const linear_input &input, const origin &from,
                const prepared_linear &l, const nb_dropout &dropout);

} // namespace nb
