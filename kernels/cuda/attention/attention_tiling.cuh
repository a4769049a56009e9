/* How an attention block shares its tile among warps, and which instructions multiply it. A kernel
 * is written once, against a tiling. */
#pragma once

#include <type_traits>

#include "kernels/cuda/primitives/warpgroup.cuh"

namespace nb::flash
{

/* A head that is too wide for a warp's registers is cut into strips, one for each threadIdx.y, and
 * the tile gets fewer rows in return. Each strip then works as a block does on a narrower head,
 * except that a dot product of two rows is a sum over all strips.
 *
 * A warp owns `Bands` bands of a strip. Of these it has `Operands` matrices, each of which makes
 * dot products with a step's rows. */
template <int D, int StripCols, int Bands, int Operands> struct tile_shape {
    static constexpr int HEAD_SIZE = D, BANDS = Bands, OPERANDS = Operands;
    static constexpr int STRIP_COLS = StripCols, STRIPS = D / StripCols;
    static_assert(STRIPS * STRIP_COLS == D);

    /* At most eight warps, which can then have 255 registers a thread. */
    static constexpr int STRIP_WARPS =
        NB_MIN(NB_CUDA_ATTENTION_TILE_ROWS / (Bands * BAND_ROWS), 8 / STRIPS);
    static constexpr int TILE_ROWS = STRIP_WARPS * Bands * BAND_ROWS;
    static constexpr int STRIP_THREADS = STRIP_WARPS * WARP_LANES;
    static constexpr int THREADS = STRIPS * STRIP_THREADS;

    using sum = accumulator<STRIP_COLS, Bands>;

    __device__ __forceinline__ static int strip_index()
    {
        return STRIPS == 1 ? 0 : static_cast<int>(threadIdx.y);
    }

    /* This thread's strip of a head's rows. */
    template <class T> __device__ __forceinline__ static global_rows<T> strip(global_rows<T> rows)
    {
        return {rows.data + strip_index() * STRIP_COLS, rows.stride, rows.count};
    }

    template <int Rows, int Stride>
    __device__ __forceinline__ static shared_rows<Rows, STRIP_COLS, Stride>
    strip(shared_rows<Rows, D, Stride> rows)
    {
        return {rows.at(0, strip_index() * STRIP_COLS)};
    }

    /* As copy_rows, for whole heads from row `first` on. Addresses cost registers that the widest
     * heads do not have. So the strips share out the rows here, not the columns, and a row's
     * address is one unsigned product. */
    template <int Rows, int Stride>
    __device__ __forceinline__ static void copy(shared_rows<Rows, D, Stride> to,
                                                global_rows<bf16> from, int first)
    {
        auto stride_bytes = static_cast<uint32_t>(from.stride) * uint32_t{sizeof(bf16)};
        for_each_vector<STRIP_THREADS, Rows / STRIPS, STRIP_COLS>([&](int row, int col) {
            row += strip_index() * (Rows / STRIPS);
            auto source_row = static_cast<uint32_t>(min(first + row, from.count - 1));
            const char *source = reinterpret_cast<const char *>(from.data + col) +
                                 uint64_t{source_row} * stride_bytes;
#pragma unroll
            for (int i = 0; i < D; i += STRIP_COLS)
                cp_async(to.at(row, col + i), source + i * sizeof(bf16), first + row < from.count);
        });
    }
};

/* For any card: each warp multiplies on its own, and has its result at once. It has registers for
 * 128 columns of its operands and of `Sums` accumulators. */
template <int D, int Bands, int Operands, int Sums>
struct warp_tiling : tile_shape<D, NB_MIN(D, NB_CUDA_ATTENTION_STRIP_COLS), Bands, Operands> {
    using shape = tile_shape<D, NB_MIN(D, NB_CUDA_ATTENTION_STRIP_COLS), Bands, Operands>;
    static constexpr bool IS_COMPILED = true, SKIPS_UNSEEN_STEPS = true;
    static constexpr size_t SHARED_LIMIT_BYTES = 99 << 10; /* a GeForce card's */

