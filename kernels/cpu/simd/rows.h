/* The routines that work along one row. */
#pragma once

#include <math.h>

#include "kernels/cpu/simd/vector.h"
#include "tensor/fixed_point.h"

/* How far ahead of a pass along a row its memory is asked for. */
enum { STREAM_LEAD_BYTES = 2048 };

static void prefetch_output(nb_tensor t)
{
    for (int64_t row = 0; row < t.rows; row++)
        for (int64_t at = 0; at < t.cols * (int64_t)nb_dtype_size(t.dtype); at += LINE_BYTES)
            prefetch_to_write(nb_tensor_at(t, row, 0), at);
}

static void widen(float *y, const uint16_t *x, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES)
        store_up_to(y + i, load_bf16_up_to(x + i, count - i), count - i);
}

static void narrow(uint16_t *y, const float *x, int64_t count)
{
    int64_t i = 0;
    for (; i + VECTOR_HALVES <= count; i += VECTOR_HALVES)
        store_bf16_up_to(y + i, load(x + i), load(x + i + LANES), VECTOR_HALVES);
    int64_t n = count - i;
    if (n > 0)
        store_bf16_up_to(y + i, load_up_to(x + i, n),
                         n > LANES ? load_up_to(x + i + LANES, n - LANES) : splat(0), n);
}

static void scale_row(float *y, const float *x, float scale, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES)
        store_up_to(y + i, load_up_to(x + i, count - i) * scale, count - i);
}

static float dot(const float *a, const float *b, int64_t count)
{
    vec sums = splat(0);
    for (int64_t i = 0; i < count; i += LANES)
        sums = multiply_add(load_up_to(a + i, count - i), load_up_to(b + i, count - i), sums);
    return sum_lanes(sums);
}

static void add_rows(float *y, const float *a, const float *b, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES)
        store_up_to(y + i, load_up_to(a + i, count - i) + load_up_to(b + i, count - i), count - i);
}

INLINE float inverse_rms(float sum_of_squares, float eps, int64_t count)
{
    return isinf(sum_of_squares) ? NAN : 1 / sqrtf(sum_of_squares / (float)count + eps);
}

static void norm(float *y, const float *addend, const float *x, const float *w, float eps,
                 int64_t count)
{
    float scale = inverse_rms(dot(x, x, count), eps, count);
    for (int64_t i = 0; i < count; i += LANES) {
        int64_t n = count - i;
        vec normed = load_up_to(w + i, n) * (load_up_to(x + i, n) * scale);
        store_up_to(y + i, addend ? load_up_to(addend + i, n) + normed : normed, n);
    }
}

/* With g = w dy and s the inverse RMS, the gradient is s (g - x s^2 mean(g x)). */
static void norm_backward(float *dx, const float *addend, const float *dy, const float *x,
                          const float *w, float eps, int64_t count)
{
    vec squares = splat(0), products = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        int64_t n = count - i;
        vec value = load_up_to(x + i, n);
        squares = multiply_add(value, value, squares);
        products = multiply_add(load_up_to(w + i, n) * load_up_to(dy + i, n), value, products);
    }
    float scale = inverse_rms(sum_lanes(squares), eps, count);
    vec slope = splat(-sum_lanes(products) / (float)count * scale * scale);
    for (int64_t i = 0; i < count; i += LANES) {
        int64_t n = count - i;
        vec g = load_up_to(w + i, n) * load_up_to(dy + i, n);
        vec gradient = multiply_add(load_up_to(x + i, n), slope, g) * scale;
        store_up_to(dx + i, addend ? load_up_to(addend + i, n) + gradient : gradient, n);
    }
}

static void rotate(float *y, const float *x, const float *rotation, float direction, int64_t count)
{
    for (int64_t i = 0, half = count / 2; i < half; i += LANES) {
        int64_t n = half - i;
        vec a = load_up_to(x + i, n), b = load_up_to(x + half + i, n);
        vec cosine = load_up_to(rotation + i, n);
        vec sine = load_up_to(rotation + half + i, n) * direction;
        store_up_to(y + i, a * cosine - b * sine, n);
        store_up_to(y + half + i, b * cosine + a * sine, n);
    }
}

/* From e^-|x|, which cannot overflow. */
INLINE vec sigmoid(vec x)
{
    vec small = exponential(-magnitude(x));
    return choose(x < 0.0F, small, splat(1)) / (1.0F + small);
}

/* Two vectors of a row of activations, of which `count` values exist. */
typedef struct {
    vec part[2];
} span;

