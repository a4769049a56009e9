/* Flash attention's forward pass: O = softmax(S) V for S = scale Q K^T, without storing S. */
#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/attention/attention_rope.cuh"
#include "kernels/cuda/products/decoders.cuh"
#include "kernels/cuda/rows/operations.cuh"

namespace nb::flash
{
namespace
{

struct forward_tensors {
    nb_tensor o, log_sums, q, k, v;
    nb_rope rope = {}; /* unless it is zeroed, q has yet to go through it */
    nb_weight sinks = {};
};

/* A softmax that sees its row a step at a time. For each of the lane's rows it keeps the largest
 * score so far, and sums that are relative to it. */
template <class Tiling> struct online_softmax {
    static constexpr int HALVES = 2 * Tiling::BANDS;
    float largest[HALVES];
    float sum[HALVES];             /* of 2^(score - largest), over this lane's columns only */
    typename Tiling::sum out = {}; /* of 2^(score - largest) v */

    /* It starts from a sink's score, which one lane of a row counts. L then includes the sink, so
     * the backward pass needs nothing more. A score of -inf is no sink: the first step shrinks it
     * to 0. */
    __device__ __forceinline__ explicit online_softmax(float sink)
    {
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            largest[half] = sink;
            sum[half] = lane_index() % 4 == 0 ? 1 : 0;
        }
    }

    template <class Values> __device__ __forceinline__ void add(typename Tiling::dots s, Values v)
    {
        /* fmaxf passes over a NaN, which still reaches the sums through its own weight. */
        float old_largest[HALVES], shift[HALVES], shrink[HALVES];
#pragma unroll
        for (int half = 0; half < HALVES; half++)
            old_largest[half] = largest[half];
        for_each_value(
            s, [&](int i, int half, int) { largest[half] = fmaxf(largest[half], s.values[i]); });

#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            largest[half] = quad_max(largest[half]);
            /* A window may have hidden all keys from this row so far, and -inf - -inf is NaN. */
            shift[half] = largest[half] == -INFINITY ? 0 : largest[half];
            shrink[half] = exp2_approx(old_largest[half] - shift[half]);
            sum[half] *= shrink[half];
        }
        for_each_value(out, [&](int i, int half, int) { out.values[i] *= shrink[half]; });

        for_each_value(s, [&](int i, int half, int) {
            s.values[i] = exp2_approx(s.values[i] - shift[half]);
            sum[half] += s.values[i];
        });
        Tiling::start_adding(out, s, v);
        Tiling::template await<0>(out);
    }

    /* Divides `out` by the sums, and stores each row's L = log2 of the sum of 2^score. */
    __device__ __forceinline__ void finish(global_rows<float> log_sums)
    {
        float inverse[HALVES];
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            float total = quad_sum(sum[half]);
            inverse[half] = __fdividef(1, total);
            int row = warp_row<Tiling::BANDS>() + half_row(half);
            if (row < log_sums.count && lane_index() % 4 == 0 && Tiling::strip_index() == 0)
                *log_sums[row] = largest[half] + log2f(total);
        }
        for_each_value(out, [&](int i, int half, int) { out.values[i] *= inverse[half]; });
    }
};

/* The operand is Q, and the sum is O. */
template <int D, int Bands> using forward_tiling = warp_tiling<D, Bands, 1, 1>;
template <int D> using sm90_forward_tiling = warpgroup_tiling<D, 1, D <= 128 ? 128 : 64, D <= 128>;

/* A block for each tile of queries and each head. */
template <class Tiling>
__global__ void __launch_bounds__(Tiling::THREADS)
    attention_forward(forward_tensors t, schedule plan)
{
    constexpr int D = Tiling::HEAD_SIZE;
    auto &shared = *static_cast<block_memory<Tiling> *>(shared_memory());
    int head = query_head_index(plan);
    tile_job job = own_job<Tiling>(plan);
    if (job.row_count == 0)
        return;
    int first = job.first_query<Tiling>();

    if (t.rope.head_size)
        load_through_rope<Tiling>(shared.tile[0], t.q, t.rope, job, head);
    else
        Tiling::copy(shared.tile[0], job.rows_of<bf16>(t.q, head, D), first);
    await_copies();
    const auto own_q = shared.own(0);

    online_softmax<Tiling> softmax(value_or(t.sinks, head, -INFINITY) * LOG2_E);
    for_each_key_step<Tiling, typename Tiling::dots>(
        shared, t.k, t.v, plan,
        [&](auto &dots, auto k, auto) { Tiling::start_dots(dots, own_q, k); },
        [&](auto &dots, auto, auto v, span queries, span keys) {
            Tiling::template await<0>(dots);
            softmax.add(scores<owner::QUERIES>(dots, queries, keys, plan), v);
        });
    job = own_job<Tiling>(plan);
    first = job.first_query<Tiling>();
    softmax.finish(job.rows_of<float>(t.log_sums, head, 1).from(first));
    store_tile(Tiling::strip(job.rows_of<bf16>(t.o, head, D).from(first)), softmax.out,
               Tiling::strip(shared.tile[0]));
}

template <class Tiling>
void enqueue_forward(nb_stream *s, const forward_tensors &t, const nb_attention *attention)
{
    arena scratch(s);
    const schedule plan = make_schedule(s, scratch, attention, t.q.rows, Tiling::TILE_ROWS);
    enqueue_jobs<Tiling>(s, "attention", attention_forward<Tiling>, t, plan, plan.group_size);
}

template <int D>
void choose_forward(nb_stream *s, const forward_tensors &t, const nb_attention *attention)
{
    if constexpr (suits_warpgroups(D)) {
        if (s->device->uses_wgmma)
            return enqueue_forward<sm90_forward_tiling<D>>(s, t, attention);
    }
    using two_bands = forward_tiling<D, 2>;
    /* With Q beside the stages, a small card's multiprocessor holds only one block, and its four
     * warps would be too few. */
    if constexpr (!two_bands::HOLDS_OPERANDS) {
        if (2 * sizeof(block_memory<two_bands>) >= s->device->shared_limit_bytes)
            return enqueue_forward<forward_tiling<D, 1>>(s, t, attention);
    }
    enqueue_forward<two_bands>(s, t, attention);
}

void forward(nb_stream *s, forward_tensors t, const nb_attention *attention)
{
    assert_unquantized(attention->sinks);
    t.sinks = attention->sinks;
    if (!require_vectors(s, "attention", {t.o, t.q, t.k, t.v}))
        return;
    nb_error err;
    if (!nb_cuda_with_head_size(attention->head_size, &err,
                                [&](auto d) { choose_forward<d()>(s, t, attention); }))
        refuse(s, "%s", err.message);
}

} // namespace
} // namespace nb::flash

void nb_cuda_attention(nb_stream *s, nb_tensor o, nb_tensor log_sums, nb_tensor q, nb_tensor k,
                       nb_tensor v, const nb_attention *attention)
{
    nb::flash::forward(s, {o, log_sums, q, k, v}, attention);
}

/* Every tile of queries reads the keys, so they are rotated once, in a pass of their own. */
void nb_cuda_rope_attention(nb_stream *s, const nb_rope_attention *t)
{
    const nb_tensor q = nb_tensor_cols(t->x, 0, t->o.cols);
    const nb_tensor k = nb_tensor_cols(t->qk, t->o.cols, t->v.cols);
    const nb_rope of_keys = nb::rope_of_keys(t->rope);
    nb::rope(s, k, nb_tensor_cols(t->x, t->o.cols, t->v.cols), &of_keys);
    nb::flash::forward(s, {t->o, t->log_sums, q, k, t->v, t->rope}, &t->attention);
}
