/* The gated delta rule, a chunk of 64 tokens at a time.
 *
 * For one value head, Q and K hold a chunk's unit vectors, Q's divided by sqrt(d), and S is the
 * state before it. Token i has the strength b_i. A state decays by e_i from the chunk's start to
 * token i, by D_ij from token j to token i, by f_j from token j to the chunk's end, and by e in
 * all. With * for the product of elements, the rule's tokens add up to:
 *
 *     R  = V - K~ S           K~ = diag(e) K
 *     O  = Q~ S + N V         Q~ = diag(e) Q - N K~      N = D * (tril(Q K^T) M)
 *     S' = e S + W^T R        W  = diag(f) M^T K         M = (I + diag(b) stril(K K^T))^-1 diag(b)
 *
 * The factors on the right do not depend on S, so all chunks make them at once, and a scan then
 * does what is on the left. M is free of decays, and the others take them only as factors below 1.
 *
 * Where keys are alike, each token undoes the one before it, and sums over M's rows cancel. So M is
 * never rounded to bf16: only N and W are, in which that has already happened. */
#pragma once

#include "kernels/cuda/primitives/tile.cuh"
#include "kernels/cuda/runtime/stream.cuh"

namespace nb::delta
{

constexpr int HEAD = NB_CUDA_DELTA_HEAD_SIZE;
constexpr int CHUNK = NB_CUDA_DELTA_CHUNK_TOKENS;
/* A warp for each band of a chunk's tokens. */
constexpr int CHUNK_THREADS = CHUNK / BAND_ROWS * WARP_LANES;

/* What every kernel knows about its call. It works on the chunks that start in rows `first` to
 * `end` - 1, whichever examples they belong to. */
struct segment {
    nb_delta_rule rule;
    nb_tensor qkv, gates;
    nb_cuda_delta_scratch scratch;
    int first, end;

    __host__ __device__ int head_count() const
    {
        return rule.heads.value_head_count;
    }
    __host__ __device__ int example_count() const
    {
        return static_cast<int>(rule.forest.limbs.rows);
    }
    __device__ int example_start(int example) const
    {
        return example == example_count()
                   ? static_cast<int>(qkv.rows)
                   : static_cast<const nb_limb *>(rule.forest.limbs.data)[example].first_row;
    }
    __host__ __device__ int group_size() const
    {
        return head_count() / rule.heads.key_head_count;
    }

    /* In qkv, as a count of the heads before them. */
    __device__ int k_head(int key_head) const
    {
        return rule.heads.key_head_count + key_head;
    }
    __device__ int v_head(int head) const
    {
        return 2 * rule.heads.key_head_count + head;
    }

    /* Only the device knows the examples' lengths, so grids have room for the worst. */
    int most_examples() const
    {
        return NB_MIN(example_count(), end - first);
    }
    int most_chunks() const
    {
        return most_examples() - 1 + NB_CEIL_DIV(end - first, CHUNK);
    }
};

/* -- Scratch memory -- */

/* Rows with no gaps between them. A thread's vectors are then a constant apart, so their addresses
 * take no registers. Memory goes on past `count` rows, to the end of a tile. */
template <class T, int Cols> struct dense_rows {
    T *data;
    int count;

    __device__ global_rows<T> as_global() const
    {
        return {data, Cols, count};
    }

    /* As for_each_vector, but calls visit(row, col, address). */
    template <int Threads, int Rows, class Visit>
    __device__ __forceinline__ void for_each(Visit visit) const
    {
        T *address = data + threadIdx.x * VECTOR_VALUES;
        for_each_vector<Threads, Rows, Cols>([&](int row, int col) {
            visit(row, col, address);
            address += Threads * VECTOR_VALUES;
        });
    }
};

/* As copy_rows. */
template <int Threads, int Rows, int Cols, int Stride>
__device__ __forceinline__ void copy_dense(shared_rows<Rows, Cols, Stride> to,
                                           dense_rows<bf16, Cols> from)
{
    from.template for_each<Threads, Rows>([&](int row, int col, const bf16 *vector) {
        cp_async(to.at(row, col), vector, row < from.count);
    });
}

/* As store_tile. */
template <int Rows, int Cols, int Stride>
__device__ __forceinline__ void store_dense(dense_rows<bf16, Cols> to, const accumulator<Cols> &c,
                                            shared_rows<Rows, Cols, Stride> via)
{
    share_tile(via, c);
    to.template for_each<Rows / BAND_ROWS * WARP_LANES, Rows>([&](int row, int col, bf16 *vector) {
        if (row < to.count)
            store_bits(vector, load_bits(via.at(row, col)));
    });
}

/* -- Chunks -- */

struct chunk {
    int first, example_start, example_end; /* rows */