INLINE span load_span(const void *row, nb_dtype dtype, int64_t col, int64_t count)
{
    nb_tensor t = {.data = (void *)row, .dtype = dtype};
    prefetch(row, col * (int64_t)nb_dtype_size(dtype) + STREAM_LEAD_BYTES);
    return (span){{load_either(t, 0, col, count),
                   count > LANES ? load_either(t, 0, col + LANES, count - LANES) : splat(0)}};
}

INLINE void store_span(void *row, nb_dtype dtype, int64_t col, span values, int64_t count)
{
    if (dtype == NB_BF16) {
        store_bf16_up_to((uint16_t *)row + col, values.part[0], values.part[1], count);
        return;
    }
    store_up_to((float *)row + col, values.part[0], count);
    if (count > LANES)
        store_up_to((float *)row + col + LANES, values.part[1], count - LANES);
}

/* The activation of x is carried * open. */
typedef struct {
    vec carried, open;
    vec bend; /* cubic x^2 */
} opening;

INLINE opening open_gate(nb_gate function, vec x)
{
    vec bend = function.cubic * x * x;
    return (opening){function.carries_x ? x : splat(1), sigmoid(x * (function.linear + bend)),
                     bend};
}

INLINE void glu_of(void *y, const void *gate, const void *up, nb_gate function, int64_t count,
                   nb_dtype dtype)
{
    for (int64_t i = 0; i < count; i += VECTOR_HALVES) {
        int64_t n = count - i;
        span g = load_span(gate, dtype, i, n), u = load_span(up, dtype, i, n);
        prefetch_to_write(y, i * (int64_t)nb_dtype_size(dtype) + STREAM_LEAD_BYTES);
        UNROLLED
        for (int j = 0; j < 2; j++) {
            opening o = open_gate(function, g.part[j]);
            g.part[j] = o.carried * o.open * u.part[j];
        }
        store_span(y, dtype, i, g, n);
    }
}

static void glu(void *y, const void *gate, const void *up, nb_gate function, int64_t count,
                nb_dtype dtype)
{
    if (dtype == NB_F32)
        glu_of(y, gate, up, function, count, NB_F32);
    else
        glu_of(y, gate, up, function, count, NB_BF16);
}

/* The activation's slope is open (carried' + carried z' (1 - open)), for open = sigmoid(z). */
INLINE void glu_backward_of(void *d_gate, void *d_up, const void *dy, const void *gate,
                            const void *up, nb_gate function, int64_t count, nb_dtype dtype)
{
    const vec carried_slope = splat(function.carries_x ? 1 : 0);
    for (int64_t i = 0; i < count; i += VECTOR_HALVES) {
        int64_t n = count - i;
        span g = load_span(gate, dtype, i, n), u = load_span(up, dtype, i, n);
        span d = load_span(dy, dtype, i, n), dg, du;
        UNROLLED
        for (int j = 0; j < 2; j++) {
            opening o = open_gate(function, g.part[j]);
            vec z_slope = multiply_add(splat(3), o.bend, splat(function.linear));
            vec dy_open = d.part[j] * o.open;
            dg.part[j] = dy_open * u.part[j] *
                         multiply_add(o.carried * z_slope, 1.0F - o.open, carried_slope);
            du.part[j] = dy_open * o.carried;
        }
        store_span(d_gate, dtype, i, dg, n);
        store_span(d_up, dtype, i, du, n);
    }
}

static void glu_backward(void *d_gate, void *d_up, const void *dy, const void *gate, const void *up,
                         nb_gate function, int64_t count, nb_dtype dtype)
{
    if (dtype == NB_F32)
        glu_backward_of(d_gate, d_up, dy, gate, up, function, count, NB_F32);
    else
        glu_backward_of(d_gate, d_up, dy, gate, up, function, count, NB_BF16);
}

/* To the nearest integer, ties to even. Floats from 2^23 on are integers already. */
INLINE vec round_to_even(vec x)
{
    vec rounder = choose(x < 0.0F, splat(-0x1p23F), splat(0x1p23F));
    return choose(magnitude(x) < 0x1p23F, x + rounder - rounder, x);
}

static bool accumulate(int64_t *sum, const float *gradient, float limit, int64_t count)
{
    vec faults = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        vec values = load_up_to(gradient + i, count - i);
        ivec within = magnitude(values) < limit;
        faults = choose(within, faults, splat(1));
        float units[LANES];
        store(units, round_to_even(choose(within, values, splat(0)) * NB_GRADIENT_SCALE));
        if (count - i >= LANES) {
            for (int lane = 0; lane < LANES; lane++)
                sum[i + lane] += (int64_t)units[lane];
        } else {
            for (int lane = 0; lane < count - i; lane++)
                sum[i + lane] += (int64_t)units[lane];
        }
    }
    return sum_lanes(faults) == 0;
}
