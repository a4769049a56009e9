#include "kernels/cuda/rows/glu.cuh"

#include "kernels/cuda/primitives/threads.cuh"
#include "kernels/cuda/rows/operations.cuh"

namespace nb
{
namespace
{

__global__ void glu_kernel(vector_grid grid, nb_tensor y, glu_inputs in)
{
    int64_t row = grid.row(), col = grid.col();
    if (col < grid.cols)
        store(at<bf16>(y, row, col), in.output_at(row, col));
}

__global__ void glu_backward_kernel(vector_grid grid, glu_gradients out, nb_tensor dy,
                                    glu_inputs in)
{
    int64_t row = grid.row(), col = grid.col();
    if (col < grid.cols)
        out.store_at(in, row, col, load(at<bf16>(dy, row, col)));
}

} // namespace

void run_glu(nb_stream *s, nb_tensor y, const glu_inputs &in)
{
    vector_grid grid(y.rows, y.cols);
    if (require_vectors(s, "glu", {y, in.gate, in.up}))
        enqueue(s, "glu", glu_kernel, grid.geometry(), grid, y, in);
}

void run_glu_backward(nb_stream *s, const glu_gradients &out, nb_tensor dy, const glu_inputs &in)
{
    vector_grid grid(dy.rows, dy.cols);
    if (require_vectors(s, "glu_backward", {dy, in.gate, in.up, out.d_gate, out.d_up, out.y}))
        enqueue(s, "glu_backward", glu_backward_kernel, grid.geometry(), grid, out, dy, in);
}

void glu(nb_stream *s, nb_tensor y, nb_tensor gate, nb_tensor up, nb_activation activation)
{
    run_glu(s, y, {gate, up, nb_gate_of(activation)});
}

void glu_backward(nb_stream *s, nb_tensor d_gate, nb_tensor d_up, nb_tensor dy, nb_tensor gate,
                  nb_tensor up, nb_activation activation)
{
    run_glu_backward(s, {d_gate, d_up, {}}, dy, {gate, up, nb_gate_of(activation)});
}

} // namespace nb
