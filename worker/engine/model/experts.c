/* A mixture of experts, as a layer's feed-forward part:
 *
 *     n       = rms_norm(x)
 *     routing = route(Router(n))
 *     routed  = the sum, over a token's chosen experts, of weight expert(n)
 *
 * f(x) is that sum, or has the gated MLP of mlp.c beside it, in one of two ways:
 *
 *     f(x) = routed + sigmoid(SharedGate(n)) mlp(x)
 *     f(x) = rms_norm(routed) + rms_norm(mlp(x))
 *
 * In the second, the router and the experts each have a norm of x of their own. Letters are those
 * of kernels.h. */
#include "engine/model/branch.h"

static const nb_tensor absent;

/* -- Tensors -- */

typedef struct {
    nb_tensor logits;     /* fp32 [T, E] */
    nb_routing routing;   /* [T, k] */
    nb_tensor d_weights;  /* the same */
    nb_tensor gate_up;    /* [T k, 2 F] */
    nb_tensor mlp, d_mlp; /* [T, D], the output of the MLP beside them; or absent */
    nb_tensor routed;     /* [T, D], where it has a norm; or absent */
} tensors;

/* A GPU stores a product's rows in whole vectors. */
static int32_t logits_stride(const nb_experts_kind *kind)
{
    return NB_ROUND_UP(kind->sizes.count, 8);
}

/* The MLP's come first, which is where it looks for them. */
static tensors take_tensors(nb_branch_memory *memory, const nb_workload *workload, int32_t layer)
{
    const nb_experts_kind *kind = &nb_kind_of(&workload->config, layer)->experts;
    nb_arena *scratch = nb_arena_for(memory, NB_SCRATCH);
    nb_arena *recomputable = nb_arena_for(memory, NB_RECOMPUTABLE);
    int64_t width = workload->config.hidden_size, chosen_count = kind->sizes.chosen_count;
    bool trains = workload->purpose == NB_TRAIN;
    tensors t = {0};
    if (kind->beside != NB_NO_MLP) {
        nb_mlp_branch.plan(memory, workload, layer);
        t.mlp = nb_take_activation(recomputable, width);
        t.d_mlp = trains ? nb_take_linear_operand(scratch, width) : absent;
    }
    if (kind->beside == NB_NORMED_MLP)
        t.routed = nb_take_activation(recomputable, width);
    t.logits = nb_take_per_token(recomputable, NB_F32, logits_stride(kind));
    t.logits.cols = kind->sizes.count;
    t.routing.choices = nb_take_per_token(recomputable, NB_I32, chosen_count);
    t.routing.weights = nb_take_per_token(recomputable, NB_F32, chosen_count);
    t.gate_up = nb_take_rows(recomputable, recomputable->most_tokens * chosen_count,
                             2 * (int64_t)kind->sizes.width);
    t.gate_up.rows = recomputable->token_count * chosen_count;
    if (trains)
        t.d_weights = nb_take_per_token(scratch, NB_F32, chosen_count);
    return t;
}

static void plan(nb_branch_memory *memory, const nb_workload *workload, int32_t layer)
{
    take_tensors(memory, workload, layer);
}

/* -- The formula, for one layer and one micro-batch -- */

typedef struct {
    const nb_pass *p;
    int32_t layer;
    nb_mlp_beside beside;
    const nb_layer_weights *weights;
    tensors t;
    nb_tensor x, n, dn;
    nb_router router;
    nb_experts experts;
} steps;

