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
#include "kernels/cuda/attention/attention_rope.cuh"
#include "kernels/cuda/rows/moves.cuh"
#include "kernels/cuda/rows/operations.cuh"

#include <algorithm>

namespace nb::flash
{
namespace
{

/* Two operands leave a warp no registers for a second band. They are Q and dO, or K and V. */
template <int D> using dq_tiling = warp_tiling<D, 1, 2, 1>;
template <int D> using dk_dv_tiling = warp_tiling<D, 1, 2, 2>;
template <int D> using sm90_dq_tiling = warpgroup_tiling<D, 2, D <= 128 ? 64 : 32, D <= 128>;
template <int D> using sm90_dk_dv_tiling = warpgroup_tiling<D, 2, D <= 128 ? 64 : 32, D <= 64>;
/* A warpgroup's registers hold dK or dV of a head of 256, not both. dV's only operand is K. */
using sm90_dv_tiling = warpgroup_tiling<256, 1, 64, false>;

enum class key_sums { BOTH, DK, DV };

/* A step's Q K^T and dO V^T, or their transposes. */
template <class Tiling> struct step_dots {
    typename Tiling::dots qk, dp;
};

/* What dS needs to know of a query's whole row. */
struct alignas(16) row_summary {
    float log_sum;
    float mean_dp;   /* the mean of dP under P, which equals rowsum(dO * O) */
    int32_t row;     /* tells a stage which queries it has, which spares a register */
    int32_t padding; /* cp_async copies whole vectors, and a limb may start at any row */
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