    __device__ bool starts_in(const segment &call) const
    {
        return first >= call.first && first < min(call.end, example_end);
    }
    __device__ bool has_earlier() const
    {
        return first > example_start;
    }
    __device__ bool has_later() const
    {
        return first + CHUNK < example_end;
    }
    __device__ int token_count() const
    {
        return min(CHUNK, example_end - first);
    }
    __device__ chunk moved(int chunk_count) const
    {
        return {first + chunk_count * CHUNK, example_start, example_end};
    }

    /* Its rows of one head of an operation's tensor. */
    __device__ global_rows<bf16> rows_of(const nb_tensor &t, int head) const
    {
        return {at<bf16>(t, first, head * HEAD), static_cast<int>(t.stride), token_count()};
    }
    /* The same of a tensor in scratch memory. */
    template <class T = bf16, int Cols = HEAD>
    __device__ dense_rows<T, Cols> scratch_rows(const segment &call, const nb_tensor &t,
                                                int head) const
    {
        int64_t row = head * call.scratch.head_row_count + first - call.first;
        return {static_cast<T *>(t.data) + row * Cols, token_count()};
    }
    /* Where its e is. */
    __device__ float *decay_in(const segment &call, int head) const
    {
        return scratch_rows<float, 1>(call, call.scratch.decays, head).data;
    }
    /* Its place in `states` if it has an earlier chunk, or in `d_states` if it has a later one.
     * Such chunks start a whole chunk apart or more, so no two share a place. */
    __device__ dense_rows<bf16, HEAD> state_in(const segment &call, const nb_tensor &t, int head,
                                               int first_row = 0) const
    {
        return {at<bf16>(t, (first - call.first) / CHUNK, (head * HEAD + first_row) * HEAD),
                HEAD - first_row};
    }
};

/* The last example that satisfies `holds`, which the first does. */
template <class Predicate>
__device__ __forceinline__ int last_example(const segment &call, Predicate holds)
{
    int low = 0, high = call.example_count() - 1;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (holds(middle))
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

__device__ __forceinline__ int first_example(const segment &call)
{
    return last_example(call, [&](int e) { return call.example_start(e) <= call.first; });
}

/* For an index below most_chunks(). A chunk's example plus its first row / CHUNK grows from each
 * chunk to the next, and so numbers them. For a number that is skipped, the chunk that is returned
 * does not start in the segment. */
__device__ __forceinline__ chunk find_chunk(const segment &call, int index)
{
    auto number_of = [&](int e) { return e + call.example_start(e) / CHUNK; };
    int number = first_example(call) + call.first / CHUNK + index;
    int example = last_example(call, [&](int e) { return number_of(e) <= number; });
    int start = call.example_start(example);
    return chunk{start, start, call.example_start(example + 1)}.moved(number - number_of(example));
}

/* -- Tiles -- */

using tile_rows = shared_rows<CHUNK, HEAD, shared_block<CHUNK, HEAD>::STRIDE>;

/* [CHUNK, CHUNK] rounded, and the remainder. It has the size of a tile. */
using split_square = shared_block<CHUNK, CHUNK, 2>;

/* The row of a block's tile that one of a lane's halves is. */
__device__ __forceinline__ int own_row(int half)
{
    return warp_row() + half_row(half);
}

/* Multiplies each row by factor(row), for the row's place in the block's tile. */
template <int Cols, class Factor>
__device__ __forceinline__ void scale_own_rows(accumulator<Cols> &c, Factor factor)
{
    const float factors[] = {factor(own_row(0)), factor(own_row(1))};
    for_each_value(c, [&](int i, int half, int) { c.values[i] *= factors[half]; });
}

/* The warp's own columns of a shared matrix, as rows. */
template <int Rows, int Cols, int Stride>
__device__ __forceinline__ operand<Rows> load_transposed(shared_rows<Rows, Cols, Stride> stored)
{
    shared_transpose<decltype(stored)> tile{stored};
    operand<Rows> a;
#pragma unroll
    for (int k = 0; k < Rows; k += 16)
        a.fragments[0][k / 16] = own_fragment<1>(tile, 0, k);
    return a;
}

template <int Cols> __device__ __forceinline__ accumulator<Cols> widened(const operand<Cols> &a)
{
    accumulator<Cols> c;
    for_each_value(c, [&](int i, int, int) {
        uint32_t pair = a.fragments[0][i / 8].registers[i / 2 % 4];
        c.values[i] = __uint_as_float(i % 2 ? pair & 0xffff0000U : pair << 16);
    });
    return c;
}

/* What rounding to bf16 leaves out. */
template <int Cols>
__device__ __forceinline__ accumulator<Cols> remainder_of(const accumulator<Cols> &c)
{
    accumulator<Cols> rest = widened(to_operand(c));
    for_each_value(c, [&](int i, int, int) { rest.values[i] = c.values[i] - rest.values[i]; });
    return rest;
}

/* A factor with 16 bits of precision, as the sum of two in bf16. */
template <class Own> struct split {
    Own rounded, remainder;
};

template <int Cols>
__device__ __forceinline__ split<operand<Cols>> to_split(const accumulator<Cols> &c)
{
    return {to_operand(c), to_operand(remainder_of(c))};
}

/* With this, the products of tile.cuh take a split factor. Each load of b serves both parts. */
template <int Length, int Cols, class Own, class LoadB>
__device__ __forceinline__ void add_product(accumulator<Cols> &c, const split<Own> &own,
                                            LoadB load_b)
{
#pragma unroll
    for (int k = 0; k < Length; k += 16) {
        const fragment parts[] = {own_fragment<1>(own.rounded, 0, k),
                                  own_fragment<1>(own.remainder, 0, k)};
#pragma unroll
        for (int n = 0; n < Cols; n += 16) {
            fragment b;
            load_b(b.registers, k, n);
#pragma unroll
            for (const fragment &a : parts) {
                mma(&c.values[n / 2], a.registers, &b.registers[0]);
                mma(&c.values[n / 2 + 4], a.registers, &b.registers[2]);
            }
        }
    }
}

/* c += own step^T, as dot_rows but without a second accumulator. */
template <class Own, int Rows, int Cols, int Stride>
__device__ __forceinline__ void add_dot_rows(accumulator<Rows> &c, const Own &own,
                                             shared_rows<Rows, Cols, Stride> step)
{
    int row = lane_index() % 8 + lane_index() / 16 * 8, col = lane_index() / 8 % 2 * 8;
    nb::add_product<Cols>(
        c, own, [&](uint32_t *b, int k, int n) { ldmatrix(b, step.at(n + row, k + col)); });
}

/* -- The kernels, in the order of their use -- */

enum class pass { FORWARD, BACKWARD };

/* K~, Q~, N, W and e, and for the backward pass M. */
void make_factors(nb_stream *s, const segment &call, pass purpose);

/* fp32 [H d, d]: the state of an example that passes the segment's start, and that of one that
 * passes its end; or the gradients of those. */
struct borders {
    nb_tensor start, end;
};

void scan_outputs(nb_stream *s, const segment &call, const borders &states, nb_tensor o);
/* Keeps each S and R instead. */
void scan_states(nb_stream *s, const segment &call, const borders &states);
/* Keeps the gradient of each S', and writes that of v. */
void scan_backward(nb_stream *s, const segment &call, const borders &d_states, nb_tensor dqkv,
                   nb_tensor d_o);

/* The gradients of q, k and the gates. */
void make_gradients(nb_stream *s, const segment &call, nb_tensor dqkv, nb_tensor d_gates,
                    nb_tensor d_o);

} // namespace nb::delta
