/* What the gated delta rule does between its products. ../delta_chunk.c has the algebra. */
#pragma once

#include "kernels/cpu/simd/vector.h"

enum { CHUNK_VECTORS = NB_CHUNK_TOKENS / LANES };

/* NaN stays NaN. */
INLINE vec zero_below(vec x, float least)
{
    return (vec)((ivec)x & ~(magnitude(x) < least));
}

/* A state that nothing is written to fades for ever. It is cut off where `exponential` is. */
INLINE vec zero_if_faded(vec x)
{
    return zero_below(x, 0x1p-63F);
}

INLINE void add_scaled_vector(float *y, const float *addend, const float *x, vec scale, int64_t at,
                              int64_t count)
{
    vec value = load_up_to(x + at, count);
    value = addend ? multiply_add(value, scale, load_up_to(addend + at, count)) : value * scale;
    store_up_to(y + at, zero_if_faded(value), count);
}

static void add_scaled(float *y, const float *addend, const float *x, float scale, int64_t count)
{
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        add_scaled_vector(y, addend, x, splat(scale), i, LANES);
    if (i < count)
        add_scaled_vector(y, addend, x, splat(scale), i, count - i);
}

/* Forward substitution. The shorter way, by powers of the scores, fails where keys are nearly
 * parallel: the powers grow as binomial coefficients do, and then cancel. */
static void invert_scores(nb_chunk_weights *w, int64_t n)
{
    for (int32_t i = 0; i < n; i++) {
        vec row[CHUNK_VECTORS];
        UNROLLED
        for (int32_t v = 0; v < CHUNK_VECTORS; v++)
            row[v] = choose(lane_numbers() + v * LANES == i, splat(1), splat(0));
        for (int32_t j = 0; j < i; j++) {
            vec score = splat(-w->scores[i][j]);
            UNROLLED
            for (int64_t v = 0; v < CHUNK_VECTORS; v++)
                row[v] = multiply_add(score, load(w->inverse[j] + v * LANES), row[v]);
        }
        UNROLLED
        for (int64_t v = 0; v < CHUNK_VECTORS; v++)
            store(w->inverse[i] + v * LANES,
                  zero_below(row[v], expf(NB_LEAST_LOG_WEIGHT)) * w->betas[i]);
    }
}

static void weigh_chunk(nb_chunk_weights *w, const float *dots, const float *units, int64_t n)
{
    for (int32_t col = 0; col < n; col += LANES) {
        const ivec j = lane_numbers() + col;
        /* Each column has a sum of its own. A difference of two sums from the chunk's start would
         * lose a weak decay that follows a strong one. */
        vec log_decay = splat(0), weight = splat(0);
        for (int32_t i = 0; i < n; i++) {
            log_decay = choose(j < i, log_decay + w->log_decays[i], splat(0));
            ivec is_zero = (j > i) | (log_decay < NB_LEAST_LOG_WEIGHT);
            weight = exponential(choose(is_zero, splat(0), log_decay)) *
                     choose(is_zero, splat(0), load(units + col));
            store(w->factors[i] + col, choose(j < i, weight * units[i], splat(0)));
            store(w->factors[n + i] + col, weight * units[n + i]);
        }
        store(w->writes + col, weight);
        for (int64_t i = 0; i < 2 * n; i++)
            store(w->scores[i] + col,
                  load(w->factors[i] + col) * load(dots + i * NB_CHUNK_TOKENS + col));
    }
    invert_scores(w, n);
}

/* Token i's decay lies between each j < i and each token from i on. Summing just those pairs, with
 * nothing to cancel, keeps the tiny gradient of a strong decay accurate. */
static void weigh_chunk_backward(float *d_dots, float *d_log_decays, const float *d_scores,
                                 const float *d_log_writes, const nb_chunk_weights *w, int64_t n)
{
    float later[NB_CHUNK_TOKENS];
    memcpy(later, d_log_writes, (size_t)n * sizeof(float));
    for (int32_t i = (int32_t)n - 1; i >= 0; i--) {
        vec crossing = splat(0);
        for (int32_t col = 0; col <= i; col += LANES) {
            int64_t k_at = i * NB_CHUNK_TOKENS + col, q_at = k_at + n * NB_CHUNK_TOKENS;
            vec d_k = -load(d_scores + k_at), d_q = load(d_scores + q_at);
            store(d_dots + k_at, multiply_add(d_k, load(w->factors[i] + col), load(d_dots + k_at)));
            store(d_dots + q_at,
                  multiply_add(d_q, load(w->factors[n + i] + col), load(d_dots + q_at)));
            vec sum = multiply_add(d_k, load(w->scores[i] + col), load(later + col));
            sum = multiply_add(d_q, load(w->scores[n + i] + col), sum);
            store(later + col, sum);
            crossing += choose(lane_numbers() + col < i, sum, splat(0));
        }
        d_log_decays[i] += sum_lanes(crossing);
    }
}
