/* Draws a token from each row of logits, with a block for each. top_k and top_p each come to a
 * least logit that is kept, which is found a bit at a time: the row stays in the L2 cache, and sums
 * in a fixed order need no atomics, as a histogram would. */
#include <float.h>

#include "kernels/cuda/primitives/threads.cuh"
#include "kernels/cuda/rows/operations.cuh"

namespace nb
{
namespace
{

constexpr int MOST_THREADS = 1024;
constexpr int MOST_WORDS = 1 << 24; /* whose numbers are exact as floats */

/* Rises with the logit, and is the same for both zeros. */
__device__ __forceinline__ uint32_t rank_of(float logit)
{
    uint32_t bits = __float_as_uint(logit == 0 ? 0 : logit);
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

struct word_row {
    const float *logits;
    int count;
    float cap, sharpness, largest;

    __device__ __forceinline__ float capped(float logit) const
    {
        return cap > 0 ? cap * tanhf(logit / cap) : logit;
    }

    __device__ __forceinline__ float weight_of(float logit) const
    {
        return exp2_approx((capped(logit) - capped(largest)) * sharpness * 1.44269504F);
    }

    /* Combines value(word, logit) over the row. */
    template <class Combine, class Value>
    __device__ __forceinline__ float reduce(Combine combine, float result, Value value) const
    {
        for (int first = static_cast<int>(first_col()); first < count;
             first += static_cast<int>(col_step())) {
            const float8 x = load(logits + first);
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++)
                result = first + i < count ? combine(result, value(first + i, x[i])) : result;
        }
        return block_reduce(combine, result);
    }

    /* Of the words of this rank or more: their number, or their weight. */
    __device__ __forceinline__ float measure(uint32_t rank, bool weighs) const
    {
        return reduce(sum_of{}, 0, [&](int, float logit) {
            return rank_of(logit) < rank ? 0 : weighs ? weight_of(logit) : 1;
        });
    }

    /* The highest rank from which on they measure at least `wanted`, and more than nothing. */
    __device__ __forceinline__ uint32_t select_rank(float wanted, bool weighs) const
    {
        uint32_t found = 0;
#pragma unroll 1
        for (uint32_t bit = 1U << 31; bit; bit >>= 1) {
            const float sum = measure(found | bit, weighs);
            found |= sum > 0 && sum >= wanted ? bit : 0;
        }
        return found;
    }

    /* The first word that is_true(word, logit), or `count`. */
    template <class Test> __device__ __forceinline__ int first_word(Test is_true) const
    {
        return -static_cast<int>(
            reduce(max_of{}, -static_cast<float>(count), [&](int word, float logit) {
                return -static_cast<float>(is_true(word, logit) ? word : count);
            }));
    }

    /* The last word before which the kept words weigh no more than `limit`. */
    __device__ __forceinline__ int bisect(uint32_t rank, float limit) const
    {
        int found = 0;
#pragma unroll 1
        for (int bit = MOST_WORDS / 2; bit; bit >>= 1) {
            const int end = found | bit;
            if (end >= count)
                continue;
            const word_row before = {logits, end, cap, sharpness, largest};
            found |= before.measure(rank, true) <= limit ? bit : 0;
        }
        return found;
    }
};

__global__ void __launch_bounds__(MOST_THREADS)
    sample_kernel(int32_t *tokens, nb_tensor logits, int count, const float *uniforms,
                  nb_sampler sampler)
{
    word_row row = {at<float>(logits, blockIdx.x, 0), count, sampler.cap,
                    fminf(1 / sampler.temperature, FLT_MAX), 0};
    row.largest = row.reduce(max_of{}, -FLT_MAX, [](int, float logit) { return logit; });
    uint32_t rank = rank_of(row.largest);
    int start = 0;
    if (sampler.temperature > 0) {
        const bool has_top_k = sampler.top_k > 0 && sampler.top_k < count;
        rank = has_top_k ? row.select_rank(static_cast<float>(sampler.top_k), false) : 0;
        if (sampler.top_p < 1)
            rank = row.select_rank(sampler.top_p * row.measure(rank, true), true);
        start = row.bisect(rank, uniforms[blockIdx.x] * row.measure(rank, true));
    }
    /* Where rounding has carried the search past the last kept word, it takes the likeliest. */
    int word = row.first_word([&](int i, float logit) {
        return i >= start && rank_of(logit) >= rank && row.weight_of(logit) > 0;
    });
    if (word == count)
        word = row.first_word([&](int, float logit) { return logit == row.largest; }) % count;
    if (threadIdx.x == 0)
        tokens[blockIdx.x] = word;
}

} // namespace

void sample(nb_stream *s, nb_tensor tokens, nb_tensor logits, int64_t vocab_size,
            nb_tensor uniforms, const nb_sampler *sampler)
{
    NB_ASSERT(vocab_size < MOST_WORDS);
    if (require_vectors(s, "sample", {logits}))
        enqueue(s, "sample", sample_kernel, block_per_row(logits.rows, logits.cols, MOST_THREADS),
                static_cast<int32_t *>(tokens.data), logits, static_cast<int>(vocab_size),
                static_cast<const float *>(uniforms.data), *sampler);
}

} // namespace nb
