/* Flash attention's backward pass. With the forward pass's L, any piece of the softmax can be made
 * again from Q and K alone:
 *
 *   P = 2^(S - L)     dP = dO V^T     dS = P * (dP - rowsum(dO * O))
 *   dV = P^T dO       dQ = scale dS K         dK = scale dS^T Q
 *
 * dQ sums over keys, and dK and dV over queries. A single kernel would have to add one or the other
 * with atomics, in an order that varies. Two kernels make P and dP twice, seven products for five,
 * but each output has one owner and one order. */
#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/attention/attention_schedule.cuh"
#include "kernels/cuda/rows/moves.cuh"
#include "kernels/cuda/rows/operations.cuh"
#include "kernels/cuda/rows/rope.cuh"

#include <algorithm>

namespace nb::flash
{
namespace
{

/* Two accumulators or two operands leave a warp no registers for a second band. */
constexpr int BLOCK_THREADS = THREADS<1>;

/* What dS needs to know of a query's whole row. */
struct alignas(16) row_summary {
    float log_sum;
    float mean_dp;    /* the mean of dP under P, which equals rowsum(dO * O) */
    float padding[2]; /* cp_async copies whole vectors, and an example may start at any row */
};
static_assert(sizeof(row_summary) == NB_CUDA_ROW_SUMMARY_WORDS * sizeof(float));

struct backward_tensors {
    nb_tensor dq, dk, dv, d_o, o, log_sums, q, k, v;
    /* Unless it is absent, q and k are rope(unrotated), and dq goes back through that too. */
    nb_tensor unrotated = {};
    nb_rope rope = {};
    row_summary *summaries =
        nullptr; /* [H, T]: the dQ kernel leaves them for the dK and dV kernel */
    /* Each group of query heads is shared out among this many blocks. If they are several, they
     * leave their sums in fp32 [T, part_count, K d], to be added in order. */
    int part_count = 1;
    nb_tensor dk_parts = {}, dv_parts = {};

