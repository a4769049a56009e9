/* Draws a token by sorting the logits, as transformers does. */
#include "kernels/plain/sample.h"

#include <stdlib.h>

#include "kernels/host/host.h"

static int by_falling_value(const void *a, const void *b)
{
    double left = *(const double *)a, right = *(const double *)b;
    return (left < right) - (left > right);
}

static double capped(double logit, double cap)
{
    return cap > 0 ? cap * tanh(logit / cap) : logit;
}

static double weight_of(double logit, double largest, const nb_sampler *sampler)
{
    return exp((capped(logit, sampler->cap) - capped(largest, sampler->cap)) /
               sampler->temperature);
}

/* The sum of the weights of the sorted logits that are at least `least`. */
static double weight_from(const double *sorted, int64_t count, double least,
                          const nb_sampler *sampler)
{
    double sum = 0;
    for (int64_t i = 0; i < count && sorted[i] >= least; i++)
        sum += weight_of(sorted[i], sorted[0], sampler);
    return sum;
}

static int32_t draw(double *sorted, const float *logits, int64_t count, double uniform,
                    const nb_sampler *sampler)
{
    int32_t best = 0;
    for (int32_t i = 0; i < count; i++) {
        sorted[i] = isnan(logits[i]) ? -INFINITY : logits[i];
        best = sorted[i] > sorted[best] ? i : best;
    }
    if (sampler->temperature == 0)
        return best;

    qsort(sorted, (size_t)count, sizeof *sorted, by_falling_value);
    double least = sorted[(sampler->top_k > 0 ? NB_MIN(sampler->top_k, count) : count) - 1];
    if (sampler->top_p < 1) {
        double wanted = sampler->top_p * weight_from(sorted, count, least, sampler);
        int64_t last = 0;
        for (double sum = 1; last + 1 < count && sum < wanted;)
            sum += weight_of(sorted[++last], sorted[0], sampler);
        least = sorted[last];
    }
    double remaining = uniform * weight_from(sorted, count, least, sampler);
    for (int32_t i = 0; i < count; i++) {
        remaining -= logits[i] >= least ? weight_of(logits[i], sorted[0], sampler) : 0;
        if (remaining < 0)
            return i;
    }
    return best;
}

void nb_plain_sample(nb_stream *s, nb_tensor tokens, nb_tensor logits, int64_t vocab_size,
                     nb_tensor uniforms, const nb_sampler *sampler)
{
    for (int64_t row = 0; row < logits.rows; row++)
        ((int32_t *)tokens.data)[row] =
            draw(s->scratch, nb_row(logits, row), vocab_size, nb_row(uniforms, 0)[row], sampler);
}
