/* Attention of one query for each text. Reading the caches bounds it, so it needs no tensor cores.
 *
 * A text's keys are cut into parts, and a warp takes one part for a few query heads that share
 * those keys. Its lanes lie along a head, and several keys lie side by side where a head is narrow.
 * A second kernel joins the parts' softmaxes, in order. */
#include <algorithm>

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/runtime/scratch.cuh"

namespace nb
{
namespace
{

constexpr int BLOCK_WARPS = 4, BLOCK_THREADS = BLOCK_WARPS * WARP_LANES;
constexpr int SHORTEST_PART = 32;
/* That a lane asks for before it needs the first. */
constexpr int KEYS_IN_FLIGHT = 4;

struct cached_attention {
    nb_tensor o, q, k, v;
    /* fp32, with a row for each text, head and part: the sum of 2^(score - largest) v, then the
     * largest score, then the sum of the powers. */
    nb_tensor parts;
    nb_key_ranges ranges;
    nb_weight sinks;
    int head_count, group_size, head_size, window;
    int key_lanes; /* the lanes that share a key: a power of two */
    int part_count;
    float scale; /* to scores in base 2 */

    __device__ float *part_of(int text, int head, int part) const
    {
        return at<float>(parts, (int64_t{text} * head_count + head) * part_count + part, 0);
    }
};

constexpr float LOG2_E = 1.4426950408889634F;
/* Finite, so that a lane which has seen no key adds zero. */
constexpr float NO_SCORE = -1e30F;

/* One query head's softmax over the keys that a lane has seen, for the lane's columns. */
template <int Vectors> struct running_softmax {
    float largest = NO_SCORE, sum = 0;
    float8 out[Vectors] = {};

    __device__ __forceinline__ void raise_to(float score)
    {
        const float shrink = exp2_approx(largest - score);
        largest = score;
        sum *= shrink;
#pragma unroll
        for (int i = 0; i < Vectors * VECTOR_VALUES; i++)
            out[i / VECTOR_VALUES][i % VECTOR_VALUES] *= shrink;
    }

    /* Adds that of the lane at this distance. */
    __device__ __forceinline__ void join(int distance)
    {
        raise_to(fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance)));
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
#pragma unroll
        for (int i = 0; i < Vectors * VECTOR_VALUES; i++) {
            float &value = out[i / VECTOR_VALUES][i % VECTOR_VALUES];
            value += __shfl_xor_sync(ALL_LANES, value, distance);
        }
    }
};

/* The grid's x counts groups of parts, y the runs of Heads within each KV head, and z the texts. */
template <int Vectors, int Heads>
__global__ void __launch_bounds__(BLOCK_THREADS, 2) attend_to_parts(const cached_attention a)
{
    const int lane = static_cast<int>(threadIdx.x), text = static_cast<int>(blockIdx.z);
    const int part = static_cast<int>(blockIdx.x * BLOCK_WARPS + threadIdx.y);
    const int runs = NB_CEIL_DIV(a.group_size, Heads), run = static_cast<int>(blockIdx.y);
    const int kv_head = run / runs, first_head = kv_head * a.group_size + run % runs * Heads;
    const int last_head = (kv_head + 1) * a.group_size - 1;
    if (part >= a.part_count)
        return;

    const int text_end = *at<int32_t>(a.ranges.last_rows, 0, text) + 1;
    const int text_first = max(*at<int32_t>(a.ranges.first_rows, 0, text), text_end - a.window);
    const int part_length = NB_CEIL_DIV(text_end - text_first, a.part_count);
    const int first = text_first + part * part_length, end = min(first + part_length, text_end);
    const int col = lane % a.key_lanes * Vectors * VECTOR_VALUES;
    const int side_by_side = WARP_LANES / a.key_lanes;
    const bool has_cols = col < a.head_size;

    float8 q[Heads][Vectors] = {};
#pragma unroll
    for (int i = 0; has_cols && i < Heads * Vectors; i++)
        q[i / Vectors][i % Vectors] =
            load(at<bf16>(a.q, text,
                          min(first_head + i / Vectors, last_head) * a.head_size + col +
                              i % Vectors * VECTOR_VALUES));

    running_softmax<Vectors> softmax[Heads];
    for (int step = first; step < end; step += KEYS_IN_FLIGHT * side_by_side) {
        auto key_at = [&](int n) { return step + n * side_by_side + lane / a.key_lanes; };
        uint4 k[KEYS_IN_FLIGHT][Vectors] = {}, v[KEYS_IN_FLIGHT][Vectors] = {};
#pragma unroll
        for (int i = 0; i < KEYS_IN_FLIGHT * Vectors; i++) {
            const int n = i / Vectors,
                      own_col = kv_head * a.head_size + col + i % Vectors * VECTOR_VALUES;
            if (has_cols && key_at(n) < end) {
                k[n][i % Vectors] = load_bits(at<bf16>(a.k, key_at(n), own_col));
                v[n][i % Vectors] = load_bits(at<bf16>(a.v, key_at(n), own_col));
            }
        }
#pragma unroll
        for (int h = 0; h < Heads; h++) {
            float scores[KEYS_IN_FLIGHT], largest = softmax[h].largest;
#pragma unroll
            for (int n = 0; n < KEYS_IN_FLIGHT; n++) {
                float product = 0;
#pragma unroll
                for (int i = 0; i < Vectors; i++)
                    product += dot(q[h][i], widen(k[n][i]));
                product = lane_reduce(sum_of{}, product, a.key_lanes);
                scores[n] = key_at(n) < end ? product * a.scale : -INFINITY;
                largest = fmaxf(largest, scores[n]);
            }
            softmax[h].raise_to(largest);
#pragma unroll
            for (int n = 0; n < KEYS_IN_FLIGHT; n++) {
                const float power = exp2_approx(scores[n] - largest);
                softmax[h].sum += power;
#pragma unroll
                for (int i = 0; i < Vectors; i++)
                    add_scaled(softmax[h].out[i], power, widen(v[n][i]));
            }
        }
    }

#pragma unroll
    for (int h = 0; h < Heads; h++) {
        for (int distance = a.key_lanes; distance < WARP_LANES; distance *= 2)
            softmax[h].join(distance);
        if (first_head + h > last_head || lane >= a.key_lanes || !has_cols)
            continue;
        float *to = a.part_of(text, first_head + h, part);
#pragma unroll
        for (int i = 0; i < Vectors; i++)
            store(to + col + i * VECTOR_VALUES, softmax[h].out[i]);
        if (lane == 0)
            store(to + a.head_size, float8{{softmax[h].largest, softmax[h].sum}});
    }
}