    /* Whether a thread has registers for its operands, its sums and a step's dot products, with
     * enough of its 255 left over for addresses and the like. */
    static constexpr bool has_registers_for(int step_rows)
    {
        constexpr int COLS = shape::STRIP_COLS;
        return Bands * (Operands * (COLS / 4 + step_rows / 2) + Sums * COLS / 2) <= 208;
    }

    /* Four strips fill shared memory with steps of 16 rows. Two have room for 32, but not for the
     * operands beside them, so the registers decide. */
    static constexpr bool HAS_SHORT_STEPS =
        shape::STRIPS == 4 || (shape::STRIPS == 2 && !has_registers_for(32));
    static constexpr int STEP_ROWS = D <= 64 ? 64 : HAS_SHORT_STEPS ? 16 : 32;
    /* In registers. Otherwise they are read from shared memory at each step. */
    static constexpr bool HOLDS_OPERANDS = has_registers_for(STEP_ROWS);

    using tile = shared_block<shape::TILE_ROWS, D, Operands>;
    using stage = shared_block<STEP_ROWS, D, 2>; /* K beside V, or Q beside dO */
    using dots = accumulator<STEP_ROWS, Bands>;

    template <class Own, class Step>
    __device__ __forceinline__ static void start_dots(dots &c, const Own &own, Step step)
    {
        c = dot_rows<Bands>(own, step);
    }

    template <class Step>
    __device__ __forceinline__ static void start_adding(typename shape::sum &c, const dots &weights,
                                                        Step step)
    {
        add_weighted_rows(c, to_operand(weights), step);
    }

    template <int Pending, class... Done> __device__ __forceinline__ static void await(Done &...)
    {
    }

    /* As `pipeline`. compute(stage, step, meanwhile) calls meanwhile() once its first products have
     * started. */
    template <class Load, class Compute>
    __device__ __forceinline__ static void stream(stage (&stages)[2], int step_count, Load load,
                                                  Compute compute)
    {
        pipeline(stages, step_count, load,
                 [&](stage &full, int step) { compute(full, step, [] {}); });
    }
};

/* For sm_90: two warpgroups start products, and do other work while those run. The functions are as
 * above. */
template <int D, int Operands, int StepRows, bool HoldsOperands>
struct warpgroup_tiling : tile_shape<D, D, 1, Operands> {
    using shape = tile_shape<D, D, 1, Operands>;
    /* A warpgroup's warps go everywhere together, and the two then wait for each other. */
    static constexpr bool IS_COMPILED = COMPILES_WGMMA, SKIPS_UNSEEN_STEPS = false;
    static constexpr size_t SHARED_LIMIT_BYTES = 227 << 10;
    static constexpr int STEP_ROWS = StepRows;
    static constexpr bool HOLDS_OPERANDS = HoldsOperands;

    using tile = swizzled_block<shape::TILE_ROWS, D, Operands>;
    using stage = swizzled_block<STEP_ROWS, D, 2>;
    using dots = accumulator<STEP_ROWS>;

    template <class Own, class Step>
    __device__ __forceinline__ static void start_dots(dots &c, const Own &own, Step step)
    {
        start_dot_rows(c, own, step);
    }

    template <class Step>
    __device__ __forceinline__ static void start_adding(typename shape::sum &c, const dots &weights,
                                                        Step step)
    {
        start_adding_rows(c, to_operand(weights), step);
    }

    template <int Pending, class... Done>
    __device__ __forceinline__ static void await(Done &...sums)
    {
        await_products<Pending>(sums...);
    }

