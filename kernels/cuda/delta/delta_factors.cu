/* The factors of chunks.cuh. Here M's row i also has the scale that makes key i a unit vector, so
 * that it is multiplied with the keys as they are. */
#include "kernels/cuda/delta/token_scales.cuh"

namespace nb::delta
{
namespace
{

struct factor_memory {
    shared_block<CHUNK, HEAD> q, k;
    union {
        /* [j][i] is how much of row j of M is taken from row i. Padding spreads the stores. */
        alignas(16) float overlaps[CHUNK][CHUNK + 8];
        shared_block<CHUNK, CHUNK> n;
    };
    split_square m_transposed;
    token_scales scales;
};

__device__ __forceinline__ void share_overlaps(factor_memory &shared)
{
    const token_scales &scales = shared.scales;
    auto weight = [&](int i) { return scales.strength[i] * scales.k_unit[i] * scales.k_unit[i]; };
    accumulator<CHUNK> dots = dot_rows<1>(shared.k[0], shared.k[0]);
    for_each_pair(dots, [&](int i, int half, int col) {
        *reinterpret_cast<float2 *>(&shared.overlaps[own_row(half)][col]) = {
            dots.values[i] * weight(col), dots.values[i + 1] * weight(col + 1)};
    });
}

/* Thread j finds column j of M by forward substitution, in its registers. All lanes read the same
 * overlaps at once. */
__device__ __forceinline__ void solve_for_m(factor_memory &shared)
{
    const token_scales &scales = shared.scales;
    const int j = thread_index();
    const float diagonal = scales.strength[j] * scales.k_unit[j];
    float column[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++)
        column[i] = i == j ? diagonal : 0;
#pragma unroll
    for (int known = 0; known < CHUNK - 1; known++) {
#pragma unroll
        for (int first = (known + 1) / 4 * 4; first < CHUNK; first += 4) {
            float4 four = *reinterpret_cast<const float4 *>(&shared.overlaps[known][first]);
            const float overlaps[] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int i = first; i < first + 4; i++)
                if (i > known)
                    column[i] -= overlaps[i - first] * column[known];
        }
    }

#pragma unroll
    for (int first = 0; first < CHUNK; first += VECTOR_VALUES) {
        float8 x;
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            x[i] = column[first + i];
        uint4 rounded = narrow(x);
        add_scaled(x, -1, widen(rounded));
        *reinterpret_cast<uint4 *>(shared.m_transposed[0].at(j, first)) = rounded;
        *reinterpret_cast<uint4 *>(shared.m_transposed[1].at(j, first)) = narrow(x);
    }
}

/* D * M, for the backward pass. */
__device__ __forceinline__ void store_decayed_m(global_rows<float> to, factor_memory &shared)
{
    accumulator<CHUNK> m = widened(load_transposed(shared.m_transposed[0]));
    const accumulator<CHUNK> rest = widened(load_transposed(shared.m_transposed[1]));
    for_each_value(m, [&](int i, int half, int col) {
        m.values[i] =
            (m.values[i] + rest.values[i]) * shared.scales.decay_between(col, own_row(half));
    });
    store_part(to, m);
}

__device__ __forceinline__ void store_decayed_keys(dense_rows<bf16, HEAD> to, factor_memory &shared)
{
    to.for_each<CHUNK_THREADS, CHUNK>([&](int row, int col, bf16 *vector) {
        float8 key = {};
        add_scaled(key, shared.scales.decay_to(row) * shared.scales.k_unit[row],
                   load(shared.k[0].at(row, col)));
        if (row < to.count)
            store(vector, key);
    });
}

/* tril(Q K^T) M, for Q without its scales. Of the four products of rounded parts and remainders,
 * that of the two remainders is too small to count. */
__device__ __forceinline__ accumulator<CHUNK> undecayed_n(factor_memory &shared)
{
    accumulator<CHUNK> scores = dot_rows<1>(shared.q[0], shared.k[0]);
    for_each_value(scores, [&](int i, int half, int col) {
        if (col > own_row(half))
            scores.values[i] = 0;
    });
    const auto weights = to_split(scores);
    accumulator<CHUNK> n = dot_rows<1>(weights, shared.m_transposed[0]);
    add_dot_rows(n, weights.rounded, shared.m_transposed[1]);
    return n;
}

/* Q~. The decays in N K~ multiply to e_i, so it is diag(e) (Q - N K) for N without its own. */
__device__ __forceinline__ accumulator<HEAD> net_queries(accumulator<CHUNK> n,
                                                         factor_memory &shared)
{
    const token_scales &scales = shared.scales;
    for_each_value(n, [&](int i, int, int col) { n.values[i] *= -scales.k_unit[col]; });
    accumulator<HEAD> q = widened(load_operand<1>(shared.q[0]));
    add_weighted_rows(q, to_split(n), shared.k[0]);
    scale_own_rows(q, [&](int i) { return scales.q_scale(i) * scales.decay_to(i); });
    return q;
}

/* A block for each chunk and value head. */
__global__ void __launch_bounds__(CHUNK_THREADS, 3) delta_factors(segment call, pass purpose)
{
    auto &shared = *static_cast<factor_memory *>(shared_memory());
    const token_scales &scales = shared.scales;
    const nb_cuda_delta_scratch &out = call.scratch;
    const int block = static_cast<int>(blockIdx.x), head = block % call.head_count();
    const chunk c = find_chunk(call, block / call.head_count());
    if (!c.starts_in(call))
        return;

    int key_head = head / call.group_size();
    copy_rows<CHUNK_THREADS>(shared.q[0], c.rows_of(call.qkv, key_head));
    copy_rows<CHUNK_THREADS>(shared.k[0], c.rows_of(call.qkv, call.k_head(key_head)));
    gate own = own_gate(call, c, head);
    await_copies();
    shared.scales.fill(own, shared.q[0], shared.k[0]);
    if (thread_index() == 0)
        *c.decay_in(call, head) = scales.decay_to(CHUNK - 1);
    store_decayed_keys(c.scratch_rows(call, out.k_decayed, head), shared);

    share_overlaps(shared);
    __syncthreads();
    if (thread_index() < CHUNK)
        solve_for_m(shared);
    __syncthreads();
    if (purpose == pass::BACKWARD)
        store_decayed_m(c.scratch_rows<float, CHUNK>(call, out.m, head).as_global(), shared);

    accumulator<CHUNK> n = undecayed_n(shared);
    const accumulator<HEAD> q_net = net_queries(n, shared);
    __syncwarp();
    store_dense(c.scratch_rows(call, out.q_net, head), q_net, shared.q[0]);
    for_each_value(n, [&](int i, int half, int col) {
        n.values[i] *= scales.q_scale(own_row(half)) * scales.decay_between(col, own_row(half));
    });
    store_dense(c.scratch_rows<bf16, CHUNK>(call, out.n, head), n, shared.n[0]);

    accumulator<HEAD> w = {};
    using part = decltype(shared.m_transposed[0]);
    add_weighted_rows(w, split<part>{shared.m_transposed[0], shared.m_transposed[1]}, shared.k[0]);
    scale_own_rows(w, [&](int j) { return scales.decay_from(j); });
    store_dense(c.scratch_rows(call, out.w, head), w, shared.q[0]);
}

} // namespace

void make_factors(nb_stream *s, const segment &call, pass purpose)
{
    dim3 grid = grid_of(call.most_chunks() * call.head_count());
    enqueue(s, "delta rule's factors", delta_factors, {grid, CHUNK_THREADS, sizeof(factor_memory)},
            call, purpose);
}

} // namespace nb::delta
