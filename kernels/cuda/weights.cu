#include "kernels/cuda/weights.cuh"

#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/threads.cuh"

namespace nb
{
namespace
{

/* 256 MiB: each linear of an 8B model is one slab, and larger ones still fill any card. */
constexpr int64_t MAX_SLAB_VALUES = int64_t{1} << 27;
constexpr int64_t SLAB_ROW_MULTIPLE = 256; /* cuBLAS's largest tile */

constexpr int DECODE_MAX_THREADS = 256;
/* NF4's loads are narrow and depend on each other, so a thread keeps several on their way. */
constexpr int DECODE_THREAD_VECTORS = 4;

/* y[i] = the y.cols values of w from `first` on, or from row tokens[i] on. */
struct decode_job {
    nb_tensor y;
    nb_weight w;
    int64_t first;
    const int32_t *tokens;
    unsigned blocks_per_row;
    float nf4_levels[16];
};

struct unquantized_decoder {
    __device__ explicit unquantized_decoder(const decode_job &)
    {
    }
    __device__ float8 operator()(const nb_weight &w, int64_t first) const
    {
        return load(w, first);
    }
};

struct nf4_decoder {
    /* In shared memory, one to a bank. Constant memory serves a warp one address at a time. */
    float *levels;

    __device__ explicit nf4_decoder(const decode_job &job)
        : levels(static_cast<float *>(shared_memory()))
    {
        if (threadIdx.x == 0) {
#pragma unroll
            for (unsigned code = 0; code < NB_COUNT(job.nf4_levels); code++)
                levels[code] = job.nf4_levels[code];
        }
        __syncthreads();
    }

    /* As nb_weight_decode. The intrinsics keep the compiler from fusing the product and the sum. */
    __device__ float8 operator()(const nb_weight &w, int64_t first) const
    {
        uint64_t index = static_cast<uint64_t>(first), block = index / NB_NF4_BLOCK_VALUES;
        uint32_t codes = static_cast<const uint32_t *>(w.values)[index / VECTOR_VALUES];
        float scale = __fadd_rn(__fmul_rn(w.scale_levels[w.scale_codes[block]],
                                          w.group_scales[block / NB_NF4_GROUP_BLOCKS]),
                                w.scale_offset);
        float8 x;
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            x[i] = levels[codes >> 4 * (i ^ 1) & 15] * scale; /* a byte's high half comes first */
        return x;
    }
};

template <class Decoder> __global__ void decode_kernel(const decode_job job)
{
    const Decoder decode(job);
    int64_t row = blockIdx.x / job.blocks_per_row, piece = blockIdx.x % job.blocks_per_row;
    int64_t start = piece * DECODE_THREAD_VECTORS * col_step() + first_col();
    int64_t source = job.tokens ? job.tokens[row] * job.w.cols : job.first;

    /* Past the end, a thread reads the last vector again: a branch would hold up the next load. */
    float8 x[DECODE_THREAD_VECTORS];
#pragma unroll
    for (int i = 0; i < DECODE_THREAD_VECTORS; i++)
        x[i] = decode(job.w, source + NB_MIN(start + i * col_step(), job.y.cols - VECTOR_VALUES));
#pragma unroll
    for (int i = 0; i < DECODE_THREAD_VECTORS; i++) {
        if (start + i * col_step() < job.y.cols)
            store(at<bf16>(job.y, row, start + i * col_step()), x[i]);
    }
}

void decode(nb_stream *s, const char *name, nb_tensor y, const nb_weight &w, int64_t first,
            const void *tokens)
{
    int64_t row_threads = NB_CEIL_DIV(y.cols / VECTOR_VALUES, DECODE_THREAD_VECTORS);
    unsigned thread_count = thread_count_for(row_threads, DECODE_MAX_THREADS);
    auto blocks_per_row = static_cast<unsigned>(NB_CEIL_DIV(row_threads, thread_count));
    decode_job job = {y, w, first, static_cast<const int32_t *>(tokens), blocks_per_row, {}};
    memcpy(job.nf4_levels, nb_nf4_levels, sizeof job.nf4_levels);
    enqueue(s, name,
            w.format == NB_WEIGHT_NF4 ? decode_kernel<nf4_decoder>
                                      : decode_kernel<unquantized_decoder>,
            {grid_of(y.rows * blocks_per_row), thread_count, sizeof job.nf4_levels}, job);
}

/* Of each slab but the last, so that they come out about equal. */
int64_t slab_rows(const weight_stack &stack)
{
    int64_t most_rows = MAX_SLAB_VALUES / stack.cols / SLAB_ROW_MULTIPLE * SLAB_ROW_MULTIPLE;
    NB_ASSERT(most_rows > 0);
    int64_t slab_count = NB_CEIL_DIV(stack.rows, most_rows);
    return NB_ROUND_UP(NB_CEIL_DIV(stack.rows, slab_count), SLAB_ROW_MULTIPLE);
}

/* slab = the stack's rows from `first_row` on. Neither has gaps, so each weight is one long row. */
void decode_rows(nb_stream *s, nb_tensor slab, const weight_stack &stack, int64_t first_row)
{
    int64_t top = -first_row; /* the weight's first row, counted from the slab's */
    for (int i = 0; i < stack.count; top += stack.weights[i++]->rows) {
        const nb_weight &w = *stack.weights[i];
        int64_t begin = NB_MAX(top, 0), end = NB_MIN(top + w.rows, slab.rows);
        if (begin < end)
            decode(s, "decoding a weight",
                   nb_matrix(nb_tensor_at(slab, begin, 0), NB_BF16, 1, (end - begin) * w.cols), w,
                   (begin - top) * w.cols, nullptr);
    }
}

} // namespace

void *take_slab_room(arena &scratch, int64_t rows, int64_t cols)
{
    int64_t value_count = NB_ROUND_UP(rows, VECTOR_VALUES) * cols;
    return scratch.take(NB_BF16, 1, NB_MIN(value_count, MAX_SLAB_VALUES)).data;
}

nb_tensor load_slab(nb_stream *s, void *room, const weight_stack &stack, int64_t first_row)
{
    const nb_weight &top = *stack.weights[0];
    if (stack.count == 1 && top.format == NB_WEIGHT_BF16 && first_row == 0 &&
        top.rows >= VECTOR_VALUES)
        return nb_matrix(const_cast<void *>(top.values), NB_BF16,
                         top.rows - top.rows % VECTOR_VALUES, top.cols);

    int64_t rows = NB_MIN(slab_rows(stack), stack.rows - first_row);
    nb_tensor slab = nb_matrix(room, NB_BF16, NB_ROUND_UP(rows, VECTOR_VALUES), stack.cols);
    decode_rows(s, nb_tensor_rows(slab, 0, rows), stack, first_row);
    zero(s, nb_tensor_rows(slab, rows, slab.rows - rows));
    return slab;
}

void embed(nb_stream *s, nb_tensor y, const nb_weight *table, nb_tensor tokens)
{
    if (require_vectors(s, "embed", {y}))
        decode(s, "embed", y, *table, 0, tokens.data);
}

} // namespace nb
