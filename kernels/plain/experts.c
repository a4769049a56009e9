/* Nothing is sorted: row t k + j of the kept tensors is that of token t's choice j. */
#include "kernels/plain/experts.h"

#include <math.h>

#include "kernels/gate.h"
#include "kernels/host/host.h"
#include "kernels/plain/scalars.h"

static int32_t *choices_of(const nb_routing *routing, int64_t t)
{
    return nb_tensor_at(routing->choices, t, 0);
}

/* -- The router -- */

static bool is_among(int32_t expert, const int32_t *choices, int64_t count)
{
    for (int64_t j = 0; j < count; j++)
        if (choices[j] == expert)
            return true;
    return false;
}

static void choose(int32_t *choices, int64_t count, const float *logits, int64_t expert_count)
{
    for (int64_t j = 0; j < count; j++) {
        choices[j] = -1;
        for (int32_t e = 0; e < expert_count; e++)
            if (!is_among(e, choices, j) && (choices[j] < 0 || logits[e] > logits[choices[j]]))
                choices[j] = e;
    }
}

/* p[E] = token t's softmax, with zeros for the experts that are no part of it. */
static void softmax(double *p, const nb_routing *routing, const nb_router *router, int64_t t)
{
    const float *logits = nb_row(router->logits, t);
    const int32_t *choices = choices_of(routing, t);
    double sum = 0;
    for (int32_t e = 0; e < router->logits.cols; e++) {
        bool counts = router->normalizes_over_all || is_among(e, choices, routing->choices.cols);
        p[e] = counts * exp(router->logit_scale * ((double)logits[e] - logits[choices[0]]));
        sum += p[e];
    }
    for (int32_t e = 0; e < router->logits.cols; e++)
        p[e] /= sum;
}

static double expert_scale(const nb_router *router, int32_t expert)
{
    return router->expert_scales.format ? weight_at(&router->expert_scales, 0, expert) : 1;
}

void nb_plain_route(nb_stream *s, const nb_routing *routing, const nb_router *router)
{
    double *p = s->scratch;
    for (int64_t t = 0; t < router->logits.rows; t++) {
        int32_t *choices = choices_of(routing, t);
        choose(choices, routing->choices.cols, nb_row(router->logits, t), router->logits.cols);
        softmax(p, routing, router, t);
        for (int64_t j = 0; j < routing->choices.cols; j++)
            nb_row(routing->weights, t)[j] =
                (float)(p[choices[j]] * expert_scale(router, choices[j]));
    }
}

void nb_plain_route_backward(nb_stream *s, nb_tensor dx, nb_tensor residual, nb_tensor d_weights,
                             const nb_routing *routing, const nb_router *router)
{
    int64_t expert_count = router->logits.cols;
    double *p = s->scratch, *dp = p + expert_count;
    for (int64_t t = 0; t < dx.rows; t++) {
        const int32_t *choices = choices_of(routing, t);
        softmax(p, routing, router, t);
        double mean_dp = 0;
        for (int64_t e = 0; e < expert_count; e++)
            dp[e] = 0;
        for (int64_t j = 0; j < d_weights.cols; j++) {
            dp[choices[j]] = nb_row(d_weights, t)[j] * expert_scale(router, choices[j]);
            mean_dp += p[choices[j]] * dp[choices[j]];
        }
        for (int64_t i = 0; i < dx.cols; i++) {
            double sum = residual.data ? nb_row(residual, t)[i] : 0;
            for (int64_t e = 0; e < expert_count; e++)
                sum += router->logit_scale * p[e] * (dp[e] - mean_dp) *
                       weight_at(&router->weight, e, i);
            nb_row(dx, t)[i] = (float)sum;
        }
    }
}

/* -- One expert's linears -- */

typedef struct {
    const nb_linear_part *part;
    int64_t expert, outputs, inputs, rank;
    double lora_scale;
} expert_linear;

static expert_linear linear_of(const nb_experts *experts, const nb_linear_part *part,
                               int32_t expert)
{
    int64_t count = experts->sizes.count;
    return (expert_linear){part,
                           expert,
                           part->weight.rows / count,
                           part->weight.cols,
                           part->a.data ? part->a.rows / count : 0,
                           experts->lora_scale};
}

static float *row_of_a(nb_tensor a, const expert_linear *l, int64_t j)
{
    return nb_row(a, l->expert * l->rank + j);
}

static float *row_of_b(nb_tensor b, const expert_linear *l, int64_t o)
{
    return nb_row(b, l->expert * l->outputs + o);
}

/* u[r] = x A^T */
static void project(double *u, const double *x, const expert_linear *l)
{
    for (int64_t j = 0; j < l->rank; j++) {
        u[j] = 0;
        for (int64_t i = 0; i < l->inputs; i++)
            u[j] += x[i] * row_of_a(l->part->a, l, j)[i];
    }
}

