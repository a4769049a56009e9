/* The gate of an expert's MLP, with gpt-oss's clamp. */
#pragma once

#include "kernels/cpu/simd/rows.h"

/* m = gate * o.open * up */
typedef struct {
    vec gate, up;
    ivec cuts_gate, cuts_up;
    opening o;
} clamped;

/* NaN is never cut. */
INLINE clamped clamp_and_open(nb_expert_glu form, vec gate, vec up)
{
    const vec limit = splat(form.limit);
    clamped c = {.cuts_gate = gate > limit, .cuts_up = magnitude(up) > limit};
    c.gate = choose(c.cuts_gate, limit, gate);
    c.up = choose(c.cuts_up, (vec)((ivec)limit | ((ivec)up & INT32_MIN)), up) + form.up_offset;
    c.o = open_gate(form.function, c.gate);
    return c;
}

INLINE void expert_glu_of(void *m, const void *gate_up, nb_expert_glu form, int64_t count,
                          nb_dtype dtype)
{
    for (int64_t i = 0; i < count; i += VECTOR_HALVES) {
        int64_t n = count - i;
        span g = load_span(gate_up, dtype, i, n), u = load_span(gate_up, dtype, count + i, n);
        UNROLLED
        for (int j = 0; j < 2; j++) {
            clamped c = clamp_and_open(form, g.part[j], u.part[j]);
            g.part[j] = c.gate * c.o.open * c.up;
        }
        store_span(m, dtype, i, g, n);
    }
}

static void expert_glu(void *m, const void *gate_up, nb_expert_glu form, int64_t count,
                       nb_dtype dtype)
{
    if (dtype == NB_F32)
        expert_glu_of(m, gate_up, form, count, NB_F32);
    else
        expert_glu_of(m, gate_up, form, count, NB_BF16);
}

INLINE float expert_glu_backward_of(void *gate_up, void *dm, float weight, nb_expert_glu form,
                                    int64_t count, nb_dtype dtype)
{
    vec products = splat(0);
    for (int64_t i = 0; i < count; i += VECTOR_HALVES) {
        int64_t n = count - i;
        span g = load_span(gate_up, dtype, i, n), u = load_span(gate_up, dtype, count + i, n);
        span d = load_span(dm, NB_F32, i, n), dg, du, weighted;
        UNROLLED
        for (int j = 0; j < 2; j++) {
            clamped c = clamp_and_open(form, g.part[j], u.part[j]);
            vec m = c.gate * c.o.open * c.up, d_open = weight * d.part[j] * c.o.open;
            vec z_slope = multiply_add(splat(3), c.o.bend, splat(form.function.linear));
            vec slope = multiply_add(c.gate * z_slope, 1.0F - c.o.open, splat(1));
            dg.part[j] = choose(c.cuts_gate, splat(0), d_open * c.up * slope);
            du.part[j] = choose(c.cuts_up, splat(0), d_open * c.gate);
            weighted.part[j] = weight * m;
            products = multiply_add(d.part[j], m, products);
        }
        store_span(gate_up, dtype, i, dg, n);
        store_span(gate_up, dtype, count + i, du, n);
        store_span(dm, dtype, i, weighted, n);
    }
    return sum_lanes(products);
}

static float expert_glu_backward(void *gate_up, void *dm, float weight, nb_expert_glu form,
                                 int64_t count, nb_dtype dtype)
{
    return dtype == NB_F32 ? expert_glu_backward_of(gate_up, dm, weight, form, count, NB_F32)
                           : expert_glu_backward_of(gate_up, dm, weight, form, count, NB_BF16);
}