    __device__ __forceinline__ global_rows<row_summary> summaries_of(limb_rows limb, int head) const
    {
        return {summaries + head * q.rows + limb.first_row, 1, limb.row_count};
    }
};

template <int Cols> __device__ __forceinline__ void scale(accumulator<Cols> &c, float factor)
{
    for_each_value(c, [&](int i, int, int) { c.values[i] *= factor; });
}

/* -- dQ -- */

/* This lane's share of a dot product that its quad makes together. */
template <int Cols> __device__ __forceinline__ float partial_dot(const bf16 *x, const bf16 *y)
{
    float sum = 0;
#pragma unroll
    for (int first = 0; first < Cols; first += 4 * VECTOR_VALUES) {
        int col = first + lane_index() % 4 * VECTOR_VALUES;
        float8 a = load(x + col), b = load(y + col);
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            sum += a[i] * b[i];
    }
    return sum;
}

/* A quad summarizes each of its two rows. Past the limb's end that gives zeros. */
template <class Tiling>
__device__ __forceinline__ void summarize_rows(row_summary (&rows)[2], block_memory<Tiling> &shared,
                                               const backward_tensors &t, tile_job job, int head)
{
    global_rows<bf16> d_o = Tiling::strip(job.rows_of<bf16>(t.d_o, head, Tiling::HEAD_SIZE));
    global_rows<bf16> o = Tiling::strip(job.rows_of<bf16>(t.o, head, Tiling::HEAD_SIZE));
    int first = job.first_query<Tiling>() + warp_row();
    float mean_dps[4] = {}; /* two are spare, as strips add up whole vectors */
#pragma unroll
    for (int half = 0; half < 2; half++) {
        if (int row = first + half_row(half); row < job.row_count)
            mean_dps[half] = partial_dot<Tiling::STRIP_COLS>(d_o[row], o[row]);
        mean_dps[half] = quad_sum(mean_dps[half]);
    }
    shared.add_up_strips(mean_dps);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = first + half_row(half);
        rows[half] = {0, mean_dps[half], job.first_row + row, 0};
        if (row < job.row_count) {
            rows[half].log_sum = *job.rows_of<float>(t.log_sums, head, 1)[row];
            if (lane_index() % 4 == 0 && Tiling::strip_index() == 0)
                *t.summaries_of(job, head)[row] = rows[half];
        }
    }
}

/* A block for each tile of queries and each head. */
template <class Tiling>
__global__ void __launch_bounds__(Tiling::THREADS) attention_dq(backward_tensors t, schedule plan)
{
    constexpr int D = Tiling::HEAD_SIZE;
    auto &shared = *static_cast<block_memory<Tiling> *>(shared_memory());
    int head = query_head_index(plan);
    tile_job job = own_job<Tiling>(plan);
    if (job.row_count == 0)
        return;
    int first = job.first_query<Tiling>();

    Tiling::copy(shared.tile[0], job.rows_of<bf16>(t.q, head, D), first);
    Tiling::copy(shared.tile[1], job.rows_of<bf16>(t.d_o, head, D), first);
    row_summary rows[2];
    summarize_rows<Tiling>(rows, shared, t, job, head);
    await_copies();
    const auto own_q = shared.own(0), own_d_o = shared.own(1);

    typename Tiling::sum dq = {};
    auto multiply = [&](step_dots<Tiling> &dots, auto k, auto v) {
        Tiling::start_dots(dots.qk, own_q, k);
        Tiling::start_dots(dots.dp, own_d_o, v);
    };
    auto add_step = [&](step_dots<Tiling> &dots, auto k, auto, span queries, span keys) {
        Tiling::template await<1>(dots.qk);
        typename Tiling::dots p = scores<owner::QUERIES>(dots.qk, queries, keys, plan), ds;
        for_each_value(p, [&](int i, int half, int) {
            p.values[i] = exp2_approx(p.values[i] - rows[half].log_sum);
        });
        Tiling::template await<0>(dots.dp, p);
        for_each_value(ds, [&](int i, int half, int) {
            ds.values[i] = p.values[i] * (dots.dp.values[i] - rows[half].mean_dp);
        });
        Tiling::start_adding(dq, ds, k);
        Tiling::template await<0>(dq);
    };
    for_each_key_step<Tiling, step_dots<Tiling>>(shared, t.k, t.v, plan, multiply, add_step);
    job = own_job<Tiling>(plan);
    first = job.first_query<Tiling>();
    scale(dq, plan.softmax_scale);
    if (t.unrotated.data)
        store_through_rope<Tiling>(t.dq, dq, shared.tile[0], t.unrotated, t.rope, job, head);
    else
        store_tile(Tiling::strip(job.rows_of<bf16>(t.dq, head, D).from(first)), dq,
                   Tiling::strip(shared.tile[0]));
}

/* -- dK and dV -- */

/* Streams the queries of a limb that can see the tile of keys from its row `first` on, which for a
 * descendant is below 0. One head follows the other without a pause. A stage has Q beside dO, and
 * each row's summary in its padding. Each step is taken with multiply(dots, stage) and use(dots,
 * stage, queries, keys). Queries past the limb's end need no mask: their Q, dO and summary are
 * zeros, so they add zeros. */
template <class Tiling, class Multiply, class Use>
__device__ __forceinline__ void
for_each_query_step(block_memory<Tiling> &shared, const backward_tensors &t, limb_rows limb,
                    int first, const schedule &plan, Multiply multiply, Use use)
{
    constexpr int D = Tiling::HEAD_SIZE;
    const span seeing = {max(first, 0),
                         min(first + Tiling::TILE_ROWS - 1 + plan.window, limb.row_count) - 1};
    if (seeing.first > seeing.last)
        return;
    const walk<Tiling::STEP_ROWS> queries(limb.first_row, seeing, first);
    const span keys = {queries.tile_first + warp_row(),
                       queries.tile_first + warp_row() + BAND_ROWS - 1};
    int head_count = NB_CEIL_DIV(plan.group_size - static_cast<int>(blockIdx.x), t.part_count);

    int head = query_head_index(plan), loaded = queries.first;
    const limb_rows rows = queries.all_to_end();
    Tiling::stream(
        shared.stages, head_count * queries.step_count(),
        [&](auto &stage, int) {
            const int first_query = loaded;
            Tiling::copy(stage[0], rows.rows_of<bf16>(t.q, head, D), first_query);
            Tiling::copy(stage[1], rows.rows_of<bf16>(t.d_o, head, D), first_query);
            if (int row = thread_index(); row < Tiling::STEP_ROWS && Tiling::strip_index() == 0)
                copy_vector(stage.template padding<row_summary>(row), t.summaries_of(rows, head),
                            first_query + row);
            loaded += Tiling::STEP_ROWS;
            if (loaded >= queries.end) {
                loaded = queries.first;
                head += t.part_count;
            }
        },
        [&](auto &stage, int, auto meanwhile) {
            const int first_query = stage.template padding<row_summary>(0)->row;
            const span step = {first_query, first_query + Tiling::STEP_ROWS - 1};
            take_step<Tiling, step_dots<Tiling>>(
                shared, sees_any(step, keys, plan.window),
                [&](auto &dots) { multiply(dots, stage); }, meanwhile,
                [&](auto &dots) { use(dots, stage, step, keys); });
        });
}

/* A block for each tile of keys, each KV head and each part of that head's group. It makes S^T and
 * dP^T, not S and dP, so that P^T and dS^T are in registers as the products need them. */
template <class Tiling, key_sums Sums>
__global__ void __launch_bounds__(Tiling::THREADS)
    attention_dk_dv(backward_tensors t, schedule plan)
{
    constexpr int D = Tiling::HEAD_SIZE;
    constexpr bool MAKES_DK = Sums != key_sums::DV, MAKES_DV = Sums != key_sums::DK;
    constexpr int V = Tiling::OPERANDS - 1; /* V's place in the tile, if it has one */
    auto &shared = *static_cast<block_memory<Tiling> *>(shared_memory());
    int kv_head = kv_head_index();
    tile_job job = own_job<Tiling>(plan);
    if (job.row_count == 0)
        return;
    int first = job.first_key<Tiling>();

    Tiling::copy(shared.tile[0], job.rows_of<bf16>(t.k, kv_head, D), first);
    if (MAKES_DK)
        Tiling::copy(shared.tile[V], job.rows_of<bf16>(t.v, kv_head, D), first);
    /* Otherwise the first barrier of the pipeline is soon enough. */
    if (Tiling::HOLDS_OPERANDS)
        await_copies();
    const auto own_k = shared.own(0), own_v = shared.own(V);

    typename Tiling::sum dk = {}, dv = {};
    auto multiply = [&](step_dots<Tiling> &dots, auto &stage) {
        Tiling::start_dots(dots.qk, own_k, Tiling::strip(stage[0]));
        if constexpr (MAKES_DK)
            Tiling::start_dots(dots.dp, own_v, Tiling::strip(stage[1]));
    };
    auto add_step = [&](step_dots<Tiling> &dots, auto &stage, span queries, span keys) {
        auto row = [&](int query) { return stage.template padding<row_summary>(query); };
        Tiling::template await<MAKES_DK ? 1 : 0>(dots.qk);
        typename Tiling::dots p = scores<owner::KEYS>(dots.qk, queries, keys, plan);
        for_each_value(p, [&](int i, int, int query) {
            p.values[i] = exp2_approx(p.values[i] - row(query)->log_sum);
        });
        if constexpr (MAKES_DV)
            Tiling::start_adding(dv, p, Tiling::strip(stage[1]));
        if constexpr (MAKES_DK) {
            Tiling::template await<MAKES_DV ? 1 : 0>(dots.dp, p);
            for_each_value(p, [&](int i, int, int query) {
                p.values[i] *= dots.dp.values[i] - row(query)->mean_dp;
            });
            Tiling::start_adding(dk, p, Tiling::strip(stage[0]));
            Tiling::template await<0>(dk);
        }
        if constexpr (MAKES_DV)
            Tiling::template await<0>(dv);
    };
    for (int next = job.limb; next != NB_NO_LIMB;) {
        const nb_limb own = plan.limbs[job.limb], limb = plan.limbs[next];
        next = as_uniform(next + 1 < own.end ? next + 1 : NB_NO_LIMB);
        for_each_query_step<Tiling>(shared, t, {limb.first_row, limb.row_count},
                                    first + own.first_position - limb.first_position, plan,
                                    multiply, add_step);
        job = own_job<Tiling>(plan);
        first = job.first_key<Tiling>();
    }

    int slot = static_cast<int>(blockIdx.x) * plan.kv_head_count + kv_head;
    auto store = [&](nb_tensor whole, nb_tensor parts, const typename Tiling::sum &sum, int via) {
        if (t.part_count == 1)
            store_tile(Tiling::strip(job.rows_of<bf16>(whole, slot, D).from(first)), sum,
                       Tiling::strip(shared.tile[via]));
        else
            store_part(Tiling::strip(job.rows_of<float>(parts, slot, D).from(first)), sum);
    };
    if constexpr (MAKES_DK) {
        scale(dk, plan.softmax_scale);
        store(t.dk, t.dk_parts, dk, 0);
    }
    if constexpr (MAKES_DV)
        store(t.dv, t.dv_parts, dv, V);
}

/* -- The host's side -- */

int choose_part_count(int64_t tile_count, const schedule &plan)
{
    int64_t block_count = tile_count * plan.kv_head_count;
    return static_cast<int>(std::min<int64_t>(
        NB_CEIL_DIV(int64_t{NB_CUDA_DK_DV_BLOCKS}, block_count), plan.group_size));
}

template <class Tiling, key_sums Sums>
void enqueue_dk_dv(nb_stream *s, const backward_tensors &t, const schedule &plan)
{
    enqueue_jobs<Tiling>(s, "attention_backward (dk, dv)", attention_dk_dv<Tiling, Sums>, t, plan,
                         t.part_count);
}

/* Fills in the rest of t, from `summaries` on. */
template <class DqTiling, class DkDvTiling>
void enqueue_backward(nb_stream *s, backward_tensors t, const nb_attention *attention)
{
    constexpr int TILE_ROWS = DqTiling::TILE_ROWS;
    static_assert(DkDvTiling::TILE_ROWS == TILE_ROWS, "the kernels share a schedule");
    static_assert(TILE_ROWS * DqTiling::HEAD_SIZE <= NB_CUDA_ATTENTION_TILE_VALUES,
                  "what the scratch memory allows a block's part");
    arena scratch(s);
    const schedule plan = make_schedule(s, scratch, attention, t.q.rows, TILE_ROWS);
    t.summaries = static_cast<row_summary *>(
        scratch.take(NB_F32, t.q.rows * attention->head_count, NB_CUDA_ROW_SUMMARY_WORDS).data);
    t.part_count = choose_part_count(NB_CEIL_DIV(t.q.rows, TILE_ROWS), plan);
    int64_t part_cols = t.part_count > 1 ? t.part_count * t.k.cols : 0;
    t.dk_parts = scratch.take(NB_F32, t.k.rows, part_cols);
    t.dv_parts = scratch.take(NB_F32, t.k.rows, part_cols);

    enqueue_jobs<DqTiling>(s, "attention_backward (dq)", attention_dq<DqTiling>, t, plan,
                           plan.group_size);
    if constexpr (DkDvTiling::STRIP_COLS <= NB_CUDA_ATTENTION_STRIP_COLS) {
        enqueue_dk_dv<DkDvTiling, key_sums::BOTH>(s, t, plan);
    } else {
        enqueue_dk_dv<DkDvTiling, key_sums::DK>(s, t, plan);
        enqueue_dk_dv<sm90_dv_tiling, key_sums::DV>(s, t, plan);
    }
    if (t.part_count > 1) {
        const int64_t cols = t.k.cols;
        rearrangements sums;
        sums.add(sum_of_parts(t.dk, nb_tensor_cols(t.dk_parts, 0, cols), t.part_count, cols));
        sums.add(sum_of_parts(t.dv, nb_tensor_cols(t.dv_parts, 0, cols), t.part_count, cols));
        rearrange(s, sums);
    }
}

template <int D>
void choose_backward(nb_stream *s, const backward_tensors &t, const nb_attention *attention)
{
    if constexpr (suits_warpgroups(D)) {
        if (s->device->uses_wgmma)
            return enqueue_backward<sm90_dq_tiling<D>, sm90_dk_dv_tiling<D>>(s, t, attention);
    }
    enqueue_backward<dq_tiling<D>, dk_dv_tiling<D>>(s, t, attention);
}

void backward(nb_stream *s, const backward_tensors &t, const nb_attention *attention)
{
    if (t.q.rows == 0 ||
        !require_vectors(s, "attention",
                         {t.dq, t.dk, t.dv, t.d_o, t.o, t.q, t.k, t.v, t.unrotated}))
        return;
    nb_error err;
    if (!nb_cuda_with_head_size(attention->head_size, &err,
                                [&](auto d) { choose_backward<d()>(s, t, attention); }))
        refuse(s, "%s", err.message);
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
    if (!nb::require_rope(s, t->rope))
        return;
    auto queries = [&](nb_tensor qk) { return nb_tensor_cols(qk, 0, t->o.cols); };
    auto keys = [&](nb_tensor qk) { return nb_tensor_cols(qk, t->o.cols, t->v.cols); };
    nb::flash::backward(s,
                        {queries(dx), keys(dx), dv, d_o, t->o, t->log_sums, queries(t->qk),
                         keys(t->qk), t->v, t->x, t->rope},
                        &t->attention);
    const nb_rope of_keys = nb::rope_of_keys(t->rope);
    nb::rope_backward(s, keys(dx), keys(t->x), &of_keys);
}
