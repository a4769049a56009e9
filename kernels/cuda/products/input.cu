/* A block owns 16 whole rows of x, and its warps share out the columns. So the block knows each
 * row's norm and largest value, and u needs no sum between blocks.
 *
 * As a sum may take its terms in any order, a lane's vector of x serves as its part of two A
 * fragments, and the same vector of a row of A as its part of two B fragments. Both come straight
 * from global memory. */
#include "kernels/cuda/products/input.cuh"

#include "kernels/cuda/primitives/tile.cuh"
#include "kernels/cuda/products/addend_terms.cuh"
#include "kernels/cuda/rows/rms_norm.cuh"

namespace nb
{
namespace
{

/* A quad's vectors make a run. Two at a time are a cache line, and keep enough loads under way. */
constexpr int RUN_COLS = 4 * VECTOR_VALUES, RUNS = 2, WARP_COLS = RUNS * RUN_COLS;
constexpr int RANK_TILES = NB_CUDA_LOW_RANK / 8;
/* Of a row of sums in shared memory: eight rows of a quad's pairs then meet in no bank. */
constexpr int SUM_STRIDE = NB_CUDA_LOW_RANK + 8;

struct input_job {
    nb_tensor x, packed_u;
    nb_tensor a[NB_MAX_LINEAR_PARTS], u[NB_MAX_LINEAR_PARTS];
    dropout_mask masks[NB_MAX_LINEAR_PARTS];
    int part_count, padded_rank;
    float kept_scale;
    fp8_rows fp8_x;
};

/* A lane's two rows. One past the end repeats the last, and its results are never stored. */
struct lane_rows {
    int64_t index[2];
    bool is_inside[2];

    __device__ explicit lane_rows(int64_t row_count)
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int64_t row = int64_t{blockIdx.x} * BAND_ROWS + half_row(half);
            is_inside[half] = row < row_count;
            index[half] = NB_MIN(row, row_count - 1);
        }
    }
};

__device__ __forceinline__ int warp_index()
{
    return thread_index() / WARP_LANES;
}

__device__ __forceinline__ int warp_count()
{
    return static_cast<int>(blockDim.x) / WARP_LANES;
}

/* The lane's vectors of its two rows, in a warp's columns. Past the rows' end they are zeros. */
struct patch {
    int64_t first_col;
    int64_t cols[RUNS]; /* of a vector that exists */
    bool has_col[RUNS];
    uint4 bits[RUNS][2];
};

/* Calls visit(patch) for each of the warp's patches, which the source fills. */
template <class Source, class Visit>
__device__ __forceinline__ void for_each_patch(int64_t col_count, const Source &source,
                                               const lane_rows &rows, Visit visit)
{
    patch p;
    for (p.first_col = warp_index() * WARP_COLS; p.first_col < col_count;
         p.first_col += warp_count() * WARP_COLS) {
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            int64_t col = p.first_col + run * RUN_COLS + lane_index() % 4 * VECTOR_VALUES;
            p.has_col[run] = col < col_count;
            /* A branch around a load would hold up the next one. */
            p.cols[run] = p.has_col[run] ? col : 0;
        }
        source.fill(p, rows);
#pragma unroll
        for (int i = 0; i < 2 * RUNS; i++)
            p.bits[i / 2][i % 2] = p.has_col[i / 2] ? p.bits[i / 2][i % 2] : uint4{};
        visit(p);
    }
}

/* Sets each vector to make(half, col). */
template <class Make> __device__ __forceinline__ void fill_each(patch &p, Make make)
{
#pragma unroll
    for (int i = 0; i < 2 * RUNS; i++)
        p.bits[i / 2][i % 2] = make(i % 2, p.cols[i / 2]);
}

/* Calls visit(half, col, bits) for the patch's vectors that have a column. */
template <class Visit> __device__ __forceinline__ void for_each_in(const patch &p, Visit visit)
{
#pragma unroll
    for (int i = 0; i < 2 * RUNS; i++) {
        if (p.has_col[i / 2])
            visit(i % 2, p.cols[i / 2], p.bits[i / 2][i % 2]);
    }
}

