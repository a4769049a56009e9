/* Softmax along a row of logits, and down the columns of attention scores. A maximum may miss a
 * NaN, but the exponential that follows does not. */
#pragma once

#include <math.h>

#include "kernels/cpu/simd/vector.h"

static float row_max(const float *x, float floor, int64_t count)
{
    /* Two chains, since one would wait on its own latency. */
    vec even = splat(floor), odd = even;
    int64_t i = 0;
    for (; i + LANES + LANES <= count; i += LANES + LANES) {
        even = maximum(even, load(x + i));
        odd = maximum(odd, load(x + i + LANES));
    }
    vec both = maximum(even, odd);
    for (int lane = 0; lane < LANES; lane++)
        floor = NB_MAX(both[lane], floor);
    for (; i < count; i++)
        floor = NB_MAX(x[i], floor);
    return floor;
}

/* tanh |z| = (1 - e) / (1 + e), for e = exp(-2 |z|), which cannot overflow. */
static void soft_cap(float *x, float cap, int64_t count)
{
    const float rate = -2 / cap;
    for (int64_t i = 0; i < count; i += LANES) {
        vec logits = load_up_to(x + i, count - i), e = exponential(magnitude(logits) * rate);
        vec capped = cap * (1.0F - e) / (1.0F + e);
        store_up_to(x + i, choose(logits < 0.0F, -capped, capped), count - i);
    }
}

/* The slope of tanh is 1 - tanh^2. The bound is for a logit of minus infinity. */
INLINE vec times_cap_slope(vec powers, vec logits, float cap)
{
    vec tangent = logits * (1 / cap);
    return powers * maximum(multiply_add(-tangent, tangent, splat(1)), splat(0));
}

/* A cap of 0 is none. */
INLINE float exponentiate_row(float *x, float shift, float cap, int64_t count)
{
    vec sums = splat(0);
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        vec logits = load(x + i), powers = exponential(logits - shift);
        store(x + i, cap > 0 ? times_cap_slope(powers, logits, cap) : powers);
        sums += powers;
    }
    if (i < count) {
        ivec present = lane_numbers() < (int32_t)(count - i);
        vec logits = load_first(x + i, count - i);
        vec powers = exponential(choose(present, logits - shift, splat(-INFINITY)));
        store_first(x + i, cap > 0 ? times_cap_slope(powers, logits, cap) : powers, count - i);
        sums += powers;
    }
    return sum_lanes(sums);
}

static float exponentiate(float *x, float shift, int64_t count)
{
    return exponentiate_row(x, shift, 0, count);
}

static float exponentiate_capped(float *x, float shift, float cap, int64_t count)
{
    return exponentiate_row(x, shift, cap, count);
}

/* Sets the scores that LANES columns may not see to minus infinity. */
INLINE void hide_unseen(const nb_scores *scores, int64_t col)
{
    if (scores->all_seen)
        return;
    ivec oldest = load_integers(scores->oldest + col) - scores->first_key;
    ivec newest = load_integers(scores->newest + col) - scores->first_key;
    float *score = scores->values + col;
    for (int32_t n = 0, count = (int32_t)scores->key_count; n < count;
         n++, score += NB_QUERY_COLUMNS)
        store(score, choose((oldest <= n) & (newest >= n), load(score), splat(-INFINITY)));
}

static void softmax_step(const nb_scores *scores, float *maxima, float *sums, float *outputs,
                         int64_t head_size)
{
    const int64_t end = scores->key_count * NB_QUERY_COLUMNS;
    const vec scale = splat(scores->scale);
    float *values = scores->values;
    for (int64_t col = 0; col < scores->column_count; col += LANES) {
        hide_unseen(scores, col);
        vec old_max = load(maxima + col), max = splat(-INFINITY), sum = splat(0);
        for (int64_t i = col; i < end; i += NB_QUERY_COLUMNS)
            max = maximum(max, load(values + i));
        max = maximum(max * scale, old_max);
        for (int64_t i = col; i < end; i += NB_QUERY_COLUMNS) {
            vec power = exponential(load(values + i) * scale - max);
            store(values + i, power);
            sum += power;
        }
        vec shrink = exponential(old_max - max);
        store(maxima + col, max);
        store(sums + col, multiply_add(load(sums + col), shrink, sum));
        for (int64_t i = col; i < head_size * NB_QUERY_COLUMNS; i += NB_QUERY_COLUMNS)
            store(outputs + i, load(outputs + i) * shrink);
    }
}

static void softmax_backward(const nb_scores *scores, float *dp, const float *log_sums,
                             const float *mean_dp)
{
    const int64_t end = scores->key_count * NB_QUERY_COLUMNS;
    const vec scale = splat(scores->scale);
    float *values = scores->values;
    for (int64_t col = 0; col < scores->column_count; col += LANES) {
        hide_unseen(scores, col);
        vec log_sum = load(log_sums + col), mean = load(mean_dp + col);
        for (int64_t i = col; i < end; i += NB_QUERY_COLUMNS) {
            vec p = exponential(load(values + i) * scale - log_sum);
            store(values + i, p);
            store(dp + i, p * scale * (load(dp + i) - mean));
        }
    }
}
