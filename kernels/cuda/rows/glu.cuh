/* activation(gate) * up and its gradients, for the kernels that make them on their way. */
#pragma once

#include "kernels/cuda/primitives/vector.cuh"
#include "kernels/gate.h"

namespace nb
{

/* The fast division gives 0 once the divisor passes 2^126, which is the right limit. */
__device__ __forceinline__ float sigmoid(float x)
{
    return __fdividef(1, 1 + __expf(-x));
}

__device__ __forceinline__ float8 glu_of(nb_gate function, const float8 &gate, const float8 &up)
{
    float8 ys;
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++) {
        float x = gate[i], open = sigmoid(x * (function.linear + function.cubic * x * x));
        ys[i] = (function.carries_x ? x : 1) * open * up[i];
    }
    return ys;
}

struct glu_inputs {
    nb_tensor gate, up;
    nb_gate function;

    __device__ __forceinline__ float8 output_at(int64_t row, int64_t col) const
    {
        return glu_of(function, load(at<bf16>(gate, row, col)), load(at<bf16>(up, row, col)));
    }
};

/* Where the backward pass writes. It makes y again too, if that is present. */
struct glu_gradients {
    nb_tensor d_gate, d_up, y;

    /* The activation's slope is open (carried' + carried z' (1 - open)), for open = sigmoid(z). */
    __device__ __forceinline__ void store_at(const glu_inputs &in, int64_t row, int64_t col,
                                             const float8 &dys) const
    {
        const nb_gate function = in.function;
        const float carried_slope = function.carries_x ? 1 : 0;
        float8 gate = load(at<bf16>(in.gate, row, col)), up = load(at<bf16>(in.up, row, col));
        float8 ys, d_gates, d_ups;
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++) {
            float x = gate[i], carried = function.carries_x ? x : 1;
            float open = sigmoid(x * (function.linear + function.cubic * x * x));
            float z_slope = function.linear + 3 * function.cubic * x * x;
            ys[i] = carried * open * up[i];
            d_gates[i] = dys[i] * up[i] * open * (carried_slope + carried * z_slope * (1 - open));
            d_ups[i] = dys[i] * carried * open;
        }
        store(at<bf16>(d_gate, row, col), d_gates);
        store(at<bf16>(d_up, row, col), d_ups);
        if (y.data)
            store(at<bf16>(y, row, col), ys);
    }
};

/* The table's glu and glu_backward. */
void run_glu(nb_stream *s, nb_tensor y, const glu_inputs &in);
void run_glu_backward(nb_stream *s, const glu_gradients &out, nb_tensor dy, const glu_inputs &in);

} // namespace nb