    template <class Load, class Compute>
    __device__ __forceinline__ static void stream(stage (&stages)[2], int step_count, Load load,
                                                  Compute compute)
    {
        if (HOLDS_OPERANDS)
            __syncthreads(); /* they came through the same memory */
        load(stages[0], 0);
        for (int step = 0; step < step_count; step++) {
            await_copies_for_wgmma();
            compute(stages[step & 1], step, [&] {
                if (step + 1 < step_count)
                    load(stages[(step + 1) & 1], step + 1);
            });
        }
        __syncthreads();
    }
};

/* Whether a card of sm_90 takes warpgroup tilings for such heads. It is all of a head size's
 * kernels or none, as the two kinds round a score differently. */
constexpr bool suits_warpgroups(int head_size)
{
    return head_size % PANEL_COLS == 0 && head_size <= 256;
}

/* -- Shared memory -- */

/* Where the strips add up their parts of dot products. */
template <class Tiling, int Strips = Tiling::STRIPS> struct strip_exchange {
    static_assert(Strips == 2 || Strips == 4);
    static constexpr int VECTORS = Tiling::OPERANDS * sizeof(typename Tiling::dots) / VECTOR_BYTES;
    /* Neighbouring lanes lie side by side, so no banks conflict. */
    float4 parts[Strips][VECTORS][Tiling::STRIP_THREADS];

    /* Replaces each float of x with its sum over the strips. The whole block calls it, with a
     * barrier between any two calls. Warps of the same rows agree on `is_active`. */
    template <class Floats>
    __device__ __forceinline__ void add_up_strips(Floats &x, bool is_active = true)
    {
        constexpr int COUNT = sizeof x / VECTOR_BYTES;
        static_assert(sizeof x % VECTOR_BYTES == 0 && COUNT <= VECTORS);
        float *own = reinterpret_cast<float *>(&x);
        int strip = Tiling::strip_index();
        if (is_active) {
#pragma unroll
            for (int v = 0; v < COUNT; v++)
                parts[strip][v][thread_index()] = {own[4 * v], own[4 * v + 1], own[4 * v + 2],
                                                   own[4 * v + 3]};
        }
        __syncthreads();
        if (is_active) {
            /* Each strip makes (0 + 1) + (2 + 3) or a mirror image of it, so all get equal bits. */
#pragma unroll
            for (int v = 0; v < COUNT; v++) {
                add(&own[4 * v], parts[strip ^ 1][v][thread_index()]);
                if constexpr (Strips == 4) {
                    float4 pair = parts[strip ^ 2][v][thread_index()];
                    add(&pair.x, parts[strip ^ 3][v][thread_index()]);
                    add(&own[4 * v], pair);
                }
            }
        }
    }

  private:
    __device__ __forceinline__ static void add(float sum[4], float4 term)
    {
        sum[0] += term.x;
        sum[1] += term.y;
        sum[2] += term.z;
        sum[3] += term.w;
    }
};

/* A single strip has whole sums already. As a base class, this takes no memory. */
template <class Tiling> struct strip_exchange<Tiling, 1> {
    template <class Floats> __device__ __forceinline__ void add_up_strips(Floats &, bool = true)
    {
    }
};

/* `tile` has the operands on their way in, and the sums on their way out. Once they have arrived,
 * own(i) is the warp's part of operand i, as the products take it. */
template <class Tiling> struct overlaid_memory : strip_exchange<Tiling> {
    union {
        typename Tiling::tile tile;
        typename Tiling::stage stages[2];
    };

    __device__ __forceinline__ auto own(int i)
    {
        return load_operand<Tiling::BANDS>(Tiling::strip(tile[i]));
    }
};

template <class Tiling> struct adjacent_memory : strip_exchange<Tiling> {
    typename Tiling::tile tile;
    typename Tiling::stage stages[2];

    __device__ __forceinline__ auto own(int i)
    {
        return Tiling::strip(tile[i]);
    }
};

template <class Tiling>
using block_memory =
    std::conditional_t<Tiling::HOLDS_OPERANDS, overlaid_memory<Tiling>, adjacent_memory<Tiling>>;

} // namespace nb::flash