static steps bind_steps(const nb_pass *p, int32_t layer, nb_tensor x)
{
    const nb_experts_kind *kind = &nb_kind_of(&p->workload->config, layer)->experts;
    const nb_layer_weights *weights = &p->weights->layers[layer];
    const nb_lora *lora = &p->workload->lora;
    nb_branch_memory memory = nb_bind_memory(p, layer, NB_FEED_BRANCH);
    const tensors t = take_tensors(&memory, p->workload, layer);
    return (steps){
        .p = p,
        .layer = layer,
        .beside = kind->beside,
        .weights = weights,
        .t = t,
        .x = x,
        .n = nb_pass_rows(p, p->memory->n),
        .dn = nb_pass_rows(p, p->memory->dn),
        .router = {.logits = t.logits,
                   .weight = weights->constants[NB_ROUTER],
                   .logit_scale = kind->logit_scale,
                   .normalizes_over_all = kind->normalizes_over_all,
                   .expert_scales = weights->constants[NB_EXPERT_SCALES]},
        .experts = {.sizes = kind->sizes,
                    .gate_up = nb_bind_module(p, layer, NB_EXPERTS_GATE_UP),
                    .down = nb_bind_module(p, layer, NB_EXPERTS_DOWN),
                    .lora_scale = lora->rank ? nb_lora_scale(lora) : 0,
                    .activation = p->workload->config.activation,
                    .clamp = kind->clamp,
                    .kept_gate_up = t.gate_up},
    };
}

static void norm(const steps *s, nb_tensor y, nb_tensor x, nb_tensor residual, nb_norm_id which)
{
    s->p->kernels->rms_norm(s->p->stream, y, x, residual, &s->weights->norms[which],
                            s->p->workload->config.norm_eps);
}

static void norm_backward(const steps *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                          nb_tensor residual, nb_norm_id which)
{
    s->p->kernels->rms_norm_backward(s->p->stream, dx, dy, x, residual, &s->weights->norms[which],
                                     s->p->workload->config.norm_eps);
}

/* Leaves the norm of x in n. */
static void route(const steps *s, nb_norm_id norm_of_x)
{
    const nb_kernels *op = s->p->kernels;
    const nb_linear linear = {
        .parts = {{.weight = s->router.weight, .bias = s->weights->constants[NB_ROUTER_BIAS]}},
        .part_count = 1};
    norm(s, s->n, s->x, absent, norm_of_x);
    op->linear(s->p->stream, s->t.logits, absent, s->n, absent, &linear, &(nb_dropout){0});
    op->route(s->p->stream, &s->t.routing, &s->router);
}

static void add_routed(const steps *s, nb_tensor y, nb_tensor residual)
{
    const nb_kernels *op = s->p->kernels;
    route(s, NB_FEED_NORM);
    op->experts(s->p->stream, y, s->n, residual, &s->t.routing, &s->experts);
    if (y.data && s->beside == NB_GATED_MLP)
        op->add_gated(s->p->stream, y, s->t.mlp, s->n, &s->weights->constants[NB_SHARED_GATE]);
}

static void add_routed_backward(const steps *s, nb_tensor dx, nb_tensor dy)
{
    const nb_kernels *op = s->p->kernels;
    nb_stream *stream = s->p->stream;
    norm(s, s->n, s->x, absent, NB_FEED_NORM);
    op->experts_backward(stream, s->dn, s->t.d_weights, dy, s->n, &s->t.routing, &s->experts);
    op->route_backward(stream, s->dn, s->dn, s->t.d_weights, &s->t.routing, &s->router);
    if (s->beside == NB_GATED_MLP)
        op->add_gated_backward(stream, s->t.d_mlp, s->dn, dy, s->t.mlp, s->n,
                               &s->weights->constants[NB_SHARED_GATE]);
    norm_backward(s, dx, s->dn, s->x, dx, NB_FEED_NORM);
}

static void add_normed(const steps *s, nb_tensor y, nb_tensor residual)
{
    route(s, NB_ROUTER_NORM);
    norm(s, s->n, s->x, absent, NB_EXPERTS_NORM);
    s->p->kernels->experts(s->p->stream, s->t.routed, s->n, absent, &s->t.routing, &s->experts);
    if (!y.data)
        return;
    norm(s, y, s->t.mlp, residual, NB_MLP_OUTPUT_NORM);
    norm(s, y, s->t.routed, y, NB_EXPERTS_OUTPUT_NORM);
}

