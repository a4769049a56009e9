/* The factors of chunks.cuh. Here M's row i also has the scale that makes key i a unit vector, so
 * that it is multiplied with the keys as they are. */
#include "kernels/cuda/delta/token_scales.cuh"

namespace nb::delta
{
namespace
{

struct factor_memory {
    shared_block<CHUNK, HEAD> q, k;
    /* [j][i] is how much of row j of M is taken from row i. The padding spreads a warp's stores. */
    alignas(16) float overlaps[CHUNK][CHUNK + 8];
    shared_block<CHUNK, CHUNK, 2> m_transposed; /* rounded, and the remainder */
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
 * overlaps at once. `kept` gets D * M, unless it has no rows. */
__device__ __forceinline__ void solve_for_m(factor_memory &shared, global_rows<float> kept)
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
    if (kept.count == 0)
        return;
#pragma unroll
    for (int i = 0; i < CHUNK; i++)
        if (i < kept.count)
            kept[i][j] = j <= i ? column[i] * scales.decay_between(j, i) : 0;
}

__device__ __forceinline__ void store_decayed_keys(global_rows<bf16> to, factor_memory &shared)
{
    for_each_vector<CHUNK_THREADS, CHUNK, HEAD>([&](int row, int col) {
        float8 key = {};
        add_scaled(key, shared.scales.decay_to(row) * shared.scales.k_unit[row],
                   load(shared.k[0].at(row, col)));
        if (row < to.count)
            store(to[row] + col, key);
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
    operand<CHUNK> rounded = to_operand(scores);
    accumulator<CHUNK> n = dot_rows<1>(rounded, shared.m_transposed[0]);
    accumulator<CHUNK> of_m = dot_rows<1>(rounded, shared.m_transposed[1]);
    accumulator<CHUNK> of_scores =
        dot_rows<1>(to_operand(remainder_of(scores)), shared.m_transposed[0]);
    for_each_value(n,
                   [&](int i, int, int) { n.values[i] += of_m.values[i] + of_scores.values[i]; });
    return n;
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
        *c.scratch_rows<float>(call, out.decays, head, 1)[0] = scales.decay_to(CHUNK - 1);
    store_decayed_keys(c.scratch_rows(call, out.k_decayed, head), shared);

    share_overlaps(shared);
    __syncthreads();
    if (thread_index() < CHUNK)
        solve_for_m(shared, purpose == pass::BACKWARD
                                ? c.scratch_rows<float>(call, out.m, head, CHUNK)
                                : global_rows<float>{});
    __syncthreads();

    /* The decays of N K~ multiply to e_i, so Q~ = diag(e) (Q - N K) for N without its own. */
    accumulator<CHUNK> n = undecayed_n(shared), weights;
    for_each_value(n, [&](int i, int half, int col) {
        int row = own_row(half);
        weights.values[i] = -n.values[i] * scales.k_unit[col];
        n.values[i] *= col <= row ? scales.q_scale(row) * scales.decay_between(col, row) : 0;
    });
    accumulator<HEAD> q_net = widened(load_operand<1>(shared.q[0]));
    add_weighted_rows(q_net, to_operand(weights), shared.k[0]);
    scale_own_rows(q_net, [&](int i) { return scales.q_scale(i) * scales.decay_to(i); });
    __syncwarp();
    store_tile(c.scratch_rows(call, out.q_net, head), q_net, shared.q[0]);

    accumulator<HEAD> w = {};
    for (int part = 0; part < 2; part++)
        add_weighted_rows(w, shared.m_transposed[part], shared.k[0]);
    scale_own_rows(w, [&](int j) { return scales.decay_from(j); });
    __syncthreads();
    store_tile(c.scratch_rows(call, out.w, head), w, shared.k[0]);
    store_tile(c.scratch_rows(call, out.n, head, CHUNK), n, shared.m_transposed[0]);
}

} // namespace

void make_factors(nb_stream *s, const segment &call, pass purpose)
{
    dim3 grid = grid_of(int64_t{call.most_chunks()} * call.head_count());
    enqueue(s, "delta rule's factors", delta_factors, {grid, CHUNK_THREADS, sizeof(factor_memory)},
            call, purpose);
}

} // namespace nb::delta
