/* The head and its cross-entropy: a product for the fp32 logits, one kernel for the losses and the
 * logits' bf16 gradient, and a product back. A trained head calls that kernel on its own. */
#include <float.h>

#include "kernels/cuda/primitives/threads.cuh"
#include "kernels/cuda/products/operations.cuh"
#include "kernels/cuda/products/product.cuh"
#include "kernels/cuda/products/slabs.cuh"
#include "kernels/cuda/products/weights.cuh"
#include "kernels/cuda/rows/glu.cuh"
#include "kernels/cuda/rows/operations.cuh"

namespace nb
{
namespace
{

constexpr int LOSS_MAX_THREADS = 512;

/* Each row's gradient overwrites the first half of its logits, which saves a third of the memory.
 */
nb_tensor gradient_within(nb_tensor logits)
{
    logits.dtype = NB_BF16;
    logits.stride *= 2;
    return logits;
}

/* A cap of 0 is none. cap tanh(z) = cap (2 sigmoid(2 z) - 1), which keeps a NaN. */
__device__ __forceinline__ float capped(float logit, float cap)
{
    return cap > 0 ? cap * (2 * sigmoid(logit * (2 / cap)) - 1) : logit;
}

/* Of `capped`, from its result. The bound is for the padding. */
__device__ __forceinline__ float cap_slope(float capped_logit, float cap)
{
    float tangent = capped_logit * (1 / cap);
    return fmaxf(1 - tangent * tangent, 0);
}

/* One row of logits. */
struct logit_row {
    const float *values;
    int64_t vocab_size;
    float cap;

    /* The padding reads as minus infinity, so it has no share of the softmax and no gradient. */
    __device__ __forceinline__ float8 vector_at(int64_t col) const
    {
        float8 logits = load(values + col);
        if (cap > 0) {
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++)
                logits[i] = capped(logits[i], cap);
        }
#pragma unroll
        for (int i = 1; i < VECTOR_VALUES; i++)
            logits[i] = col + i < vocab_size ? logits[i] : -INFINITY;
        return logits;
    }
};

/* The softmax of a logit is exp(logit - max) / sum. */
struct softmax {
    float max, sum;
};

/* In one pass: a thread rescales its sum whenever its maximum grows. NaN and +inf reach the sum. */
__device__ __forceinline__ softmax softmax_of(const logit_row &row)
{
    float max = -FLT_MAX, sum = 0;
    for (int64_t col = first_col(); col < row.vocab_size; col += col_step()) {
        float8 logits = row.vector_at(col);
        float old_max = max;
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            max = fmaxf(max, logits[i]);
        sum *= __expf(old_max - max);
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            sum += __expf(logits[i] - max);
    }
    float row_max = block_reduce(max_of(), max);
    return {row_max, block_reduce(sum_of(), sum * __expf(max - row_max))};
}

/* gradient = weight (softmax - one_hot(label)). It may lie over the logits: a round writes only
 * over what it and earlier ones read. */
__device__ __forceinline__ void write_gradient(bf16 *gradient, const logit_row &row, softmax p,
                                               int label, float weight)
{
    float inverse_sum = 1 / p.sum;
    for (int64_t start = 0; start < row.vocab_size; start += col_step()) {
        int64_t col = start + first_col();
        const float8 logits = col < row.vocab_size ? row.vector_at(col) : float8{};
        float8 x;
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++)
            x[i] = weight *
                   (__expf(logits[i] - p.max) * inverse_sum - (col + i == label ? 1.0F : 0.0F));
        if (row.cap > 0) {
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++)
                x[i] *= cap_slope(logits[i], row.cap);
        }
        __syncthreads();
        if (col < row.vocab_size)
            store(gradient + col, x);
    }
}

/* A block for each row. The gradient and the weights may be absent. */
__global__ void __launch_bounds__(LOSS_MAX_THREADS)
    cross_entropy_kernel(float *losses, nb_tensor gradient, nb_tensor logits, const int32_t *labels,
                         int64_t vocab_size, const float *weights, float scale, float cap)
{
    const logit_row row = {at<float>(logits, blockIdx.x, 0), vocab_size, cap};
    int label = labels[blockIdx.x];
    softmax p = softmax_of(row);
    if (threadIdx.x == 0)
        losses[blockIdx.x] = (p.max - capped(row.values[label], cap)) + logf(p.sum);
    if (gradient.data)
        write_gradient(at<bf16>(gradient, blockIdx.x, 0), row, p, label,
                       weights ? scale * weights[blockIdx.x] : scale);
}

} // namespace

void cross_entropy(nb_stream *s, nb_tensor losses, nb_tensor d_logits, nb_tensor logits,
                   int64_t vocab_size, nb_tensor labels, nb_tensor weights, float scale, float cap)
{
    if (require_vectors(s, "cross_entropy", {logits, d_logits}))
        enqueue(s, "cross_entropy", cross_entropy_kernel,
                block_per_row(logits.rows, logits.cols, LOSS_MAX_THREADS),
                static_cast<float *>(losses.data), d_logits, logits,
                static_cast<const int32_t *>(labels.data), vocab_size,
                static_cast<const float *>(weights.data), scale, cap);
}

void head_loss(nb_stream *s, nb_tensor losses, nb_tensor dx, nb_tensor x, const nb_weight *head,
               nb_tensor labels, float scale, float cap)
{
    if (x.rows == 0 || !require_vectors(s, "head_loss", {x, dx}))
        return;
    arena scratch(s->scratch, s->scratch_bytes);
    const nb_cuda_loss_scratch t = nb_cuda_take_loss_scratch(&scratch, x.rows, head->rows, x.cols);
    weight_stack stack;
    stack.add(head);
    auto slab_from = [&](int64_t first_row) {
        nb_tensor ready = ready_slab(stack, first_row);
        return ready.data ? ready : load_slab(s, t.slab_room, stack, first_row);
    };

    nb_tensor w;
    for (int64_t first = 0; first < stack.rows; first += w.rows) {
        w = slab_from(first);
        multiply(s, nb_tensor_cols(t.logits, first, w.rows), {}, {x}, transposed(w));
    }
    nb_tensor d_logits = dx.data ? gradient_within(t.logits) : nb_tensor{};
    cross_entropy(s, losses, d_logits, t.logits, head->rows, labels, {}, 1, cap);

    if (dx.data) {
        for (int64_t first = 0; first < stack.rows; first += w.rows) {
            w = slab_from(first);
            multiply(s, t.dx, first == 0 ? nb_tensor{} : t.dx,
                     {nb_tensor_cols(d_logits, first, w.rows)}, {w}, scale);
        }
        copy(s, dx, t.dx);
    }
    return_slab_rooms(s);
}

} // namespace nb
