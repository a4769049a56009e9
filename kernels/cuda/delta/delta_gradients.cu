/* The gradients of q, k and the gates, once the scans have left S, dS', R and dV. In the terms of
 * chunks.cuh, U = (D * M) R holds what each token writes to the state, and:
 *
 *     E  =  D * tril(dO U^T)       dQ = diag(e) dO S^T + E K
 *     G  = -D * stril(dV U^T)      dK = diag(f) U dS'^T + E^T Q + G^T K      as a writer
 *                                     + G K - diag(e) dV S^T                 as a reader
 *
 * Each term's decay runs from a writer, or the chunk's start, to a reader, or the chunk's end. So
 * the gradient of the sum of log decays up to token i is q_i . dq_i, plus k_i . dk_i as a reader,
 * less that as a writer. These nearly cancel, and do so cleanly only because both ends of a term
 * use the very same E and G, and nothing is rounded in between.
 *
 * Sums over U cancel where keys are alike, so U, E and G are multiplied with their remainders. */
#include "kernels/cuda/delta/token_scales.cuh"

namespace nb::delta
{
namespace
{

using band_rows = shared_rows<BAND_ROWS, HEAD, shared_block<CHUNK, HEAD>::STRIDE>;
using state_rows = shared_rows<HEAD, HEAD, shared_block<HEAD, HEAD>::STRIDE>;

struct gradient_memory {
    shared_block<CHUNK, HEAD> k;
    union {
        shared_block<CHUNK, HEAD> r, d_o;
    };
    union {
        shared_block<HEAD, HEAD> state; /* dS'^T at first, and S^T at last */
        struct {
            shared_block<CHUNK, HEAD> q;
            union {
                shared_block<CHUNK, HEAD> dv;
                split_square g_transposed;
            };
        } between;
    };
    split_square e_transposed;
    token_scales scales;
    float u_dot_dv[CHUNK];
    float d_log_decay_sums[CHUNK];
    float d_whole_log_decay[CHUNK_THREADS / WARP_LANES]; /* each warp's part */
};

struct gradient_tensors {
    nb_tensor dqkv, d_gates, d_o;
};

/* A number for each of a lane's two rows. */
struct row_values {
    float of_half[2];
};

__device__ __forceinline__ row_values row_dots(const accumulator<HEAD> &c, const operand<HEAD> &x)
{
    const accumulator<HEAD> values = widened(x);
    float sums[2] = {};
    for_each_value(c, [&](int i, int half, int) { sums[half] += c.values[i] * values.values[i]; });
    return {{quad_sum(sums[0]), quad_sum(sums[1])}};
}

__device__ __forceinline__ accumulator<CHUNK> load_own_rows(dense_rows<float, CHUNK> from)
{
    accumulator<CHUNK> c;
    for_each_pair(c, [&](int i, int half, int col) {
        const auto *place =
            reinterpret_cast<const float2 *>(from.data + own_row(half) * CHUNK + col);
        float2 pair = own_row(half) < from.count ? *place : float2{};
        c.values[i] = pair.x;
        c.values[i + 1] = pair.y;
    });
    return c;
}

/* U, with each row times the scale that makes its key a unit vector. */
__device__ __forceinline__ split<operand<HEAD>> make_u(const accumulator<CHUNK> &m, tile_rows r)
{
    accumulator<HEAD> u = {};
    add_weighted_rows(u, to_split(m), r);
    return to_split(u);
}

/* This thread's part of the sum of all elements of a * b. */
__device__ __forceinline__ float part_of_dot(state_rows a, dense_rows<bf16, HEAD> b)
{
    float sum = 0;
    b.for_each<CHUNK_THREADS, HEAD>([&](int row, int col, const bf16 *vector) {
        float8 x = load(a.at(row, col)), y = load(vector);
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            sum += x[i] * y[i];
    });
    return sum;
}

__device__ __forceinline__ void share_split(split_square &to, const accumulator<CHUNK> &c)
{
    share_tile(to[0], c);
    share_tile(to[1], remainder_of(c));
}

/* Shares E^T and G^T, with the scales that let them be multiplied with q and k as they are. It
 * returns the warp's rows of dV, as G^T takes their place. */
__device__ __forceinline__ operand<HEAD> share_e_and_g(gradient_memory &shared,
                                                       const split<operand<HEAD>> &u)
{
    const token_scales &scales = shared.scales;
    accumulator<CHUNK> e = dot_rows<1>(u, shared.d_o[0]);
    for_each_value(e, [&](int at, int half, int i) {
        int j = own_row(half);
        float weight = scales.decay_between(j, i) * scales.q_scale(i);
        e.values[at] *= j <= i ? weight : 0;
    });
    share_split(shared.e_transposed, e);

    accumulator<CHUNK> g = dot_rows<1>(u, shared.between.dv[0]);
    for_each_value(g, [&](int at, int half, int i) {
        int j = own_row(half);
        if (j == i)
            shared.u_dot_dv[j] = g.values[at];
        float weight = -scales.decay_between(j, i) * scales.k_unit[i];
        g.values[at] *= j < i ? weight : 0;
    });
    const operand<HEAD> dv = load_operand<1>(shared.between.dv[0]);
    __syncthreads();
    share_split(shared.between.g_transposed, g);
    return dv;
}

/* c += A rows, for the lower triangular A whose transpose is shared. */
__device__ __forceinline__ void add_earlier_rows(accumulator<HEAD> &c, split_square &transposed,
                                                 tile_rows rows)
{
    using part = shared_transpose<shared_rows<BAND_ROWS, CHUNK, split_square::STRIDE>>;
#pragma unroll 1
    for (int first = 0; first <= warp_row(); first += BAND_ROWS)
        add_weighted_rows(
            c, split<part>{{{transposed[0].at(first, 0)}}, {{transposed[1].at(first, 0)}}},
            band_rows{rows.at(first, 0)});
}

/* c += A^T rows. */
__device__ __forceinline__ void add_later_rows(accumulator<HEAD> &c, split_square &transposed,
                                               tile_rows rows)
{
    using part = shared_rows<CHUNK, BAND_ROWS, split_square::STRIDE>;
#pragma unroll 1
    for (int first = warp_row(); first < CHUNK; first += BAND_ROWS)
        add_weighted_rows(c,
                          split<part>{{transposed[0].at(0, first)}, {transposed[1].at(0, first)}},
                          band_rows{rows.at(first, 0)});
}

/* dk -= diag(e) dV S^T, half of the columns at a time, as there are no registers for more. */
__device__ __forceinline__ void subtract_read_state(accumulator<HEAD> &dk, const operand<HEAD> &dv,
                                                    gradient_memory &shared)
{
    using half_of_state = shared_rows<HEAD, HEAD / 2, shared_block<HEAD, HEAD>::STRIDE>;
    const token_scales &scales = shared.scales;
#pragma unroll
    for (int first = 0; first < HEAD; first += HEAD / 2) {
        accumulator<HEAD / 2> read = {};
        add_weighted_rows(read, dv, half_of_state{shared.state[0].at(0, first)});
        scale_own_rows(read, [&](int i) { return scales.decay_to(i) * scales.k_unit[i]; });
        for_each_value(read, [&](int i, int, int) { dk.values[first / 2 + i] -= read.values[i]; });
    }
}

/* Turns the gradient of x for a fixed scale into the whole one, in which x's length has no effect.
 * Returns the dot products of the former with x. */
__device__ __forceinline__ row_values through_unit(accumulator<HEAD> &gradient,
                                                   const operand<HEAD> &x, const float *units)
{
    const row_values dots = row_dots(gradient, x);
    accumulator<HEAD> along = widened(x);
    const float unit[] = {units[own_row(0)], units[own_row(1)]};
    for_each_value(gradient, [&](int i, int half, int) {
        gradient.values[i] -= along.values[i] * (dots.of_half[half] * unit[half] * unit[half]);
    });
    return dots;
}

/* The value heads of a group take turns, a launch each, and add to what is there. */
__device__ __forceinline__ void add_to_output(global_rows<bf16> to, bool is_first,
                                              const accumulator<HEAD> &c, tile_rows via)
{
    share_tile(via, c);
    for_each_vector<CHUNK_THREADS, CHUNK, HEAD>([&](int row, int col) {
        if (row >= to.count)
            return;
        float8 sum = load(via.at(row, col));
        if (!is_first)
            add_scaled(sum, 1, load(to[row] + col));
        store(to[row] + col, sum);
    });
}

/* Thread t writes token t's. Its log decay is a part of the sums up to it and to all later ones. */
__device__ __forceinline__ void store_gate_gradients(const gradient_memory &shared, bf16 *d_b,
                                                     bf16 *d_a)
{
    const int token = thread_index();
    float d_log_decay = 0;
    for (float part : shared.d_whole_log_decay)
        d_log_decay += part;
    for (int t = CHUNK - 1; t >= token; t--)
        d_log_decay += shared.d_log_decay_sums[t];
    *d_a = __float2bfloat16_rn(d_log_decay * shared.scales.decay_slope[token]);
    /* A token's u is in proportion to its strength, and so is its dv. */
    float u_dot_dv = __fdividef(shared.u_dot_dv[token], shared.scales.k_unit[token]);
    *d_b = __float2bfloat16_rn(u_dot_dv * shared.scales.odds_against[token]);
}

/* A block for each chunk and key head. It works for one `member` of that head's group of value
 * heads. */
__global__ void __launch_bounds__(CHUNK_THREADS)
    delta_gradients(segment call, gradient_tensors t, int member)
{
    auto &shared = *static_cast<gradient_memory *>(shared_memory());
    const nb_cuda_delta_scratch &scratch = call.scratch;
    const token_scales &scales = shared.scales;
    const int block = static_cast<int>(blockIdx.x), key_head_count = call.rule.heads.key_head_count;
    const int key_head = block % key_head_count, head = key_head * call.group_size() + member;
    const bool is_first = member == 0;
    const chunk c = find_chunk(call, block / key_head_count);
    if (!c.starts_in(call))
        return;

    /* What reaches the keys through the state after the chunk. */

    copy_dense<CHUNK_THREADS>(shared.r[0], c.scratch_rows(call, scratch.r, head));
    if (c.has_later())
        copy_dense<CHUNK_THREADS>(shared.state[0], c.d_state_after(call, head));

    const accumulator<CHUNK> m = load_own_rows(c.scratch_rows<float, CHUNK>(call, scratch.m, head));
    await_copies();
    float state_dot = 0;
    if (c.has_earlier() && c.has_later())
        state_dot = part_of_dot(shared.state[0], c.state_before(call, head));
    const auto u = make_u(m, shared.r[0]);
    accumulator<HEAD> dk = {};
    if (c.has_later())
        add_weighted_rows(dk, u, shared.state[0]);
    __syncthreads();

    copy_rows<CHUNK_THREADS>(shared.between.q[0], c.rows_of(call.qkv, key_head));
    copy_rows<CHUNK_THREADS>(shared.k[0], c.rows_of(call.qkv, call.k_head(key_head)));
    copy_rows<CHUNK_THREADS>(shared.between.dv[0], c.rows_of(t.dqkv, call.v_head(head)));
    copy_rows<CHUNK_THREADS>(shared.d_o[0], c.rows_of(t.d_o, head));
    const gate own = own_gate(call, c, head);
    await_copies();
    shared.scales.fill(own, shared.between.q[0], shared.k[0]);
    scale_own_rows(dk, [&](int j) { return scales.decay_from(j); });
    const row_values to_end = row_dots(dk, load_operand<1>(shared.k[0]));
    /* Four lanes hold each row's dot product. */
    float d_whole =
        state_dot * scales.decay_to(CHUNK - 1) + (to_end.of_half[0] + to_end.of_half[1]) * 0.25F;
    d_whole = lane_reduce(sum_of{}, d_whole, WARP_LANES);
    if (lane_index() == 0)
        shared.d_whole_log_decay[thread_index() / WARP_LANES] = d_whole;

    /* What reaches them from the chunk's own tokens. */
    const operand<HEAD> dv = share_e_and_g(shared, u);
    add_later_rows(dk, shared.e_transposed, shared.between.q[0]);
    add_later_rows(dk, shared.between.g_transposed, shared.k[0]);
    const row_values as_writer = row_dots(dk, load_operand<1>(shared.k[0]));
    add_earlier_rows(dk, shared.between.g_transposed, shared.k[0]);
    const operand<HEAD> q = load_operand<1>(shared.between.q[0]);
    __syncthreads();

    /* What keys and queries read of the state before the chunk. */

    if (c.has_earlier()) {
        copy_dense<CHUNK_THREADS>(shared.state[0], c.state_before(call, head));
        await_copies();
        subtract_read_state(dk, dv, shared);
    }
    const row_values of_k = through_unit(dk, load_operand<1>(shared.k[0]), scales.k_unit);
    const operand<HEAD> d_o = load_operand<1>(shared.d_o[0]);
    __syncwarp();
    add_to_output(c.rows_of(t.dqkv, call.k_head(key_head)), is_first, dk, shared.d_o[0]);

    accumulator<HEAD> dq = {};
    if (c.has_earlier()) {
        add_weighted_rows(dq, d_o, shared.state[0]);
        scale_own_rows(dq, [&](int i) { return scales.decay_to(i) * scales.q_scale(i); });
    }
    add_earlier_rows(dq, shared.e_transposed, shared.k[0]);
    const row_values of_q = through_unit(dq, q, scales.q_unit);
#pragma unroll
    for (int half = 0; half < 2; half++)
        if (lane_index() % 4 == 0)
            shared.d_log_decay_sums[own_row(half)] =
                of_q.of_half[half] + of_k.of_half[half] - 2 * as_writer.of_half[half];
    __syncthreads();
    add_to_output(c.rows_of(t.dqkv, key_head), is_first, dq, shared.d_o[0]);

    if (thread_index() < c.token_count()) {
        bf16 *row = at<bf16>(t.d_gates, c.first + thread_index(), 0);
        store_gate_gradients(shared, row + head, row + call.head_count() + head);
    }
}

} // namespace

void make_gradients(nb_stream *s, const segment &call, nb_tensor dqkv, nb_tensor d_gates,
                    nb_tensor d_o)
{
    dim3 grid = grid_of(call.most_chunks() * call.rule.heads.key_head_count);
    for (int member = 0; member < call.group_size(); member++)
        enqueue(s, "delta rule's gradients", delta_gradients,
                {grid, CHUNK_THREADS, sizeof(gradient_memory)}, call,
                gradient_tensors{dqkv, d_gates, d_o}, member);
}

} // namespace nb::delta
