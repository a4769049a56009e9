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

#include "kernels/cuda/delta/limbs.cuh"
#include "kernels/cuda/primitives/tile.cuh"

namespace nb::delta
{

constexpr int HEAD = NB_CUDA_DELTA_HEAD_SIZE;
constexpr int CHUNK = NB_CUDA_DELTA_CHUNK_TOKENS;
/* A warp for each band of a chunk's tokens. */
constexpr int CHUNK_THREADS = CHUNK / BAND_ROWS * WARP_LANES;

/* What every kernel knows about its call. It works on the chunks that start in rows `first` to
 * `end` - 1, whichever limbs they belong to. */
struct segment {
    nb_delta_rule rule;
    nb_tensor qkv, gates;
    nb_cuda_delta_scratch scratch;
    int first, end;

    __host__ __device__ int head_count() const
    {
        return rule.heads.value_head_count;
    }
    __host__ __device__ int limb_count() const
    {
        return static_cast<int>(rule.forest.limbs.rows);
    }
    __device__ const nb_limb &limb(int index) const
    {
        return limb_at(rule.forest, index);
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

    /* The limb that holds row `first`. */
    __device__ int first_limb() const
    {
        return last_limb(0, limb_count(), [&](int i) { return limb(i).first_row <= first; });
    }
    int most_limbs() const
    {
        return NB_MIN(limb_count(), end - first);
    }
    int64_t most_chunks() const
    {
        return most_pieces(most_limbs(), end - first, CHUNK);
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
    int first, limb_start, limb_end; /* rows */
    int parent_fork, fork;           /* as nb_limb's `fork`, of its limb's parent and of its limb */

    __device__ bool starts_in(const segment &call) const
    {
        return first >= max(call.first, limb_start) && first < min(call.end, limb_end);
    }
    __device__ bool starts_limb() const
    {
        return first == limb_start;
    }
    __device__ bool ends_limb() const
    {
        return first + CHUNK >= limb_end;
    }
    /* Whether a path goes through a chunk before it, or on to one after it. */
    __device__ bool has_earlier() const
    {
        return !starts_limb() || parent_fork != NB_NO_LIMB;
    }
    __device__ bool has_later() const
    {
        return !ends_limb() || fork != NB_NO_LIMB;
    }
    __device__ int token_count() const
    {
        return min(CHUNK, limb_end - first);
    }
    __device__ chunk moved(int chunk_count) const
    {
        return {first + chunk_count * CHUNK, limb_start, limb_end, parent_fork, fork};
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
    /* S^T from `first_row` on, if it has an earlier chunk. Siblings share theirs. */
    __device__ dense_rows<bf16, HEAD> state_before(const segment &call, int head,
                                                   int first_row = 0) const
    {
        return state_at(call.scratch.states, starts_limb() ? parent_fork : own_place(call), head,
                        first_row);
    }
    /* The same of dS'^T, if it has a later chunk. */
    __device__ dense_rows<bf16, HEAD> d_state_after(const segment &call, int head,
                                                    int first_row = 0) const
    {
        return state_at(call.scratch.d_states, ends_limb() ? fork : own_place(call), head,
                        first_row);
    }

    /* For a state inside a limb. Chunks that follow one of their own limb start a whole chunk apart
     * or more, and so do those that precede one. So no two share a place. */
    __device__ int own_place(const segment &call) const
    {
        return call.rule.forest.fork_count + (first - call.first) / CHUNK;
    }
    __device__ static dense_rows<bf16, HEAD> state_at(const nb_tensor &t, int place, int head,
                                                      int first_row)
    {
        return {at<bf16>(t, place, (head * HEAD + first_row) * HEAD), HEAD - first_row};
    }
};

/* The chunk of a limb that starts at row `first`. */
__device__ __forceinline__ chunk chunk_at(const segment &call, const nb_limb &limb, int first)
{
    int parent_fork = limb.parent == NB_NO_LIMB ? NB_NO_LIMB : call.limb(limb.parent).fork;
    return {first, limb.first_row, end_row(limb), parent_fork, limb.fork};
}

/* For an index below most_chunks(). Some give a chunk that does not start in the segment. */
__device__ __forceinline__ chunk find_chunk(const segment &call, int index)
{
    piece p = find_piece<CHUNK>(call.rule.forest, call.first_limb() + call.first / CHUNK + index);
    return chunk_at(call, call.limb(p.limb), p.first_row);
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

/* fp32 [H d, d]: the state of a limb that passes the segment's start, and that of one that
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
