/* Flash attention's forward pass: O = softmax(S) V for S = Q K^T / sqrt(d), without storing S. */
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/attention_schedule.cuh"

namespace nb::flash
{
namespace
{

/* A softmax that sees its row a step at a time. For each of the lane's two rows it keeps the
 * largest score so far, and sums that are relative to it. */
template <int D> struct online_softmax {
    float largest[2] = {-INFINITY, -INFINITY};
    float sum[2] = {};       /* of 2^(score - largest), over this lane's columns only */
    accumulator<D> out = {}; /* of 2^(score - largest) v */

    template <int Rows>
    __device__ __forceinline__ void add(accumulator<Rows> s, const shared_rows<Rows, D> &v)
    {
        /* fmaxf passes over a NaN, which still reaches the sums through its own weight. */
        float new_largest[2] = {largest[0], largest[1]};
        for_each_value<Rows>([&](int i, int half, int) {
            new_largest[half] = fmaxf(new_largest[half], s.values[i]);
        });

        float shift[2], shrink[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            new_largest[half] = quad_max(new_largest[half]);
            /* A window may have hidden all keys from this row so far, and -inf - -inf is NaN. */
            shift[half] = new_largest[half] == -INFINITY ? 0 : new_largest[half];
            shrink[half] = exp2_approx(largest[half] - shift[half]);
            largest[half] = new_largest[half];
            sum[half] *= shrink[half];
        }
        for_each_value<D>([&](int i, int half, int) { out.values[i] *= shrink[half]; });

        for_each_value<Rows>([&](int i, int half, int) {
            s.values[i] = exp2_approx(s.values[i] - shift[half]);
            sum[half] += s.values[i];
        });
        add_weighted_rows(out, s, v);
    }

    /* Divides `out` by the sums, and stores each row's L = log2 of the sum of 2^score. */
    __device__ __forceinline__ void finish(global_rows<float> log_sums)
    {
        float inverse[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float total = quad_sum(sum[half]);
            inverse[half] = __fdividef(1, total);
            int row = warp_row() + half_row(half);
            if (row < log_sums.count && lane_index() % 4 == 0)
                *log_sums[row] = largest[half] + log2f(total);
        }
        for_each_value<D>([&](int i, int half, int) { out.values[i] *= inverse[half]; });
    }
};

template <int D> union forward_memory {
    shared_rows<TILE_ROWS, D> tile; /* Q on its way in, O on its way out */
    key_stage<D> stages[2];
};

/* A block for each tile of queries and each head. */
template <int D>
__global__ void __launch_bounds__(THREADS)
    attention_forward(nb_tensor o, nb_tensor log_sums, nb_tensor q, nb_tensor k, nb_tensor v,
                      schedule plan)
{
    auto &shared = *static_cast<forward_memory<D> *>(shared_memory());
    int block = static_cast<int>(blockIdx.x), head = block % plan.head_count;
    tile_job job = plan.jobs[block / plan.head_count];
    if (job.example_length == 0)
        return;
    int first = job.first_query();

    copy_rows(shared.tile, job.rows_of<bf16>(q, head, D).from(first));
    await_copies();
    operand<D> own_q = load_operand(shared.tile);

    online_softmax<D> softmax;
    for_each_key_step(shared.stages, k, v, job, head, plan,
                      [&](const key_stage<D> &stage, span queries, span keys) {
                          softmax.add(scores<owner::QUERIES>(own_q, stage.k, queries, keys, plan),
                                      stage.v);
                      });
    softmax.finish(job.rows_of<float>(log_sums, head, 1).from(first));
    store_tile(job.rows_of<bf16>(o, head, D).from(first), softmax.out, shared.tile);
}

template <int D>
void enqueue_forward(nb_stream *s, nb_tensor o, nb_tensor log_sums, nb_tensor q, nb_tensor k,
                     nb_tensor v, const schedule &plan)
{
    enqueue(s, "attention", attention_forward<D>,
            {plan.grid(plan.head_count), THREADS, sizeof(forward_memory<D>)}, o, log_sums, q, k, v,
            plan);
}

} // namespace
} // namespace nb::flash

void nb_cuda_attention(nb_stream *s, nb_tensor o, nb_tensor log_sums, nb_tensor q, nb_tensor k,
                       nb_tensor v, const nb_attention *attention)
{
    using namespace nb::flash;
    if (!nb::require_vectors(s, "attention", {o, q, k, v}))
        return;
    nb::arena scratch(s);
    auto forward = attention->head_size == 64 ? enqueue_forward<64> : enqueue_forward<128>;
    forward(s, o, log_sums, q, k, v, make_schedule(s, scratch, attention, q.rows));
}
