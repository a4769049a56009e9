/* How a block finds its place in the forest. Only the device knows the limbs' lengths, so a grid
 * has room for the worst, and each block searches. */
#pragma once

#include "kernels/cuda/runtime/stream.cuh"

namespace nb::delta
{

__device__ __forceinline__ const nb_limb &limb_at(const nb_forest &forest, int index)
{
    return static_cast<const nb_limb *>(forest.limbs.data)[index];
}

/* The row after its last. */
__device__ __forceinline__ int end_row(const nb_limb &limb)
{
    return limb.first_row + limb.row_count;
}

/* The last of the limbs from `first` to `end` - 1 that satisfies `holds`, which the first does. */
template <class Predicate>
__device__ __forceinline__ int last_limb(int first, int end, Predicate holds)
{
    int low = first, high = end - 1;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (holds(middle))
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

/* Limbs are cut into pieces of equal length, each from its own start. */
struct piece {
    int limb, first_row;
};

/* A piece's limb plus its first row / Length grows from each piece to the next, and so numbers
 * them. For a number that is skipped, the piece that is returned starts past its limb's end. */
template <int Length>
__device__ __forceinline__ piece find_piece(const nb_forest &forest, int number)
{
    auto number_of = [&](int i) { return i + limb_at(forest, i).first_row / Length; };
    int limb = last_limb(0, static_cast<int>(forest.limbs.rows),
                         [&](int i) { return number_of(i) <= number; });
    return {limb, limb_at(forest, limb).first_row + (number - number_of(limb)) * Length};
}

/* How many numbers that takes. */
constexpr int64_t most_pieces(int64_t limb_count, int64_t row_count, int length)
{
    return limb_count - 1 + NB_CEIL_DIV(row_count, length);
}

} // namespace nb::delta
