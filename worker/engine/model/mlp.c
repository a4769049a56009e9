/* The gated MLP, as a layer's feed-forward part:
 *
 *     gate, up = GateUp(rms_norm(x))
 *     f(x)     = Down(activation(gate) * up)
 *
 * Letters are those of kernels.h. */
#include "engine/model/branch.h"
#include "kernels/fusions.h"

/* -- Tensors -- */

typedef struct {
    nb_tensor gate_up;           /* [T, 2 F]; the backward pass overwrites it with its gradient */
    nb_tensor m, dm;             /* [T, F], Down's input, which is cheap to repeat */
    nb_tensor u_gate_up, u_down; /* what each linear keeps for its adapter */
} tensors;

static tensors take_tensors(nb_branch_memory *memory, const nb_workload *workload, int32_t layer)
{
    nb_arena *scratch = nb_arena_for(memory, NB_SCRATCH), *kept = nb_arena_for(memory, NB_KEPT);
    nb_arena *recomputable = nb_arena_for(memory, NB_RECOMPUTABLE);
    int64_t width = nb_kind_of(&workload->config, layer)->mlp_width, rank = workload->lora.rank;
    tensors t = {0};
    t.gate_up = nb_take_linear_operand(recomputable, 2 * width);
    t.m = nb_take_linear_operand(scratch, width);
    t.u_gate_up = nb_take_u(recomputable, workload, layer, NB_GATE_UP, 2 * rank);
    /* With it kept, the backward pass does not need Down computed again. */
    t.u_down = nb_take_u(kept, workload, layer, NB_DOWN, rank);
    if (workload->purpose == NB_TRAIN)
        t.dm = nb_take_activation(scratch, width);
    return t;
}

static void plan(nb_branch_memory *memory, const nb_workload *workload, int32_t layer)
{
    take_tensors(memory, workload, layer);
}

/* -- The two lines of the formula, for one layer and one micro-batch -- */

typedef struct {
    tensors t;
    nb_norm_linear gate_up;
    nb_glu_linear down;
} steps;

static steps bind_steps(const nb_pass *p, int32_t layer, nb_tensor y, nb_tensor x,
                        nb_tensor residual)
{
    nb_branch_memory memory = nb_bind_memory(p, layer, NB_FEED_BRANCH);
    const tensors t = take_tensors(&memory, p->workload, layer);
    return (steps){
        .t = t,
        .gate_up =
            nb_bind_norm_linear(p, layer, NB_FEED_NORM, NB_GATE_UP, t.gate_up, t.u_gate_up, x),
        .down = {.y = y,
                 .u = t.u_down,
                 .m = t.m,
                 .gate_up = t.gate_up,
                 .residual = residual,
                 .activation = p->workload->config.activation,
                 .linear = nb_bind_linear(p, layer, NB_DOWN),
                 .dropout = nb_bind_dropout(p)},
    };
}

static void forward(const nb_pass *p, int32_t layer, nb_tensor y, nb_tensor x, nb_tensor residual)
{
    const steps s = bind_steps(p, layer, y, x, residual);
    if (y.data)
        nb_mlp_forward(p->kernels, p->stream, &s.gate_up, &s.down);
    else
        nb_norm_linear_forward(p->kernels, p->stream, &s.gate_up);
}

static void backward(const nb_pass *p, int32_t layer, nb_tensor dx, nb_tensor dy, nb_tensor x)
{
    const steps s = bind_steps(p, layer, (nb_tensor){0}, x, (nb_tensor){0});
    nb_tensor dn = nb_pass_rows(p, p->memory->dn);
    nb_tensor d_gate_up = s.t.gate_up; /* from the next call on, which works in place */

    nb_glu_linear_backward(p->kernels, p->stream, s.t.dm, dy, &s.down);
    nb_norm_linear_backward(p->kernels, p->stream, dx, dn, d_gate_up, &s.gate_up);
}

/* -- Its self-check -- */

static void add_cases(nb_job_cases *cases, int32_t layer)
{
    const nb_layer_kind *kind = nb_kind_of(&cases->workload->config, layer);
    nb_activation activation = cases->workload->config.activation;
    nb_add_linear_case(cases, "the job's gate and up", layer, NB_GATE_UP)->source = NB_FROM_NORM;
    nb_add_glu_case(cases, "the job's glu", kind->mlp_width, activation);

    nb_case *down = nb_add_linear_case(cases, "the job's down", layer, NB_DOWN);
    down->source = NB_FROM_GLU;
    down->activation = activation;
    down->has_residual = !kind->norms[NB_FEED_OUTPUT_NORM].name;

    nb_case *whole = nb_add_linear_case(cases, "the job's mlp", layer, NB_GATE_UP);
    whole->run = nb_case_mlp;
    whole->activation = activation;
    whole->width = NB_NARROW_WIDTH;
}

const nb_branch nb_mlp_branch = {
    .plan = plan,
    .forward = forward,
    .recompute = forward,
    .backward = backward,
    .add_cases = add_cases,
};
