/* A product of two tensors. cuBLAS's fast kernels need aligned rows, which B and its gradient lack
 * at an odd rank, so those go through a copy. */
#include "kernels/cuda/products/operations.cuh"
#include "kernels/cuda/products/product.cuh"
#include "kernels/cuda/rows/operations.cuh"
#include "kernels/cuda/runtime/scratch.cuh"

namespace nb
{
namespace
{

nb_tensor aligned(nb_stream *s, arena &scratch, nb_tensor t, bool is_read)
{
    if (static_cast<size_t>(t.stride) * nb_dtype_size(t.dtype) % VECTOR_BYTES == 0)
        return t;
    const nb_tensor room = nb_cuda_take_aligned(&scratch, t.dtype, t.rows, t.cols);
    if (is_read)
        copy(s, room, t);
    return room;
}

} // namespace

void multiply_tensors(nb_stream *s, nb_tensor y, bool adds, nb_operand a, nb_operand b)
{
    arena scratch(s);
    const nb_tensor out = aligned(s, scratch, y, adds), right = aligned(s, scratch, b.stored, true);
    multiply(s, out, adds ? out : nb_tensor{}, {a.stored, a.is_transposed},
             {right, b.is_transposed});
    if (out.data != y.data)
        copy(s, y, out);
}

} // namespace nb
