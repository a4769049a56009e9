/* Draws a token from each row of logits. top_k and top_p each come to a least logit that is kept,
 * which a radix selection finds in three passes, without sorting. */
#include <float.h>

#include "kernels/cpu/operations.h"

enum { DIGIT_BITS = 11, DIGIT_COUNT = 1 << DIGIT_BITS };

typedef struct {
    const nb_stream *stream;
    const nb_sampler *sampler;
    nb_tensor tokens, logits, uniforms;
} sample_job;

nb_scratch_need nb_sample_need(const nb_kernel_limits *limits)
{
    return (nb_scratch_need){.per_thread = limits->text_count > 0 ? limits->vocab_size : 0};
}

/* Rises with the logit, and is the same for both zeros. */
static uint32_t rank_of(float logit)
{
    uint32_t bits = nb_float_bits(logit + 0.0F);
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

/* The highest rank such that the words of that rank or more weigh at least `wanted`, and more than
 * nothing. Without weights, each weighs 1. */
static uint32_t select_rank(const float *logits, const float *weights, int64_t count, double wanted)
{
    uint64_t found = 0; /* the digits so far */
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double sums[DIGIT_COUNT] = {0};
        for (int64_t i = 0; i < count; i++) {
            uint32_t digits = rank_of(logits[i]) >> shift;
            if (digits >> DIGIT_BITS == found)
                sums[digits % DIGIT_COUNT] += weights ? weights[i] : 1;
        }
        unsigned digit = DIGIT_COUNT - 1;
        for (; digit > 0 && (sums[digit] == 0 || sums[digit] < wanted); digit--)
            wanted -= sums[digit];
        found = found << DIGIT_BITS | digit;
    }
    return (uint32_t)found;
}

/* Zeroes the weights of the lower ranks, and returns the sum of the others. */
static double keep_from(float *weights, const float *logits, int64_t count, uint32_t rank)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        weights[i] = rank_of(logits[i]) >= rank ? weights[i] : 0;
        sum += weights[i];
    }
    return sum;
}

static int32_t first_largest(const nb_routines *routines, const float *logits, int64_t count)
{
    float largest = routines->max(logits, -FLT_MAX, count);
    for (int32_t i = 0; i < count; i++)
        if (logits[i] == largest)
            return i;
    return 0;
}

static int32_t draw(const sample_job *job, float *weights, const float *logits, double uniform)
{
    const nb_routines *routines = nb_routines_of(job->stream);
    const nb_sampler *sampler = job->sampler;
    const int64_t count = job->logits.cols;
    const int32_t best = first_largest(routines, logits, count);
    if (sampler->temperature == 0)
        return best;

    routines->scale(weights, logits, 1, count);
    if (sampler->cap > 0)
        routines->soft_cap(weights, sampler->cap, count);
    const float largest = weights[best], sharpness = fminf(1 / sampler->temperature, FLT_MAX);
    for (int64_t i = 0; i < count; i++)
        weights[i] = (weights[i] - largest) * sharpness;
    routines->exponentiate(weights, 0, count);

    bool has_top_k = sampler->top_k > 0 && sampler->top_k < count;
    double sum = keep_from(weights, logits, count,
                           has_top_k ? select_rank(logits, NULL, count, sampler->top_k) : 0);
    if (sampler->top_p < 1)
        sum = keep_from(weights, logits, count,
                        select_rank(logits, weights, count, sampler->top_p * sum));
    double remaining = uniform * sum;
    for (int32_t i = 0; i < count; i++) {
        remaining -= weights[i];
        if (remaining < 0)
            return i;
    }
    return best;
}

static void sample_row(const void *context, int64_t row, int thread)
{
    const sample_job *job = context;
    ((int32_t *)job->tokens.data)[row] =
        draw(job, nb_thread_scratch(job->stream, thread), nb_row(job->logits, row),
             nb_row(job->uniforms, 0)[row]);
}

void nb_cpu_sample(nb_stream *s, nb_tensor tokens, nb_tensor logits, int64_t vocab_size,
                   nb_tensor uniforms, const nb_sampler *sampler)
{
    NB_ASSERT((size_t)vocab_size * sizeof(float) <= s->thread_scratch_bytes);
    const sample_job job = {s, sampler, tokens, nb_tensor_cols(logits, 0, vocab_size), uniforms};
    nb_for_each_row(s, logits.rows, vocab_size, sample_row, &job);
}