/* A thread for each vector of o. */
__global__ void join_attention_parts(vector_grid grid, const cached_attention a)
{
    if (grid.col() >= grid.cols)
        return;
    const int text = static_cast<int>(grid.row()),
              head = static_cast<int>(grid.col()) / a.head_size;
    const int col = static_cast<int>(grid.col()) % a.head_size;
    running_softmax<1> softmax;
    if (a.sinks.format)
        softmax = {value_or(a.sinks, head, 0) * LOG2_E, 1};
    for (int part = 0; part < a.part_count; part++) {
        const float *from = a.part_of(text, head, part);
        const float largest = from[a.head_size];
        softmax.raise_to(fmaxf(softmax.largest, largest));
        const float shrink = exp2_approx(largest - softmax.largest);
        softmax.sum += shrink * from[a.head_size + 1];
        add_scaled(softmax.out[0], shrink, load(from + col));
    }
    float8 o = {};
    add_scaled(o, __fdividef(1, softmax.sum), softmax.out[0]);
    store(at<bf16>(a.o, text, grid.col()), o);
}

template <int Vectors, int Heads> void enqueue_parts(nb_stream *s, cached_attention a)
{
    for (a.key_lanes = 1; a.key_lanes * Vectors * VECTOR_VALUES < a.head_size;)
        a.key_lanes *= 2;
    const int run_count = a.head_count / a.group_size * NB_CEIL_DIV(a.group_size, Heads);
    const dim3 grid(static_cast<unsigned>(NB_CEIL_DIV(a.part_count, BLOCK_WARPS)),
                    static_cast<unsigned>(run_count), static_cast<unsigned>(a.q.rows));
    enqueue(s, "attend_to_caches", attend_to_parts<Vectors, Heads>,
            {grid, dim3(WARP_LANES, BLOCK_WARPS)}, a);
}

} // namespace
} // namespace nb

void nb_cuda_attend_to_caches(nb_stream *s, nb_tensor o, nb_tensor q, nb_tensor k, nb_tensor v,
                              const nb_key_ranges *ranges, const nb_attention *attention)
{
    using namespace nb;
    assert_unquantized(attention->sinks);
    if (!require_vectors(s, "attend_to_caches", {o, q, k, v}))
        return;
    const int window = attention->window ? attention->window : ranges->most_keys;
    const int part_count =
        std::min({NB_CEIL_DIV(std::min(ranges->most_keys, window), SHORTEST_PART),
                  int{NB_CUDA_PARTS_OF_A_CACHE}, NB_CUDA_CACHE_PARTS / static_cast<int>(q.rows)});
    arena scratch(s);
    const cached_attention a = {
        .o = o,
        .q = q,
        .k = k,
        .v = v,
        .parts = scratch.take(NB_F32, q.rows * attention->head_count * part_count,
                              attention->head_size + VECTOR_VALUES),
        .ranges = *ranges,
        .sinks = attention->sinks,
        .head_count = attention->head_count,
        .group_size = attention->head_count / attention->kv_head_count,
        .head_size = attention->head_size,
        .window = window,
        .key_lanes = 0,
        .part_count = part_count,
        .scale = attention->softmax_scale * LOG2_E,
    };
    if (a.head_size <= WARP_LANES * VECTOR_VALUES)
        enqueue_parts<1, 4>(s, a);
    else
        enqueue_parts<2, 2>(s, a);
    const vector_grid grid(o.rows, o.cols);
    enqueue(s, "attend_to_caches", join_attention_parts, grid.geometry(), grid, a);
}