static void apply(double *y, double *u, const double *x, const expert_linear *l)
{
    project(u, x, l);
    for (int64_t o = 0; o < l->outputs; o++) {
        y[o] = l->part->bias.format ? weight_at(&l->part->bias, l->expert, o) : 0;
        for (int64_t i = 0; i < l->inputs; i++)
            y[o] += x[i] * weight_at(&l->part->weight, l->expert * l->outputs + o, i);
        for (int64_t j = 0; j < l->rank; j++)
            y[o] += l->lora_scale * u[j] * row_of_b(l->part->b, l, o)[j];
    }
}

/* dx += the gradient of x, and so for A and B. */
static void apply_backward(double *dx, const double *dy, const double *x, const double *u,
                           const expert_linear *l)
{
    for (int64_t o = 0; o < l->outputs; o++)
        for (int64_t i = 0; i < l->inputs; i++)
            dx[i] += dy[o] * weight_at(&l->part->weight, l->expert * l->outputs + o, i);
    for (int64_t j = 0; j < l->rank; j++) {
        double du = 0;
        for (int64_t o = 0; o < l->outputs; o++) {
            du += l->lora_scale * dy[o] * row_of_b(l->part->b, l, o)[j];
            row_of_b(l->part->b_gradient, l, o)[j] += (float)(l->lora_scale * dy[o] * u[j]);
        }
        for (int64_t i = 0; i < l->inputs; i++) {
            dx[i] += du * row_of_a(l->part->a, l, j)[i];
            row_of_a(l->part->a_gradient, l, j)[i] += (float)(du * x[i]);
        }
    }
}

/* -- The experts -- */

/* A value of m, and its derivatives. */
typedef struct {
    double m, by_gate, by_up;
} gated;

static gated glu(const nb_experts *experts, double gate, double up)
{
    nb_gate form = nb_gate_of(experts->activation);
    double limit = experts->clamp.limit, passes_gate = 1, passes_up = 1;
    if (limit > 0) {
        form.linear = experts->clamp.slope;
        passes_gate = gate <= limit;
        passes_up = fabs(up) <= limit;
        gate = gate > limit ? limit : gate;
        up = (fabs(up) > limit ? copysign(limit, up) : up) + 1;
    }
    double open = sigmoid(gate * (form.linear + form.cubic * gate * gate));
    double slope = open + gate * open * (1 - open) * (form.linear + 3 * form.cubic * gate * gate);
    return (gated){gate * open * up, passes_gate * slope * up, passes_up * gate * open};
}

/* Room for one token's vectors. */
typedef struct {
    double *x, *sum, *z;        /* [D] */
    double *gate_up;            /* [2 F] */
    double *m, *dm;             /* [F] */
    double *u_gate_up, *u_down; /* [r] */
} vectors;

static vectors take_vectors(const nb_stream *s)
{
    int64_t d = s->limits.hidden_size, f = s->limits.experts.width;
    vectors v = {.x = s->scratch};
    v.sum = v.x + d;
    v.z = v.sum + d;
    v.gate_up = v.z + d;
    v.m = v.gate_up + 2 * f;
    v.dm = v.m + f;
    v.u_gate_up = v.dm + f;
    v.u_down = v.u_gate_up + s->limits.rank;
    return v;
}

size_t nb_plain_experts_scratch_bytes(const nb_kernel_limits *limits)
{
    int64_t of_vectors =
        3 * limits->hidden_size + 4 * (int64_t)limits->experts.width + 2 * (int64_t)limits->rank;
    return (size_t)NB_MAX(of_vectors, 2 * (int64_t)limits->experts.count) * sizeof(double);
}

static void start_token(const vectors *v, nb_tensor x, nb_tensor residual, int64_t t)
{
    for (int64_t i = 0; i < x.cols; i++) {
        v->x[i] = nb_row(x, t)[i];
        v->sum[i] = residual.data ? nb_row(residual, t)[i] : 0;
    }
}

static void store_sum(nb_tensor y, int64_t t, const vectors *v)
{
    for (int64_t i = 0; i < y.cols; i++)
        nb_row(y, t)[i] = (float)v->sum[i];
}

/* m, and z = Down(m), from a kept row of gate and up. */
static void finish_expert(const vectors *v, const float *gate_up, const nb_experts *experts,
                          const expert_linear *down)
{
    for (int64_t i = 0; i < down->inputs; i++)
        v->m[i] = glu(experts, gate_up[i], gate_up[down->inputs + i]).m;
    apply(v->z, v->u_down, v->m, down);
}