    __device__ __forceinline__ global_rows<row_summary> summaries_of(tile_job job, int head) const
    {
        return {summaries + head * q.rows + job.example_start, 1, job.example_length};
    }
};

template <int D> __device__ __forceinline__ void scale(accumulator<D> &c, float factor)
{
    for_each_value(c, [&](int i, int, int) { c.values[i] *= factor; });
}

/* -- dQ -- */

/* This lane's share of a dot product that its quad makes together. */
template <int D> __device__ __forceinline__ float partial_dot(const bf16 *x, const bf16 *y)
{
    float sum = 0;
#pragma unroll
    for (int first = 0; first < D; first += 4 * VECTOR_VALUES) {
        int col = first + lane_index() % 4 * VECTOR_VALUES;
        float8 a = load(x + col), b = load(y + col);
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            sum += a[i] * b[i];
    }
    return sum;
}

/* A quad summarizes a row, and stores the result too. Past the example's end it is zeros. */
template <int D>
__device__ __forceinline__ row_summary summarize_row(const backward_tensors &t, tile_job job,
                                                     int head, int row)
{
    bool inside = row < job.example_length;
    row_summary summary = {};
    if (inside) {
        summary.log_sum = *job.rows_of<float>(t.log_sums, head, 1)[row];
        summary.mean_dp = partial_dot<D>(job.rows_of<bf16>(t.d_o, head, D)[row],
                                         job.rows_of<bf16>(t.o, head, D)[row]);
    }
    summary.mean_dp = quad_sum(summary.mean_dp);
    if (inside && lane_index() % 4 == 0)
        *t.summaries_of(job, head)[row] = summary;
    return summary;
}

/* As store_tile and then rope_backward, without the trip through global memory between them. */
template <int D, int Stride>
__device__ __forceinline__ void store_through_rope(const backward_tensors &t, tile_job job,
                                                   int head, const accumulator<D> &dq,
                                                   shared_rows<TILE_ROWS, D, Stride> via)
{
    constexpr int HEAD_LANES = D / 2 / VECTOR_VALUES;
    share_tile(via, dq);
    int pair = thread_index() % HEAD_LANES * VECTOR_VALUES;
    for (int row = thread_index() / HEAD_LANES; row < TILE_ROWS;
         row += BLOCK_THREADS / HEAD_LANES) {
        int query = job.first_query() + row;
        head_slice slice(t.rope, job.example_start + min(query, job.example_length - 1), head, pair,
                         query < job.example_length);
        pairs g = {load(via.at(row, pair)), load(via.at(row, pair + D / 2))};
        slice.write(t.dq, rope_gradient(slice, g, t.unrotated, t.rope));
    }
}

template <int D> union dq_memory {
    shared_block<TILE_ROWS, D, 2> tiles; /* Q and dO on their way in, dQ on its way out */
    key_stage<D> stages[2];
};

/* A block for each tile of queries and each head. */
template <int D>
__global__ void __launch_bounds__(BLOCK_THREADS) attention_dq(backward_tensors t, schedule plan)
{
    auto &shared = *static_cast<dq_memory<D> *>(shared_memory());
    int block = static_cast<int>(blockIdx.x), head = block % plan.head_count;
    tile_job job = plan.jobs[block / plan.head_count];
    if (job.example_length == 0)
        return;
    int first = job.first_query();

    copy_rows<BLOCK_THREADS>(shared.tiles[0], job.rows_of<bf16>(t.q, head, D).from(first));
    copy_rows<BLOCK_THREADS>(shared.tiles[1], job.rows_of<bf16>(t.d_o, head, D).from(first));
    row_summary rows[2] = {summarize_row<D>(t, job, head, first + warp_row() + half_row(0)),
                           summarize_row<D>(t, job, head, first + warp_row() + half_row(1))};
    await_copies();
    operand<D> own_q = load_operand<1>(shared.tiles[0]), own_d_o = load_operand<1>(shared.tiles[1]);

    accumulator<D> dq = {};
    auto add_step = [&](auto k, auto v, span queries, span keys) {
        auto dp = dot_rows<1>(own_d_o, v);
        auto s = scores<owner::QUERIES, 1>(own_q, k, queries, keys, plan);
        accumulator<STEP_ROWS<D>> ds;
        for_each_value(ds, [&](int i, int half, int) {
            float p = exp2_approx(s.values[i] - rows[half].log_sum);
            ds.values[i] = p * (dp.values[i] - rows[half].mean_dp);
        });
        add_weighted_rows(dq, to_operand(ds), k);
    };
    for_each_key_step<1>(shared.stages, t.k, t.v, job, head, plan, add_step);
    scale(dq, plan.softmax_scale);
    if (t.unrotated.data)
        store_through_rope(t, job, head, dq, shared.tiles[0]);
    else
        store_tile(job.rows_of<bf16>(t.dq, head, D).from(first), dq, shared.tiles[0]);
}

/* -- dK and dV -- */

/* Q beside dO, with each row's summary in its padding. */
template <int D> using query_stage = shared_block<STEP_ROWS<D>, D, 2>;

/* Streams one head's queries that can see a tile of keys. Each warp calls
 * visit(stage, queries, keys) for the steps that see any of its keys. Queries past the example's
 * end need no mask: their Q, dO and summary are zeros, so they add zeros. */
template <int D, class Visit>
__device__ __forceinline__ void for_each_query_step(query_stage<D> (&stages)[2],
                                                    const backward_tensors &t, tile_job job,
                                                    int head, const schedule &plan, Visit visit)
{
    global_rows<bf16> q_rows = job.rows_of<bf16>(t.q, head, D);
    global_rows<bf16> d_o_rows = job.rows_of<bf16>(t.d_o, head, D);
    global_rows<row_summary> summaries = t.summaries_of(job, head);

    int first = job.first_key();
    span keys = {first + warp_row(), first + warp_row() + BAND_ROWS - 1};
    steps<STEP_ROWS<D>> queries(
        {first, min(first + TILE_ROWS - 1 + plan.window, job.example_length) - 1});
    pipeline(
        stages, queries.count,
        [&](query_stage<D> &stage, int step) {
            copy_rows<BLOCK_THREADS>(stage[0], q_rows.from(queries[step].first));
            copy_rows<BLOCK_THREADS>(stage[1], d_o_rows.from(queries[step].first));
            if (int row = thread_index(); row < STEP_ROWS<D>)
                copy_vector(stage.template padding<row_summary>(row),
                            summaries.from(queries[step].first), row);
        },
        [&](query_stage<D> &stage, int step) {
            if (sees_any(queries[step], keys, plan.window))
                visit(stage, queries[step], keys);
        });
}

/* Two accumulators leave no registers for K and V, so they stay here. */
template <int D> struct dk_dv_memory {
    shared_block<TILE_ROWS, D, 2> own; /* K and V, and then dK and dV on their way out */
    query_stage<D> stages[2];
};
static_assert(sizeof(dk_dv_memory<128>) <= 99 << 10, "the most that a GeForce card gives a block");

/* A block for each tile of keys, each KV head and each part of that head's group. It makes S^T and
 * dP^T, not S and dP, so that P^T and dS^T are in registers as the products need them. */
template <int D>
__global__ void __launch_bounds__(BLOCK_THREADS) attention_dk_dv(backward_tensors t, schedule plan)
{
    auto &shared = *static_cast<dk_dv_memory<D> *>(shared_memory());
    int block = static_cast<int>(blockIdx.x), slot_count = t.part_count * plan.kv_head_count;
    int slot = block % slot_count;
    int part = slot / plan.kv_head_count, kv_head = slot % plan.kv_head_count;
    tile_job job = plan.jobs[block / slot_count];
    if (job.example_length == 0)
        return;
    int first = job.first_key();

    /* The first barrier of the pipeline waits for these too. */
    copy_rows<BLOCK_THREADS>(shared.own[0], job.rows_of<bf16>(t.k, kv_head, D).from(first));
    copy_rows<BLOCK_THREADS>(shared.own[1], job.rows_of<bf16>(t.v, kv_head, D).from(first));

    accumulator<D> dk = {}, dv = {};
    auto add_step = [&](query_stage<D> &stage, span queries, span keys) {
        auto dp = dot_rows<1>(shared.own[1], stage[1]);
        auto s = scores<owner::KEYS, 1>(shared.own[0], stage[0], queries, keys, plan);
        accumulator<STEP_ROWS<D>> p, ds;
        for_each_value(ds, [&](int i, int, int query) {
            const row_summary &row = *stage.template padding<row_summary>(query);
            p.values[i] = exp2_approx(s.values[i] - row.log_sum);
            ds.values[i] = p.values[i] * (dp.values[i] - row.mean_dp);
        });
        add_weighted_rows(dv, to_operand(p), stage[1]);
        add_weighted_rows(dk, to_operand(ds), stage[0]);
    };
    for (int member = part; member < plan.group_size(); member += t.part_count)
        for_each_query_step(shared.stages, t, job, kv_head * plan.group_size() + member, plan,
                            add_step);
    scale(dk, plan.softmax_scale);

    if (t.part_count == 1) {
        store_tile(job.rows_of<bf16>(t.dk, kv_head, D).from(first), dk, shared.own[0]);
        store_tile(job.rows_of<bf16>(t.dv, kv_head, D).from(first), dv, shared.own[1]);
    } else {
        store_part(job.rows_of<float>(t.dk_parts, slot, D).from(first), dk);
        store_part(job.rows_of<float>(t.dv_parts, slot, D).from(first), dv);
    }
}

/* -- The host's side -- */

int choose_part_count(int64_t token_count, const schedule &plan)
{
    int64_t block_count = NB_CEIL_DIV(token_count, TILE_ROWS) * plan.kv_head_count;
    return static_cast<int>(std::min<int64_t>(
        NB_CEIL_DIV(int64_t{NB_CUDA_DK_DV_BLOCKS}, block_count), plan.group_size()));
}

template <int D> void enqueue_backward(nb_stream *s, const backward_tensors &t, schedule plan)
{
    enqueue(s, "attention_backward (dq)", attention_dq<D>,
            {plan.grid(plan.head_count), BLOCK_THREADS, sizeof(dq_memory<D>)}, t, plan);
    enqueue(s, "attention_backward (dk, dv)", attention_dk_dv<D>,
            {plan.grid(plan.kv_head_count * t.part_count), BLOCK_THREADS, sizeof(dk_dv_memory<D>)},
            t, plan);
    if (t.part_count > 1) {
        const int64_t cols = t.k.cols;
        rearrangements sums;
        sums.add(sum_of_parts(t.dk, nb_tensor_cols(t.dk_parts, 0, cols), t.part_count, cols));
        sums.add(sum_of_parts(t.dv, nb_tensor_cols(t.dv_parts, 0, cols), t.part_count, cols));
        rearrange(s, sums);
    }
}

/* Fills in the rest of t, from `summaries` on. */
void backward(nb_stream *s, backward_tensors t, const nb_attention *attention)
{
    if (t.q.rows == 0 || !require_vectors(s, "attention",
                                          {t.dq, t.dk, t.dv, t.d_o, t.o, t.q, t.k, t.v, t.unrotated,
                                           t.rope.rotations}))
        return;
    arena scratch(s);
    schedule plan = make_schedule(s, scratch, attention, t.q.rows);
    t.summaries = static_cast<row_summary *>(
        scratch.take(NB_F32, t.q.rows * plan.head_count, NB_CUDA_ROW_SUMMARY_WORDS).data);
    t.part_count = choose_part_count(t.q.rows, plan);
    int64_t part_cols = t.part_count > 1 ? t.part_count * t.k.cols : 0;
    t.dk_parts = scratch.take(NB_F32, t.k.rows, part_cols);
    t.dv_parts = scratch.take(NB_F32, t.k.rows, part_cols);
    NB_ASSERT(attention->head_size == 64 || attention->head_size == 128);
    (attention->head_size == 64 ? enqueue_backward<64> : enqueue_backward<128>)(s, t, plan);
}

} // namespace
} // namespace nb::flash

