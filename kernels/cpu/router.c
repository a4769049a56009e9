/* What weighs the experts: the router, and the gate of a shared expert. A token is a task. */
#include "kernels/cpu/experts.h"
#include "kernels/cpu/product.h"

/* Tokens whose logits' gradients are in scratch memory at once. */
enum { BATCH_TOKENS = 2048 };

nb_scratch_need nb_router_need(const nb_kernel_limits *limits)
{
    int64_t width = nb_scratch_stride(NB_MAX(limits->hidden_size, limits->experts.count));
    int64_t logit_rows = limits->experts.count > 0 ? NB_MIN(limits->token_count, BATCH_TOKENS) : 0;
    return (nb_scratch_need){
        .per_thread = 2 * width,
        .shared = NB_MAX(width, logit_rows * nb_scratch_stride(limits->experts.count))};
}

/* -- The router -- */

typedef struct {
    const nb_stream *stream;
    const nb_routing *routing;
    const nb_router *router;
    nb_tensor d_weights, d_logits; /* the second from first_token on */
    int64_t first_token;
} router_job;

/* An insertion sort that keeps the best `count`. */
static void choose(int32_t *choices, int64_t count, const float *logits, int64_t expert_count)
{
    for (int32_t e = 0; e < expert_count; e++) {
        int64_t place = NB_MIN(e, count);
        for (; place > 0 && logits[e] > logits[choices[place - 1]]; place--)
            if (place < count)
                choices[place] = choices[place - 1];
        if (place < count)
            choices[place] = e;
    }
}

/* p[E] = token t's softmax, of which only the experts that are part of it may be used. */
static void softmax(float *p, const router_job *job, int64_t t)
{
    const nb_routines *routines = nb_routines_of(job->stream);
    const nb_router *router = job->router;
    const float *logits = nb_row(router->logits, t);
    const int32_t *choices = nb_tensor_at(job->routing->choices, t, 0);
    for (int64_t e = 0; e < router->logits.cols; e++)
        p[e] = router->logit_scale * (logits[e] - logits[choices[0]]);
    float sum = routines->exponentiate(p, 0, router->logits.cols);
    /* A NaN must show even where it was not chosen. */
    if (!router->normalizes_over_all && !isnan(sum)) {
        sum = 0;
        for (int64_t j = 0; j < job->routing->choices.cols; j++)
            sum += p[choices[j]];
    }
    routines->scale(p, p, 1 / sum, router->logits.cols);
}

static float expert_scale(const nb_router *router, int32_t expert)
{
    float scale = 1;
    if (router->expert_scales.format)
        nb_weight_decode(&scale, &router->expert_scales, expert, 1);
    return scale;
}

static void route_token(const void *context, int64_t t, int thread)
{
    const router_job *job = context;
    const nb_routing *routing = job->routing;
    int32_t *choices = nb_tensor_at(routing->choices, t, 0);
    float *p = nb_thread_scratch(job->stream, thread);
    choose(choices, routing->choices.cols, nb_row(job->router->logits, t),
           job->router->logits.cols);
    softmax(p, job, t);
    for (int64_t j = 0; j < routing->choices.cols; j++)
        nb_row(routing->weights, t)[j] = p[choices[j]] * expert_scale(job->router, choices[j]);
}

/* A logit costs about as much as this many values of a plain pass along a row. */
enum { LOGIT_COST = 16 };

void nb_cpu_route(nb_stream *s, const nb_routing *routing, const nb_router *router)
{
    nb_for_each_row(s, router->logits.rows, LOGIT_COST * router->logits.cols, route_token,
                    &(router_job){s, routing, .router = router});
}

/* d_logits = logit_scale p (dp - the mean of dp under p), left in the routines' dtype. */
static void route_token_backward(const void *context, int64_t row, int thread)
{
    const router_job *job = context;
    const nb_routines *routines = nb_routines_of(job->stream);
    const nb_router *router = job->router;
    const int64_t t = job->first_token + row;
    const int32_t *choices = nb_tensor_at(job->routing->choices, t, 0);
    const float *d_weights = nb_row(job->d_weights, t);
    float *p = nb_thread_scratch(job->stream, thread), *d_logits = nb_row(job->d_logits, row);
    softmax(p, job, t);
    float mean_dp = 0;
    for (int64_t j = 0; j < job->d_weights.cols; j++)
        mean_dp += p[choices[j]] * (d_weights[j] * expert_scale(router, choices[j]));
    routines->scale(d_logits, p, router->normalizes_over_all ? -router->logit_scale * mean_dp : 0,
                    router->logits.cols);
    for (int64_t j = 0; j < job->d_weights.cols; j++) {
        float dp = d_weights[j] * expert_scale(router, choices[j]);
        d_logits[choices[j]] = router->logit_scale * p[choices[j]] * (dp - mean_dp);
    }
    nb_store_row(routines, nb_narrowed_view(routines, job->d_logits), row, d_logits);
}

