/* Flash attention's forward pass: O = softmax(S) V for S = scale Q K^T, without storing S. */
#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/attention/attention_schedule.cuh"
#include "kernels/cuda/rows/operations.cuh"
#include "kernels/cuda/rows/rope.cuh"

#include <type_traits>

namespace nb::flash
{
namespace
{

struct forward_tensors {
    nb_tensor o, log_sums, q, k, v;
    nb_rope rope = {}; /* unless it is zeroed, q has yet to go through it */
};

/* A softmax that sees its row a step at a time. For each of the lane's rows it keeps the largest
 * score so far, and sums that are relative to it. */
template <int D, int Bands> struct online_softmax {
    static constexpr int HALVES = 2 * Bands;
    float largest[HALVES];
    float sum[HALVES] = {};         /* of 2^(score - largest), over this lane's columns only */
    accumulator<D, Bands> out = {}; /* of 2^(score - largest) v */

    __device__ __forceinline__ online_softmax()
    {
#pragma unroll
        for (int half = 0; half < HALVES; half++)
            largest[half] = -INFINITY;
    }

    template <int Rows, class Values>
    __device__ __forceinline__ void add(accumulator<Rows, Bands> s, Values v)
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
        add_weighted_rows(out, to_operand(s), v);
    }

    /* Divides `out` by the sums, and stores each row's L = log2 of the sum of 2^score. */
    __device__ __forceinline__ void finish(global_rows<float> log_sums)
    {
        float inverse[HALVES];
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            float total = quad_sum(sum[half]);
            inverse[half] = __fdividef(1, total);
            int row = warp_row<Bands>() + half_row(half);
            if (row < log_sums.count && lane_index() % 4 == 0)
                *log_sums[row] = largest[half] + log2f(total);
        }
        for_each_value(out, [&](int i, int half, int) { out.values[i] *= inverse[half]; });
    }
};

/* Two bands of wide heads leave no registers for Q, which then stays beside the keys. */
template <int D, int Bands> constexpr bool HOLDS_Q = D * Bands <= 128;

/* `tile` has Q on its way in, and O on its way out. */
template <int D> union overlaid_memory {
    shared_block<TILE_ROWS, D> tile;
    key_stage<D> stages[2];
};

template <int D> struct adjacent_memory {
    shared_block<TILE_ROWS, D> tile;
    key_stage<D> stages[2];
};

template <int D, int Bands>
using forward_memory =
    std::conditional_t<HOLDS_Q<D, Bands>, overlaid_memory<D>, adjacent_memory<D>>;

/* As rope and then copy_rows, without the trip through global memory between them. */
template <int Threads, int D, int Stride>
__device__ __forceinline__ void load_through_rope(shared_rows<TILE_ROWS, D, Stride> to,
                                                  const forward_tensors &t, tile_job job, int head)
{
    for_each_vector<Threads, TILE_ROWS, D / 2>([&](int row, int pair) {
        int query = min(job.first_query() + row, job.example_length - 1);
        pairs q =
            rope_of(head_slice(t.rope, job.example_start + query, head, pair, true), t.q, t.rope);
        *reinterpret_cast<uint4 *>(to.at(row, pair)) = narrow(q.a);
        *reinterpret_cast<uint4 *>(to.at(row, pair + D / 2)) = narrow(q.b);
    });
}

/* A block for each tile of queries and each head. */
template <int D, int Bands>
__global__ void __launch_bounds__(THREADS<Bands>)
    attention_forward(forward_tensors t, schedule plan)
{
    auto &shared = *static_cast<forward_memory<D, Bands> *>(shared_memory());
    int block = static_cast<int>(blockIdx.x), head = block % plan.head_count;
    tile_job job = plan.jobs[block / plan.head_count];
    if (job.example_length == 0)
        return;
    int first = job.first_query();

    if (t.rope.head_size)
        load_through_rope<THREADS<Bands>>(shared.tile[0], t, job, head);
    else
        copy_rows<THREADS<Bands>>(shared.tile[0], job.rows_of<bf16>(t.q, head, D).from(first));
    await_copies();
    const auto own_q = [&] {
        if constexpr (HOLDS_Q<D, Bands>)
            return load_operand<Bands>(shared.tile[0]);
        else
            return shared.tile[0];
    }();

    online_softmax<D, Bands> softmax;
    for_each_key_step<Bands>(
        shared.stages, t.k, t.v, job, head, plan, [&](auto k, auto v, span queries, span keys) {
            softmax.add(scores<owner::QUERIES, Bands>(own_q, k, queries, keys, plan), v);
        });
    softmax.finish(job.rows_of<float>(t.log_sums, head, 1).from(first));
    store_tile(job.rows_of<bf16>(t.o, head, D).from(first), softmax.out, shared.tile[0]);
}

template <int D, int Bands>
void enqueue_forward(nb_stream *s, const forward_tensors &t, const schedule &plan)
{
    enqueue(s, "attention", attention_forward<D, Bands>,
            {plan.grid(plan.head_count), THREADS<Bands>, sizeof(forward_memory<D, Bands>)}, t,
            plan);
}

void forward(nb_stream *s, const forward_tensors &t, const nb_attention *attention)
{
    if (!require_vectors(s, "attention", {t.o, t.q, t.k, t.v, t.rope.rotations}))
        return;
    arena scratch(s);
    const schedule plan = make_schedule(s, scratch, attention, t.q.rows);
    NB_ASSERT(attention->head_size == 64 || attention->head_size == 128);
    /* With two bands a block has four warps, too few for a multiprocessor that holds only one. */
    if (attention->head_size == 64)
        enqueue_forward<64, 2>(s, t, plan);
    else if (2 * sizeof(forward_memory<128, 2>) < s->device->shared_limit_bytes)
        enqueue_forward<128, 2>(s, t, plan);
    else
        enqueue_forward<128, 1>(s, t, plan);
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
