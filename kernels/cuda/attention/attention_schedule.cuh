/* Which rows each attention block owns, and which rows it has to visit.
 *
 * Rows are counted from the start of their limb, and tiles and steps start there too. So a tree's
 * tiles, steps and masks are the same wherever it is packed. */
#pragma once

#include "kernels/cuda/attention/attention_tiling.cuh"
#include "kernels/cuda/runtime/scratch.cuh"

namespace nb::flash
{

/* -- Tiles -- */

struct limb_rows {
    int32_t first_row, row_count;

    /* Those of t, in the `width` columns of one head. */
    template <class T>
    __device__ __forceinline__ global_rows<T> rows_of(nb_tensor t, int head, int width) const
    {
        return {static_cast<T *>(t.data) + first_row * t.stride + head * width,
                static_cast<int>(t.stride), row_count};
    }
};

/* Within a limb, causal attention is a triangle. A tile of queries has `depth` tiles of keys before
 * it, and a tile of keys has `depth` tiles of queries after it. Either way, the deeper tile is the
 * longer job. A job without rows is spare. */
struct alignas(16) tile_job : limb_rows {
    int32_t depth, limb;

    template <class Tiling> __device__ __forceinline__ int first_query() const
    {
        return depth * Tiling::TILE_ROWS;
    }

    template <class Tiling> __device__ __forceinline__ int first_key() const
    {
        return ((row_count - 1) / Tiling::TILE_ROWS - depth) * Tiling::TILE_ROWS;
    }
};
static_assert(sizeof(tile_job) == NB_CUDA_TILE_JOB_WORDS * sizeof(int32_t));

/* What every kernel knows about its call. */
struct schedule {
    const nb_limb *limbs;
    const tile_job *jobs; /* deepest first */
    int job_count;
    int group_size, kv_head_count; /* a group of query heads shares a KV head */
    int window;                    /* never 0, nor more than the keys that there are */
    int cached_count;
    float softmax_scale;
};

/* Enqueues the listing of jobs, as only the device knows the limbs' lengths. */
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

/* This block's job, or a spare one. Reading it again after a walk saves registers during it. */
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

/* The steps of Rows rows that cover a span of a limb, and start at multiples of Rows within it.
 * From here on rows are the tensors' own, so that all limbs share a thread's pointers. */
template <int Rows> struct walk {
    int first, end;
    int tile_first; /* where the block's own tile would start, if it were part of this limb */

    __device__ __forceinline__ walk(int limb_start, span covered, int first_of_tile)
        : first(limb_start + covered.first / Rows * Rows), end(limb_start + covered.last + 1),
          tile_first(limb_start + first_of_tile)
    {
    }

    __device__ __forceinline__ int step_count() const
    {
        return NB_CEIL_DIV(end - first, Rows);
    }

    __device__ __forceinline__ limb_rows all_to_end() const
    {
        return {0, end};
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
    /* Only steps on the diagonal, on the window's edge or at a limb's end need the mask. */
    const bool is_short = Owner == owner::QUERIES && keys.last - keys.first < Dots::COLS - 1;
    if (is_short || !sees_all(queries, keys, plan.window)) {
        for_each_value(s, [&](int i, int half, int col) {
            int query = queries.first + (Owner == owner::QUERIES ? half_row(half) : col);
            int key = keys.first + (Owner == owner::QUERIES ? col : half_row(half));
            if (!sees(query, key, plan.window) || (Owner == owner::QUERIES && key > keys.last))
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

/* Streams the keys and values that a tile of queries can see: those of its own limb, and then of
 * each ancestor. A step is taken with multiply(dots, k, v) and use(dots, k, v, queries, keys),
 * where k and v are the warp's strips. */
template <class Tiling, class Dots, class Multiply, class Use>
__device__ __forceinline__ void for_each_key_step(block_memory<Tiling> &shared, nb_tensor k,
                                                  nb_tensor v, const schedule &plan,
                                                  Multiply multiply, Use use)
{
    for (int next = own_job<Tiling>(plan).limb; next != NB_NO_LIMB;) {
        const tile_job job = own_job<Tiling>(plan);
        const nb_limb limb = plan.limbs[next];
        next = limb.parent;
        /* Cached keys lengthen the one limb at its front. */
        const int key_count = plan.cached_count + limb.row_count;
        const int first = plan.cached_count + job.first_query<Tiling>() +
                          plan.limbs[job.limb].first_position - limb.first_position;
        const span seen = {max(first - plan.window + 1, 0),
                           min(first + Tiling::TILE_ROWS, key_count) - 1};
        if (seen.first > seen.last)
            return;
        const walk<Tiling::STEP_ROWS> all_keys(limb.first_row, seen, first);
        const limb_rows rows = all_keys.all_to_end();
        const global_rows<bf16> k_rows = rows.rows_of<bf16>(k, kv_head_index(), Tiling::HEAD_SIZE);
        const global_rows<bf16> v_rows = rows.rows_of<bf16>(v, kv_head_index(), Tiling::HEAD_SIZE);
        /* A warp past the end of the queries' limb is put before all keys, where it sees none. */
        const bool is_idle = Tiling::SKIPS_UNSEEN_STEPS &&
                             job.first_query<Tiling>() + warp_row<Tiling::BANDS>() >= job.row_count;
        const int own_first =
            is_idle ? -Tiling::TILE_ROWS : all_keys.tile_first + warp_row<Tiling::BANDS>();
        const span queries = {own_first, own_first + Tiling::BANDS * BAND_ROWS - 1};
        Tiling::stream(
            shared.stages, all_keys.step_count(),
            [&](auto &stage, int step) {
                Tiling::copy(stage[0], k_rows, all_keys.first + step * Tiling::STEP_ROWS);
                Tiling::copy(stage[1], v_rows, all_keys.first + step * Tiling::STEP_ROWS);
            },
            [&](auto &stage, int step, auto meanwhile) {
                auto k_step = Tiling::strip(stage[0]), v_step = Tiling::strip(stage[1]);
                const int first_key = all_keys.first + step * Tiling::STEP_ROWS;
                const span keys = {first_key, min(first_key + Tiling::STEP_ROWS, all_keys.end) - 1};
                take_step<Tiling, Dots>(
                    shared, sees_any(queries, keys, plan.window),
                    [&](Dots &dots) { multiply(dots, k_step, v_step); }, meanwhile,
                    [&](Dots &dots) { use(dots, k_step, v_step, queries, keys); });
            });
    }
}

} // namespace nb::flash