/* Over all the lanes that share each of a lane's two rows. */
template <class Combine>
__device__ __forceinline__ void reduce_rows(Combine combine, float (&values)[2])
{
    auto *of_warp = static_cast<float(*)[BAND_ROWS]>(shared_memory());
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float of_quad = lane_reduce(combine, values[half], 4);
        if (lane_index() % 4 == 0)
            of_warp[warp_index()][half_row(half)] = of_quad;
    }
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; half++) {
        values[half] = of_warp[0][half_row(half)];
        for (int warp = 1; warp < warp_count(); warp++)
            values[half] = combine(values[half], of_warp[warp][half_row(half)]);
    }
    __syncthreads(); /* before the memory is used again */
}

/* -- Where x comes from. A cheap source is as narrow as x, so the cache holds it for a second pass.
 * -- */

struct given_x {
    static constexpr bool IS_MADE = false, IS_CHEAP = true;
    static constexpr int MOST_PARTS = 3, MOST_WARPS = 16;
    nb_tensor x;

    __device__ __forceinline__ void begin(const lane_rows &)
    {
    }
    __device__ __forceinline__ void fill(patch &p, const lane_rows &rows) const
    {
        fill_each(p, [&](int half, int64_t col) {
            return load_bits(at<bf16>(x, rows.index[half], col));
        });
    }
};

struct normed_x {
    static constexpr bool IS_MADE = true, IS_CHEAP = true;
    static constexpr int MOST_PARTS = 3, MOST_WARPS = 16;
    nb_tensor source;
    nb_weight w;
    float eps;
    float scales[2];

    __device__ __forceinline__ void begin(const lane_rows &rows)
    {
        float squares[2] = {};
        for_each_patch(source.cols, given_x{source}, rows, [&](const patch &p) {
            for_each_in(p, [&](int half, int64_t, uint4 bits) {
                squares[half] = add_squares(squares[half], widen(bits));
            });
        });
        reduce_rows(sum_of(), squares);
        scales[0] = scale_for(squares[0], source.cols, eps);
        scales[1] = scale_for(squares[1], source.cols, eps);
    }
    __device__ __forceinline__ void fill(patch &p, const lane_rows &rows) const
    {
        given_x{source}.fill(p, rows);
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            const float8 ws = load_norm_weights(w, p.cols[run]);
            p.bits[run][0] = narrow(normed(widen(p.bits[run][0]), ws, scales[0]));
            p.bits[run][1] = narrow(normed(widen(p.bits[run][1]), ws, scales[1]));
        }
    }
};

/* Either of those. The sums of a fourth part need the registers of a quarter of the warps. */
template <class Source> struct for_all_parts : Source {
    static constexpr int MOST_PARTS = NB_MAX_LINEAR_PARTS, MOST_WARPS = 12;
};

struct gated_x {
    static constexpr bool IS_MADE = true, IS_CHEAP = false;
    /* The source below must add up u in the same order, and has registers for no more warps. */
    static constexpr int MOST_PARTS = 1, MOST_WARPS = 12;
    glu_inputs in;

    __device__ __forceinline__ void begin(const lane_rows &)
    {
    }
    __device__ __forceinline__ void fill(patch &p, const lane_rows &rows) const
    {
        fill_each(
            p, [&](int half, int64_t col) { return narrow(in.output_at(rows.index[half], col)); });
    }
};

/* The same, where gate and up are still the bare products of codes. It finishes them to the bits of
 * write_addends, as the backward pass may make them again that way. */
struct finished_gated_x {
    static constexpr bool IS_MADE = true, IS_CHEAP = false;
    static constexpr int MOST_PARTS = 1, MOST_WARPS = gated_x::MOST_WARPS;
    glu_inputs in;
    addends pending[2];
    float scales[2];