void nb_cpu_route_backward(nb_stream *s, nb_tensor dx, nb_tensor residual, nb_tensor d_weights,
                           const nb_routing *routing, const nb_router *router)
{
    const int64_t expert_count = router->logits.cols, stride = nb_scratch_stride(expert_count);
    for (int64_t t = 0; t < dx.rows; t += BATCH_TOKENS) {
        int64_t rows = NB_MIN(dx.rows - t, BATCH_TOKENS);
        nb_tensor d_logits = {nb_shared_scratch(s, rows * stride), NB_F32, rows, expert_count,
                              stride};
        nb_for_each_row(s, rows, LOGIT_COST * expert_count, route_token_backward,
                        &(router_job){s, routing, router, d_weights, d_logits, t});
        nb_product product = {.out = nb_tensor_rows(dx, t, rows), .term_count = 1};
        product.addend = residual.data ? product.out : residual;
        product.terms[0] = (nb_term){nb_left_of(nb_narrowed_view(nb_routines_of(s), d_logits)),
                                     {.weight = &router->weight},
                                     .depth = expert_count};
        nb_multiply(s, &product, 1);
    }
}

/* -- A shared expert's gate -- */

typedef struct {
    const nb_stream *stream;
    const float *w;
    nb_tensor z, x;
    nb_tensor y; /* or in the backward pass, its gradient */
    nb_tensor dz, dx;
} gate_job;

static gate_job gate_job_of(const nb_stream *s, nb_tensor y, nb_tensor z, nb_tensor x,
                            const nb_weight *w)
{
    float *values = nb_shared_scratch(s, w->cols);
    nb_routines_of(s)->decode(values, w, 0, w->cols);
    return (gate_job){s, values, z, x, .y = y};
}

/* Row t in fp32: where it is, or in the first or second `slot` of the thread's scratch memory. */
static float *floats_of(const gate_job *job, nb_tensor tensor, int64_t t, int thread, int slot)
{
    if (tensor.dtype == NB_F32)
        return nb_row(tensor, t);
    float *values = nb_thread_scratch(job->stream, thread) + slot * nb_scratch_stride(tensor.cols);
    nb_load_row(nb_routines_of(job->stream), values, tensor, t);
    return values;
}

static float gate_of(const gate_job *job, int64_t t, int thread)
{
    const float *x = floats_of(job, job->x, t, thread, 0);
    return 1 / (1 + expf(-nb_routines_of(job->stream)->dot(x, job->w, job->x.cols)));
}

static void add_gated_token(const void *context, int64_t t, int thread)
{
    const gate_job *job = context;
    const nb_routines *routines = nb_routines_of(job->stream);
    float gate = gate_of(job, t, thread), *y = floats_of(job, job->y, t, thread, 0);
    routines->add_scaled(y, y, floats_of(job, job->z, t, thread, 1), gate, job->y.cols);
    nb_store_row(routines, job->y, t, y);
}

void nb_cpu_add_gated(nb_stream *s, nb_tensor y, nb_tensor z, nb_tensor x, const nb_weight *w)
{
    gate_job job = gate_job_of(s, y, z, x, w);
    nb_for_each_row(s, y.rows, 2 * y.cols, add_gated_token, &job);
}

static void add_gated_token_backward(const void *context, int64_t t, int thread)
{
    const gate_job *job = context;
    const nb_routines *routines = nb_routines_of(job->stream);
    const int64_t d = job->y.cols;
    float gate = gate_of(job, t, thread), *dy = floats_of(job, job->y, t, thread, 1);
    float d_gate = routines->dot(dy, floats_of(job, job->z, t, thread, 0), d);
    float *dz = nb_thread_scratch(job->stream, thread);
    routines->scale(dz, dy, gate, d);
    nb_store_row(routines, job->dz, t, dz);
    float *dx = floats_of(job, job->dx, t, thread, 0);
    routines->add_scaled(dx, dx, job->w, d_gate * gate * (1 - gate), d);
    nb_store_row(routines, job->dx, t, dx);
}

void nb_cpu_add_gated_backward(nb_stream *s, nb_tensor dz, nb_tensor dx, nb_tensor dy, nb_tensor z,
                               nb_tensor x, const nb_weight *w)
{
    gate_job job = gate_job_of(s, dy, z, x, w);
    job.dz = dz;
    job.dx = dx;
    nb_for_each_row(s, dy.rows, 3 * dy.cols, add_gated_token_backward, &job);
}