static void add_normed_backward(const steps *s, nb_tensor dx, nb_tensor dy)
{
    const nb_kernels *op = s->p->kernels;
    nb_stream *stream = s->p->stream;
    nb_tensor d_routed = s->t.d_mlp; /* until the experts have read it */
    norm_backward(s, d_routed, dy, s->t.routed, absent, NB_EXPERTS_OUTPUT_NORM);
    norm(s, s->n, s->x, absent, NB_EXPERTS_NORM);
    op->experts_backward(stream, s->dn, s->t.d_weights, d_routed, s->n, &s->t.routing, &s->experts);
    norm_backward(s, s->t.d_mlp, dy, s->t.mlp, absent, NB_MLP_OUTPUT_NORM);

    norm_backward(s, dx, s->dn, s->x, dx, NB_EXPERTS_NORM);
    op->route_backward(stream, s->dn, absent, s->t.d_weights, &s->t.routing, &s->router);
    norm_backward(s, dx, s->dn, s->x, dx, NB_ROUTER_NORM);
}

static void forward(const nb_pass *p, int32_t layer, nb_tensor y, nb_tensor x, nb_tensor residual)
{
    const steps s = bind_steps(p, layer, x);
    if (s.beside != NB_NO_MLP)
        nb_mlp_branch.forward(p, layer, s.t.mlp, x, absent);
    (s.beside == NB_NORMED_MLP ? add_normed : add_routed)(&s, y, residual);
}

static void backward(const nb_pass *p, int32_t layer, nb_tensor dx, nb_tensor dy, nb_tensor x)
{
    const steps s = bind_steps(p, layer, x);
    (s.beside == NB_NORMED_MLP ? add_normed_backward : add_routed_backward)(&s, dx, dy);
    if (s.beside != NB_NO_MLP)
        nb_mlp_branch.backward(p, layer, dx, s.t.d_mlp, x);
}

/* -- Its self-check -- */

/* A layer's experts can have a billion values, so their widths and their count are each checked on
 * their own. */
static void add_cases(nb_job_cases *cases, int32_t layer)
{
    const nb_model_config *config = &cases->workload->config;
    const nb_layer_kind *kind = nb_kind_of(config, layer);
    const nb_experts_kind *e = &kind->experts;
    const nb_case router = {.width = config->hidden_size,
                            .format = NB_WEIGHT_BF16,
                            .has_residual = e->beside != NB_NORMED_MLP,
                            .experts = e->sizes,
                            .normalizes_over_all = e->normalizes_over_all,
                            .scales_experts = nb_find_constant(kind, NB_EXPERT_SCALES).rows > 0};
    nb_case *logits = nb_add_case_like(cases, "the job's router's logits", nb_case_linear, router);
    logits->outputs[0] = logits_stride(e);
    logits->has_fp32_output = logits->skips_backward = true;
    logits->has_residual = false;
    logits->has_bias = nb_find_constant(kind, NB_ROUTER_BIAS).rows > 0;
    nb_add_case_like(cases, "the job's router", nb_case_route, router);

    nb_case *wide = nb_add_experts_case(cases, "the job's experts, at their widths", layer);
    wide->experts.count = wide->experts.chosen_count = NB_MIN(e->sizes.count, 2);
    nb_case *many = nb_add_experts_case(cases, "the job's experts, in their number", layer);
    many->width = many->experts.width = NB_NARROW_WIDTH;
    many->scales.block = (nb_fp8_block){NB_NARROW_WIDTH, NB_NARROW_WIDTH};

    if (e->beside == NB_GATED_MLP)
        nb_add_case_like(cases, "the job's shared gate", nb_case_add_gated, router);
    if (e->beside != NB_NO_MLP)
        nb_mlp_branch.add_cases(cases, layer);
}

const nb_branch nb_experts_branch = {
    .plan = plan,
    .forward = forward,
    .recompute = forward,
    .backward = backward,
    .add_cases = add_cases,
};