    __device__ __forceinline__ void begin(const lane_rows &rows)
    {
        scales[0] = scale_of(pending[0].scales_of_y, rows.index[0]);
        scales[1] = scale_of(pending[0].scales_of_y, rows.index[1]);
    }
    __device__ __forceinline__ void finish(patch &p, int run, const nb_tensor &side,
                                           const addends &a, const lane_rows &rows) const
    {
        const lane_place lane = {int64_t{blockIdx.x} * BAND_ROWS, p.first_col + run * RUN_COLS,
                                 lane_index() / 4, lane_index() % 4};
        float8 bias = a.bias.format ? load_bias(a.bias, lane.col()) : float8{};
        float8 sums[2] = {bias, bias};
        add_scaled(sums[0], scales[0], widen(p.bits[run][0]));
        add_scaled(sums[1], scales[1], widen(p.bits[run][1]));
        if (a.term_count > 0)
            add_term(sums, a.scale, {a.terms[0].left, a.terms[0].right, {}}, lane);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            p.bits[run][half] = narrow(sums[half]);
            if (rows.is_inside[half] && p.has_col[run])
                store_bits(at<bf16>(side, rows.index[half], p.cols[run]), p.bits[run][half]);
        }
    }
    __device__ __forceinline__ void fill(patch &p, const lane_rows &rows) const
    {
        /* A vector that is not the lane's own may be read while its owner stores it, but is never
         * used. */
        patch up = p;
        given_x{in.gate}.fill(p, rows);
        given_x{in.up}.fill(up, rows);
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            finish(p, run, in.gate, pending[0], rows);
            finish(up, run, in.up, pending[1], rows);
#pragma unroll
            for (int half = 0; half < 2; half++)
                p.bits[run][half] = narrow(
                    glu_of(in.function, widen(p.bits[run][half]), widen(up.bits[run][half])));
        }
    }
};

/* -- u -- */

/* u += the patch's terms of dropout(x) A^T, for one part. */
__device__ __forceinline__ void add_terms(accumulator<NB_CUDA_LOW_RANK> &u, const input_job &job,
                                          int part, const lane_rows &rows, const patch &p)
{
    const dropout_mask mask = job.masks[part];
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        uint4 upper = p.bits[run][0], lower = p.bits[run][1];
        if (mask.token_keys) {
            upper = narrow(mask.apply(widen(upper), rows.index[0], p.cols[run]));
            lower = narrow(mask.apply(widen(lower), rows.index[1], p.cols[run]));
        }
        const uint32_t x[2][4] = {{upper.x, lower.x, upper.y, lower.y},
                                  {upper.z, lower.z, upper.w, lower.w}};
#pragma unroll
        for (int tile = 0; tile < RANK_TILES; tile++) {
            if (8 * tile >= job.padded_rank)
                break;
            uint4 bits = load_bits(at<bf16>(job.a[part], 8 * tile + lane_index() / 4, p.cols[run]));
            const uint32_t a[] = {bits.x, bits.y, bits.z, bits.w};
            mma(&u.values[4 * tile], x[0], &a[0]);
            mma(&u.values[4 * tile], x[1], &a[2]);
        }
    }
}

/* Adds up the warps' sums for one part, in order. */
__device__ __forceinline__ void store_u(const input_job &job, int part,
                                        const accumulator<NB_CUDA_LOW_RANK> &u)
{
    auto *sums = static_cast<float *>(shared_memory());
    store_part(global_rows<float>{sums, SUM_STRIDE, INT32_MAX}, u);
    __syncthreads();
    for (int i = thread_index(); i < BAND_ROWS * job.padded_rank; i += warp_count() * WARP_LANES) {
        int row = i / job.padded_rank, rank = i % job.padded_rank;
        int64_t token = int64_t{blockIdx.x} * BAND_ROWS + row;
        if (token >= job.x.rows)
            break;
        float sum = 0;
        for (int warp = 0; warp < warp_count(); warp++)
            sum += sums[(warp * BAND_ROWS + row) * SUM_STRIDE + rank];
        bf16 value = __float2bfloat16_rn(sum * job.kept_scale);
        *at<bf16>(job.packed_u, token, part * job.padded_rank + rank) = value;
        if (rank < job.u[part].cols)
            *at<bf16>(job.u[part], token, rank) = value;
    }
    __syncthreads();
}

/* -- The codes, once the rows' largest values are known -- */

