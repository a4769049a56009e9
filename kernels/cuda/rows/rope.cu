#include "kernels/cuda/rows/rope.cuh"

#include "kernels/cuda/rows/operations.cuh"

namespace nb
{
namespace
{

/* The grid has a vector for each of the heads' lanes. A thread past the row's end repeats the last
 * head. */
__device__ __forceinline__ head_slice slice_in(const vector_grid &grid, const nb_rope &rope)
{
    int index = static_cast<int>(grid.col()) / VECTOR_VALUES, lanes = head_lanes(rope.head_size);
    bool is_inside = grid.col() < grid.cols;
    int head = is_inside ? index / lanes : rope.head_count + rope.kv_head_count - 1;
    return {rope, rope.head_size, grid.row(), head, index % lanes, is_inside};
}

__global__ void rope_kernel(vector_grid grid, nb_tensor y, nb_tensor x, nb_rope rope)
{
    head_slice slice = slice_in(grid, rope);
    slice.write(y, rope_of(slice, x, rope));
}

__global__ void rope_backward_kernel(vector_grid grid, nb_tensor gradient, nb_tensor x,
                                     nb_rope rope)
{
    head_slice slice = slice_in(grid, rope);
    /* The gradient changes in place, so only its owner may read it. */
    pairs g = slice.is_inside() ? slice.read(gradient) : pairs{};
    slice.write(gradient, rope_gradient(slice, g, x, rope));
}

void enqueue_rope(nb_stream *s, const char *name,
                  void (*kernel)(vector_grid, nb_tensor, nb_tensor, nb_rope), nb_tensor y,
                  nb_tensor x, const nb_rope &rope)
{
    if (!require_rope(s, rope) || !require_vectors(s, name, {y, x}))
        return;
    int64_t head_count = rope.head_count + rope.kv_head_count;
    vector_grid grid(y.rows, head_count * head_lanes(rope.head_size) * VECTOR_VALUES);
    enqueue(s, name, kernel, grid.geometry(), grid, y, x, rope);
}

} // namespace

bool require_rope(nb_stream *s, const nb_rope &rope)
{
    NB_ASSERT(rope.rotations.cols <= rope.head_size);
    NB_ASSERT(rope.kv_head_count == 0 || !rope.q_norm.format == !rope.k_norm.format);
    assert_unquantized(rope.q_norm);
    assert_unquantized(rope.k_norm);
    if (rope.head_size % LANE_VALUES != 0 || rope.rotations.cols % LANE_VALUES != 0 ||
        head_lanes(rope.head_size) > WARP_LANES)
        refuse(s,
               "the model's RoPE turns %lld of a head's %d values, but on a GPU both must be "
               "multiples of %d, up to %d; use --device cpu",
               static_cast<long long>(rope.rotations.cols), rope.head_size, LANE_VALUES,
               WARP_LANES * LANE_VALUES);
    return require_vectors(s, "rope", {rope.rotations});
}

void rope(nb_stream *s, nb_tensor y, nb_tensor x, const nb_rope *rope)
{
    enqueue_rope(s, "rope", rope_kernel, y, x, *rope);
}

void rope_backward(nb_stream *s, nb_tensor gradient, nb_tensor x, const nb_rope *rope)
{
    enqueue_rope(s, "rope_backward", rope_backward_kernel, gradient, x, *rope);
}

} // namespace nb