void nb_plain_experts(nb_stream *s, nb_tensor y, nb_tensor x, nb_tensor residual,
                      const nb_routing *routing, const nb_experts *experts)
{
    const vectors v = take_vectors(s);
    for (int64_t t = 0, row = 0; t < x.rows; t++) {
        start_token(&v, x, residual, t);
        for (int64_t j = 0; j < experts->sizes.chosen_count; j++, row++) {
            int32_t expert = choices_of(routing, t)[j];
            expert_linear gate_up = linear_of(experts, &experts->gate_up, expert);
            expert_linear down = linear_of(experts, &experts->down, expert);
            apply(v.gate_up, v.u_gate_up, v.x, &gate_up);
            for (int64_t o = 0; o < gate_up.outputs; o++)
                nb_row(experts->kept_gate_up, row)[o] = (float)v.gate_up[o];
            finish_expert(&v, nb_row(experts->kept_gate_up, row), experts, &down);
            for (int64_t i = 0; i < x.cols; i++)
                v.sum[i] += nb_row(routing->weights, t)[j] * v.z[i];
        }
        if (y.data)
            store_sum(y, t, &v);
    }
}

static void clear_gradients(nb_stream *s, const nb_linear_part *part)
{
    if (!part->a.data)
        return;
    nb_host_zero(s, part->a_gradient);
    nb_host_zero(s, part->b_gradient);
}

void nb_plain_experts_backward(nb_stream *s, nb_tensor dx, nb_tensor d_weights, nb_tensor dy,
                               nb_tensor x, const nb_routing *routing, const nb_experts *experts)
{
    const vectors v = take_vectors(s);
    int64_t width = experts->sizes.width;
    double *dz = v.z, *d_gate_up = v.gate_up;
    clear_gradients(s, &experts->gate_up);
    clear_gradients(s, &experts->down);
    for (int64_t t = 0, row = 0; t < x.rows; t++) {
        start_token(&v, x, (nb_tensor){0}, t);
        for (int64_t j = 0; j < experts->sizes.chosen_count; j++, row++) {
            int32_t expert = choices_of(routing, t)[j];
            expert_linear gate_up = linear_of(experts, &experts->gate_up, expert);
            expert_linear down = linear_of(experts, &experts->down, expert);
            const float *kept = nb_row(experts->kept_gate_up, row);
            finish_expert(&v, kept, experts, &down);
            double d_weight = 0;
            for (int64_t i = 0; i < x.cols; i++) {
                d_weight += nb_row(dy, t)[i] * v.z[i];
                dz[i] = (double)nb_row(routing->weights, t)[j] * nb_row(dy, t)[i];
            }
            nb_row(d_weights, t)[j] = (float)d_weight;

            for (int64_t i = 0; i < width; i++)
                v.dm[i] = 0;
            apply_backward(v.dm, dz, v.m, v.u_down, &down);
            for (int64_t i = 0; i < width; i++) {
                gated g = glu(experts, kept[i], kept[width + i]);
                d_gate_up[i] = v.dm[i] * g.by_gate;
                d_gate_up[width + i] = v.dm[i] * g.by_up;
            }
            project(v.u_gate_up, v.x, &gate_up);
            apply_backward(v.sum, d_gate_up, v.x, v.u_gate_up, &gate_up);
        }
        store_sum(dx, t, &v);
    }
}

/* -- A shared expert's gate -- */

static double gate_of(nb_tensor x, int64_t t, const nb_weight *w)
{
    double sum = 0;
    for (int64_t i = 0; i < x.cols; i++)
        sum += nb_row(x, t)[i] * weight_at(w, 0, i);
    return sigmoid(sum);
}

void nb_plain_add_gated(nb_stream *s, nb_tensor y, nb_tensor z, nb_tensor x, const nb_weight *w)
{
    (void)s;
    for (int64_t t = 0; t < y.rows; t++) {
        double gate = gate_of(x, t, w);
        for (int64_t i = 0; i < y.cols; i++)
            nb_row(y, t)[i] = (float)(nb_row(y, t)[i] + gate * nb_row(z, t)[i]);
    }
}

void nb_plain_add_gated_backward(nb_stream *s, nb_tensor dz, nb_tensor dx, nb_tensor dy,
                                 nb_tensor z, nb_tensor x, const nb_weight *w)
{
    (void)s;
    for (int64_t t = 0; t < dy.rows; t++) {
        double gate = gate_of(x, t, w), d_gate = 0;
        for (int64_t i = 0; i < dy.cols; i++)
            d_gate += (double)nb_row(dy, t)[i] * nb_row(z, t)[i];
        for (int64_t i = 0; i < dy.cols; i++) {
            nb_row(dz, t)[i] = (float)(gate * nb_row(dy, t)[i]);
            nb_row(dx, t)[i] =
                (float)(nb_row(dx, t)[i] + d_gate * gate * (1 - gate) * weight_at(w, 0, i));
        }
    }
}