template <class Source>
__device__ __forceinline__ void store_fp8(const input_job &job, const Source &source,
                                          const lane_rows &rows, float (&largest)[2])
{
    reduce_rows(max_of(), largest);
    float inverses[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float scale = nb_fp8_scale(largest[half]);
        inverses[half] = 1 / scale;
        if (rows.is_inside[half] && warp_index() == 0 && lane_index() % 4 == 0)
            job.fp8_x.scales[rows.index[half]] = scale;
    }
    for_each_patch(job.x.cols, source, rows, [&](const patch &p) {
        for_each_in(p, [&](int half, int64_t col, uint4 bits) {
            if (rows.is_inside[half])
                store_codes(at<uint8_t>(job.fp8_x.codes, rows.index[half], col), widen(bits),
                            inverses[half]);
        });
    });
}

template <class Source>
__global__ void __launch_bounds__(Source::MOST_WARPS *WARP_LANES)
    input_kernel(const input_job job, Source source)
{
    const lane_rows rows(job.x.rows);
    const bool stores_x = Source::IS_MADE && !(job.fp8_x.scales && Source::IS_CHEAP);
    source.begin(rows);
    accumulator<NB_CUDA_LOW_RANK> u[Source::MOST_PARTS] = {};
    float largest[2] = {};
    for_each_patch(job.x.cols, source, rows, [&](const patch &p) {
        for_each_in(p, [&](int half, int64_t col, uint4 bits) {
            largest[half] = largest_of(largest[half], widen(bits));
            if (stores_x && rows.is_inside[half])
                store_bits(at<bf16>(job.x, rows.index[half], col), bits);
        });
#pragma unroll
        for (int part = 0; part < Source::MOST_PARTS; part++) {
            if (part < job.part_count)
                add_terms(u[part], job, part, rows, p);
        }
    });
#pragma unroll
    for (int part = 0; part < Source::MOST_PARTS; part++) {
        if (part < job.part_count)
            store_u(job, part, u[part]);
    }
    if (!job.fp8_x.scales)
        return;
    if constexpr (Source::IS_CHEAP)
        store_fp8(job, source, rows, largest);
    else
        store_fp8(job, given_x{job.x}, rows, largest);
}

template <class Source> void enqueue_input(nb_stream *s, const input_job &job, Source source)
{
    if constexpr (Source::IS_CHEAP && Source::MOST_PARTS < NB_MAX_LINEAR_PARTS) {
        if (job.part_count > Source::MOST_PARTS) {
            enqueue_input(s, job, for_all_parts<Source>{source});
            return;
        }
    }
    NB_ASSERT(job.part_count <= Source::MOST_PARTS);
    auto warps =
        static_cast<unsigned>(NB_MIN(NB_CEIL_DIV(job.x.cols, WARP_COLS), Source::MOST_WARPS));
    enqueue(s, "a linear's input", input_kernel<Source>,
            {grid_of(NB_CEIL_DIV(job.x.rows, BAND_ROWS)), warps * WARP_LANES,
             warps * BAND_ROWS * SUM_STRIDE * sizeof(float)},
            job, source);
}

} // namespace

void make_input(nb_stream *s, const linear_input &input, const origin &from,
                const prepared_linear &l, const nb_dropout &dropout)
{
    NB_ASSERT(l.has_low_rank());
    input_job job = {input.x,
                     input.packed_u,
                     {},
                     {},
                     {},
                     l.adapted_count,
                     static_cast<int>(l.padded_rank),
                     kept_scale_of(dropout),
                     input.fp8_x};
    for (int i = 0; i < l.adapted_count; i++) {
        job.a[i] = l.adapted[i].a;
        job.u[i] = l.u_of(input.u, l.adapted[i]);
        job.masks[i] = mask_of(dropout, *l.adapted[i].part);
    }
    if (from.norm) {
        assert_unquantized(*from.norm);
        enqueue_input(s, job, normed_x{from.source, *from.norm, from.eps, {}});
    } else if (from.pending) {
        enqueue_input(s, job,
                      finished_gated_x{from.as_glu(), {from.pending[0], from.pending[1]}, {}});
    } else if (from.is_glu()) {
        enqueue_input(s, job, gated_x{from.as_glu()});
    } else {
        enqueue_input(s, job, given_x{input.x});
    }
}

} // namespace nb
