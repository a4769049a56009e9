/* The gated MLP, as a layer's feed-forward part:
 *
 *     gate, up = GateUp(rms_norm(x))
 *     y        = x + Down(silu(gate) * up)
 *
 * Letters are those of kernels.h. */
#include "engine/model/half.h"
#include "kernels/fusions.h"

/* -- Tensors -- */

typedef struct {
    nb_tensor gate_up;           /* [T, 2 F]; the backward pass overwrites it with its gradient */
    nb_tensor m, dm;             /* [T, F], silu(gate) * up, which is cheap to repeat */
    nb_tensor u_gate_up, u_down; /* each linear's LoRA bottleneck */
} tensors;

static tensors take_tensors(nb_half_memory *memory, const nb_workload *workload)
{
    nb_arena *scratch = nb_arena_for(memory, NB_SCRATCH), *kept = nb_arena_for(memory, NB_KEPT);
    nb_arena *recomputable = nb_arena_for(memory, NB_RECOMPUTABLE);
    int64_t width = workload->config.intermediate_size, rank = workload->lora.rank;
    tensors t = {0};
    t.gate_up = nb_take_linear_operand(recomputable, 2 * width);
    t.m = nb_take_linear_operand(scratch, width);
    t.u_gate_up = nb_take_activation(recomputable, 2 * rank);
    /* It is small, and with it kept, the backward pass never needs Down computed again. */
    t.u_down = nb_take_activation(kept, rank);
    if (workload->purpose == NB_TRAIN)
        t.dm = nb_take_activation(scratch, width);
    return t;
}

static void plan(nb_half_memory *memory, const nb_workload *workload)
{
    take_tensors(memory, workload);
}

/* -- The two lines of the formula, for one layer and one micro-batch -- */

typedef struct {
    tensors t;
    nb_norm_linear gate_up;
    nb_glu_linear down;
} steps;

static steps bind_steps(const nb_pass *p, int32_t layer, nb_tensor y, nb_tensor x)
{
    nb_half_memory memory = nb_bind_memory(p, &p->memory->layers[layer].feed);
    const tensors t = take_tensors(&memory, p->workload);
    return (steps){
        .t = t,
        .gate_up = {.y = t.gate_up,
                    .u = t.u_gate_up,
                    .n = nb_pass_rows(p, p->memory->n),
                    .x = x,
                    .norm = p->weights->layers[layer].norms[NB_FEED_NORM],
                    .eps = p->workload->config.norm_eps,
                    .linear = nb_bind_linear(p, layer, NB_GATE_UP),
                    .dropout = nb_bind_dropout(p)},
        .down = {.y = y,
                 .u = t.u_down,
                 .m = t.m,
                 .gate_up = t.gate_up,
                 .residual = x,
                 .linear = nb_bind_linear(p, layer, NB_DOWN),
                 .dropout = nb_bind_dropout(p)},
    };
}

static void forward(const nb_pass *p, int32_t layer, nb_tensor y, nb_tensor x)
{
    const steps s = bind_steps(p, layer, y, x);
    nb_mlp_forward(p->kernels, p->stream, &s.gate_up, &s.down);
}

static void recompute(const nb_pass *p, int32_t layer, nb_tensor y, nb_tensor x)
{
    const steps s = bind_steps(p, layer, y, x);
    nb_norm_linear_forward(p->kernels, p->stream, &s.gate_up);
}

static void backward(const nb_pass *p, int32_t layer, nb_tensor dx, nb_tensor dy, nb_tensor x)
{
    const steps s = bind_steps(p, layer, (nb_tensor){0}, x);
    nb_tensor dn = nb_pass_rows(p, p->memory->dn);
    nb_tensor d_gate_up = s.t.gate_up; /* from the next call on, which works in place */

    nb_glu_linear_backward(p->kernels, p->stream, s.t.dm, dy, &s.down);
    nb_norm_linear_backward(p->kernels, p->stream, dx, dn, d_gate_up, &s.gate_up);
}

/* -- Its cost, and its self-check -- */

/* Each of the three frozen weights takes part in two products. */
static double flops_per_token(const nb_model_config *config, int32_t layer, double length)
{
    (void)layer, (void)length;
    return 2.0 * 2 * 3 * config->hidden_size * config->intermediate_size;
}

static void add_cases(nb_job_cases *cases, int32_t layer)
{
    nb_add_linear_case(cases, "the job's gate and up", layer, NB_GATE_UP)->source = NB_FROM_NORM;
    nb_add_case(cases,
                (nb_case){"the job's glu", nb_case_glu, .tokens = NB_FEW_TOKENS,
                          .width = cases->workload->config.intermediate_size, .amplitude = 6});

    nb_case *down = nb_add_linear_case(cases, "the job's down", layer, NB_DOWN);
    down->source = NB_FROM_GLU;
    down->has_residual = true;

    nb_case *whole = nb_add_linear_case(cases, "the job's mlp", layer, NB_GATE_UP);
    whole->run = nb_case_mlp;
    whole->width = NB_NARROW_WIDTH;
}

const nb_half nb_mlp_half = {
    .plan = plan,
    .forward = forward,
    .recompute = recompute,
    .backward = backward,
    .flops_per_token = flops_per_token,
    .add_cases = add_cases,
};
