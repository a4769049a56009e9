/* Which rows each attention block owns, and which rows it has to visit.
 *
 * Rows are counted from the start of their example, and tiles start there too. So an example's
 * tiles, steps and masks are the same wherever it is packed. */
#pragma once

#include "kernels/cuda/attention/attention_tiling.cuh"
#include "kernels/cuda/runtime/scratch.cuh"

namespace nb::flash
{

/* -- Tiles -- */

/* Causal attention is a triangle. A tile of queries has `depth` tiles of keys before it, and a tile
 * of keys has `depth` tiles of queries after it. Either way, the deeper tile is the longer job. */
struct tile_job {
    int32_t example_start, example_length; /* a length of 0 marks a spare job */
    int32_t depth;

    template <class Tiling> __device__ __forceinline__ int first_query() const
    {
        return depth * Tiling::TILE_ROWS;
    }

    template <class Tiling> __device__ __forceinline__ int first_key() const
    {
        return ((example_length - 1) / Tiling::TILE_ROWS - depth) * Tiling::TILE_ROWS;
    }

    /* The example's rows of t, in the `width` columns of one head. */
    template <class T>
    __device__ __forceinline__ global_rows<T> rows_of(nb_tensor t, int head, int width) const
    {
        return {static_cast<T *>(t.data) + example_start * t.stride + head * width,
                static_cast<int>(t.stride), example_length};
    }
};
static_assert(sizeof(tile_job) == NB_CUDA_TILE_JOB_WORDS * sizeof(int32_t));

/* What every kernel knows about its call. */
struct schedule {
    const tile_job *jobs; /* deepest first */
    int job_count;
    int group_size, kv_head_count; /* a group of query heads shares a KV head */
    int window;                    /* never 0, nor more than the keys that there are */
    int cached_count;
    float softmax_scale;
};

/* Enqueues the listing of jobs, as only the device knows the examples' lengths. */
schedule make_schedule(nb_stream *s, arena &scratch, const nb_attention *attention,
                       int64_t token_count, int tile_rows);

/* Enqueues `share_count` blocks for each KV head and each job, which are the grid's x, y and z. So
 * the longest jobs start first, the blocks that read the same keys run together, and a block needs
 * no registers to remember which it is. */
template <class Tiling, class Tensors>
void enqueue_jobs(nb_stream *s, const char *name, void (*kernel)(Tensors, schedule),
                  const Tensors &t, schedule plan, int share_count)
{
    constexpr int MOST_JOBS = 65535; /* a grid's z ends there */
    static_assert(sizeof(block_memory<Tiling>) <= Tiling::SHARED_LIMIT_BYTES);
    while (plan.job_count > 0) {
        int job_count = NB_MIN(plan.job_count, MOST_JOBS);
        dim3 grid(static_cast<unsigned>(share_count), static_cast<unsigned>(plan.kv_head_count),
                  static_cast<unsigned>(job_count));
        dim3 block(Tiling::STRIP_THREADS, Tiling::STRIPS);
        enqueue(s, name, kernel, {grid, block, sizeof(block_memory<Tiling>)}, t, plan);
        plan.jobs += job_count;
        plan.job_count -= job_count;
    }
}

__device__ __forceinline__ int kv_head_index()
{
    return static_cast<int>(blockIdx.y);
}

/* The first, and for a block that owns queries the only one, that this block works on. */
__device__ __forceinline__ int query_head_index(const schedule &plan)
{
    return kv_head_index() * plan.group_size + static_cast<int>(blockIdx.x);
}

/* This block's job, or a spare one. */
template <class Tiling> __device__ __forceinline__ tile_job own_job(const schedule &plan)
{
    if (!Tiling::IS_COMPILED)
        __trap(); /* and nothing after it is compiled for this card */
    return plan.jobs[blockIdx.z];
}

/* -- Masks -- */

/* Positions first to last, both included. */
struct span {
    int first, last;
};

__device__ __forceinline__ bool sees(int query, int key, int window)
{
    /* As unsigned, a distance below zero is larger than any window. */
    return static_cast<unsigned>(query - key) < static_cast<unsigned>(window);
}

__device__ __forceinline__ bool sees_any(span queries, span keys, int window)
{
    return keys.first <= queries.last && queries.first - keys.last < window;
}

__device__ __forceinline__ bool sees_all(span queries, span keys, int window)
{
    return keys.last <= queries.first && queries.last - keys.first < window;
}

/* The steps of Rows rows that cover a span. They start at multiples of Rows. */
template <int Rows> struct steps {
    int first_row, count;

    __device__ __forceinline__ explicit steps(span rows)
        : first_row(rows.first / Rows * Rows), count((rows.last - first_row) / Rows + 1)
    {
    }

    __device__ __forceinline__ span operator[](int step) const
    {
        int first = first_row + step * Rows;
        return {first, first + Rows - 1};
    }
};

/* -- Scores -- */

constexpr float LOG2_E = 1.4426950408889634F;

enum class owner { QUERIES, KEYS };

/* From the dot products of the warp's rows with the step's, scaled scores in base 2, and -inf where
 * the mask hides one: S for the owner of queries, and its transpose for the owner of keys. */
template <owner Owner, class Dots>
__device__ __forceinline__ Dots scores(Dots s, span queries, span keys, const schedule &plan)
{
    /* Never fused with what follows, so that every kernel rounds a score in the same way. */
    for_each_value(s, [&](int i, int, int) {
        s.values[i] = __fmul_rn(s.values[i], plan.softmax_scale * LOG2_E);
    });
    /* Only steps on the diagonal or on the window's edge need the mask. */
    if (!sees_all(queries, keys, plan.window)) {
        for_each_value(s, [&](int i, int half, int col) {
            int query = queries.first + (Owner == owner::QUERIES ? half_row(half) : col);
            int key = keys.first + (Owner == owner::QUERIES ? col : half_row(half));
            if (!sees(query, key, plan.window))
                s.values[i] = -INFINITY;
        });
    }
    return s;
}

/* -- Walks -- */

/* A step of a walk, for the whole block. A warp that sees anything of it starts its strip's dot
 * products with multiply(dots), and gives those of the whole head to use(dots). */
template <class Tiling, class Dots, class Multiply, class Meanwhile, class Use>
__device__ __forceinline__ void take_step(block_memory<Tiling> &shared, bool is_seen,
                                          Multiply multiply, Meanwhile meanwhile, Use use)
{
    const bool is_active = is_seen || !Tiling::SKIPS_UNSEEN_STEPS;
    Dots dots;
    if (Tiling::SKIPS_UNSEEN_STEPS)
        dots = {};
    if (is_active)
        multiply(dots);
    meanwhile();
    shared.add_up_strips(dots, is_active);
    if (is_active)
        use(dots);
}

/* Streams the keys and values that a tile of queries can see. Each step is taken with
 * multiply(dots, k, v) and use(dots, k, v, queries, keys), where k and v are the warp's strips. */
template <class Tiling, class Dots, class Multiply, class Use>
__device__ __forceinline__ void for_each_key_step(block_memory<Tiling> &shared, nb_tensor k,
                                                  nb_tensor v, tile_job job, const schedule &plan,
                                                  Multiply multiply, Use use)
{
    /* Cached keys lengthen the example at its front. */
    int first = plan.cached_count + job.first_query<Tiling>();
    job.example_length += plan.cached_count;
    global_rows<bf16> k_rows = job.rows_of<bf16>(k, kv_head_index(), Tiling::HEAD_SIZE);
    global_rows<bf16> v_rows = job.rows_of<bf16>(v, kv_head_index(), Tiling::HEAD_SIZE);

    int own_first = first + warp_row<Tiling::BANDS>();
    span queries = {own_first, own_first + Tiling::BANDS * BAND_ROWS - 1};
    steps<Tiling::STEP_ROWS> keys(
        {max(first - plan.window + 1, 0), min(first + Tiling::TILE_ROWS, job.example_length) - 1});
    Tiling::stream(
        shared.stages, keys.count,
        [&](auto &stage, int step) {
            Tiling::copy(stage[0], k_rows, keys[step].first);
            Tiling::copy(stage[1], v_rows, keys[step].first);
        },
        [&](auto &stage, int step, auto meanwhile) {
            auto k_step = Tiling::strip(stage[0]), v_step = Tiling::strip(stage[1]);
            take_step<Tiling, Dots>(
                shared,
                queries.first < job.example_length && sees_any(queries, keys[step], plan.window),
                [&](Dots &dots) { multiply(dots, k_step, v_step); }, meanwhile,
                [&](Dots &dots) { use(dots, k_step, v_step, queries, keys[step]); });
        });
}

} // namespace nb::flash
