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
        return static_cast<int>(rule.example_starts.cols) - 1;
    }
    __device__ int example_start(int example) const
    {
        return static_cast<const int32_t *>(rule.example_starts.data)[example];
    }
    __device__ int group_size() const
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
    template <class T = bf16>
    __device__ global_rows<T> rows_of(const nb_tensor &t, int head, int width = HEAD) const
    {
        return {at<T>(t, first, head * width), static_cast<int>(t.stride), token_count()};
    }
    /* The same of a tensor in scratch memory, which starts at the segment. */
    template <class T = bf16>
    __device__ global_rows<T> scratch_rows(const segment &call, const nb_tensor &t, int head,
                                           int width = HEAD) const
    {
        return {at<T>(t, first - call.first, head * width), static_cast<int>(t.stride),
                token_count()};
    }
    /* Its place in `states` if it has an earlier chunk, or in `d_states` if it has a later one.
     * Such chunks start a whole chunk apart or more, so no two share a place. */
    __device__ global_rows<bf16> state_in(const segment &call, const nb_tensor &t, int head) const
    {
        return {at<bf16>(t, (first - call.first) / CHUNK, head * HEAD * HEAD), HEAD, HEAD};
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

template <int Cols> __device__ __forceinline__ accumulator<Cols> widened(const operand<Cols> &a)
{
    accumulator<Cols> c;
    for_each_value(c, [&](int i, int, int) {
        uint32_t pair = a.fragments[0][i / 8].registers[i / 2 % 4];
        c.values[i] = __uint_as_float(i % 2 ? pair & 0xffff0000U : pair << 16);
    });
    return c;
}

/* What rounding to bf16 leaves out. A second product with it gives a factor 16 bits in all. */
template <int Cols>
__device__ __forceinline__ accumulator<Cols> remainder_of(const accumulator<Cols> &c)
{
    accumulator<Cols> rest = widened(to_operand(c));
    for_each_value(c, [&](int i, int, int) { rest.values[i] = c.values[i] - rest.values[i]; });
    return rest;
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