void nb_cuda_attention_backward(nb_stream *s, nb_tensor dq, nb_tensor dk, nb_tensor dv,
                                nb_tensor d_o, nb_tensor o, nb_tensor log_sums, nb_tensor q,
                                nb_tensor k, nb_tensor v, const nb_attention *attention)
{
    nb::flash::backward(s, {dq, dk, dv, d_o, o, log_sums, q, k, v}, attention);
}

/* dK may be the sum of several blocks' parts, so it goes back through RoPE in a pass of its own. */
void nb_cuda_rope_attention_backward(nb_stream *s, nb_tensor dx, nb_tensor dv, nb_tensor d_o,
                                     const nb_rope_attention *t)
{
    auto queries = [&](nb_tensor qk) { return nb_tensor_cols(qk, 0, t->o.cols); };
    auto keys = [&](nb_tensor qk) { return nb_tensor_cols(qk, t->o.cols, t->v.cols); };
    nb::flash::backward(s,
                        {queries(dx), keys(dx), dv, d_o, t->o, t->log_sums, queries(t->qk),
                         keys(t->qk), t->v, t->x, t->rope},
                        &t->attention);
    const nb_rope of_keys = nb::rope_of_keys(t->rope);
    nb::rope_backward(s, keys(dx), keys(t->x), &of_keys);
}
