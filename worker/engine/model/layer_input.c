/* A layer's own embedding of the token, as its last branch:
 *
 *     f(x) = Out(activation(Gate(x)) * inputs[layer])
 *
 * The first layer makes every layer's input, P wide, from the embedding e that it was given:
 *
 *     inputs = (rms_norm(Inputs(e) / sqrt(D)) + sqrt(P) table[token]) / sqrt(2)
 *
 * Letters are those of kernels.h, and L counts the layers. */
#include <math.h>

#include "engine/model/branch.h"
#include "engine/model/embedding.h"

static const nb_tensor absent;

/* -- Tensors -- */

typedef struct {
    nb_tensor gate;          /* [T, P]; the backward pass overwrites it with its gradient */
    nb_tensor m, dm;         /* [T, P], Out's input, which is cheap to repeat */
    nb_tensor gathered;      /* [T, P], a narrowed pass's rows of the layer's input */
    nb_tensor u_gate, u_out; /* what each linear keeps for its adapter */

    /* The first layer's alone. Each layer's backward pass overwrites its input with its gradient.
     */
    nb_tensor inputs, projected, d_projected; /* [T, L P] */
    nb_tensor u_inputs;
} tensors;

static tensors take_tensors(nb_branch_memory *memory, const nb_workload *workload, int32_t layer)
{
    nb_arena *scratch = nb_arena_for(memory, NB_SCRATCH), *kept = nb_arena_for(memory, NB_KEPT);
    nb_arena *recomputable = nb_arena_for(memory, NB_RECOMPUTABLE);
    int64_t width = workload->config.layer_input_size, rank = workload->lora.rank;
    tensors t = {0};
    t.gate = nb_take_linear_operand(recomputable, width);
    t.m = nb_take_linear_operand(scratch, width);
    t.gathered = nb_take_activation(scratch, width);
    t.u_gate = nb_take_u(recomputable, workload, layer, NB_LAYER_INPUT_GATE, rank);
    t.u_out = nb_take_u(recomputable, workload, layer, NB_LAYER_INPUT_OUT, rank);
    if (workload->purpose == NB_TRAIN)
        t.dm = nb_take_activation(scratch, width);
    if (layer > 0)
        return t;

    int64_t all_widths = width * workload->config.layer_count;
    bool is_trained = workload->purpose == NB_TRAIN &&
                      (nb_is_adapted(workload, 0, NB_PER_LAYER_MODEL_PROJECTION) ||
                       workload->lora.embedding_tokens.count > 0);
    t.inputs = nb_take_activation(nb_arena_for(memory, NB_LENT), all_widths);
    t.projected = nb_take_activation(is_trained ? kept : scratch, all_widths);
    t.u_inputs = nb_take_u(kept, workload, layer, NB_LAYER_INPUTS, rank);
    if (is_trained)
        t.d_projected = nb_take_linear_operand(scratch, all_widths);
    return t;
}

static void plan(nb_branch_memory *memory, const nb_workload *workload, int32_t layer)
{
    take_tensors(memory, workload, layer);
}

static tensors find_tensors(const nb_pass *p, int32_t layer)
{
    nb_branch_memory memory = nb_bind_memory(p, layer, NB_LAYER_INPUT_BRANCH);
    return take_tensors(&memory, p->workload, layer);
}

static const nb_pass *whole_of(const nb_pass *p)
{
    return p->whole ? p->whole : p;
}

/* -- Every layer's input -- */

typedef struct {
    tensors t;
    nb_tensor embedding;
    nb_linear linear;
    nb_dropout dropout;
    const nb_weight *norm;
    float eps;
} making;

static making bind_making(const nb_pass *p)
{
    const nb_model_config *config = &p->workload->config;
    return (making){
        .t = find_tensors(p, 0),
        .embedding = nb_pass_rows(p, nb_layer_input(p->memory, 0)),
        .linear = nb_bind_linear(p, 0, NB_LAYER_INPUTS),
        .dropout = nb_bind_dropout(p),
        .norm = &p->weights->layers[0].norms[NB_LAYER_INPUTS_NORM],
        /* The norm of x / sqrt(D) is that of x, with D times the eps. */
        .eps = config->norm_eps * (float)config->hidden_size,
    };
}

static void make_inputs(const nb_pass *p)
{
    const nb_kernels *op = p->kernels;
    const making s = bind_making(p);

    op->embed(p->stream, s.t.inputs, &p->weights->layer_input_table,
              nb_pass_values(p, p->memory->inputs.row_numbers));
    op->scale(p->stream, s.t.inputs, sqrtf((float)p->workload->config.layer_input_size));
    nb_linear_forward(op, p->stream, s.t.projected, s.t.u_inputs, s.embedding, absent, &s.linear,
                      &s.dropout);
    op->rms_norm(p->stream, s.t.inputs, s.t.projected, s.t.inputs, s.norm, s.eps);
    op->scale(p->stream, s.t.inputs, (float)M_SQRT1_2);
}

static void make_inputs_backward(const nb_pass *p)
{
    const nb_kernels *op = p->kernels;
    const making s = bind_making(p);
    nb_tensor d_inputs = s.t.inputs;
    nb_tensor d_embedding = p->learning_count > 0 ? nb_pass_rows(p, p->memory->dn) : absent;

    op->scale(p->stream, d_inputs, (float)M_SQRT1_2);
    op->rms_norm_backward(p->stream, s.t.d_projected, d_inputs, s.t.projected, absent, s.norm,
                          s.eps);
    nb_linear_backward(op, p->stream, d_embedding, s.t.d_projected, s.embedding, s.t.u_inputs,
                       &s.linear, &s.dropout);
    nb_embedding_backward(p, d_embedding);
}

/* -- One layer's branch -- */

typedef struct {
    tensors t;
    nb_tensor input; /* with the whole pass's rows */
    nb_activation activation;
    nb_linear gate, out;
    nb_dropout dropout;
} steps;

static steps bind_steps(const nb_pass *p, int32_t layer)
{
    int64_t width = p->workload->config.layer_input_size;
    return (steps){
        .t = find_tensors(p, layer),
        .input = nb_tensor_cols(find_tensors(whole_of(p), 0).inputs, layer * width, width),
        .activation = p->workload->config.activation,
        .gate = nb_bind_linear(p, layer, NB_LAYER_INPUT_GATE),
        .out = nb_bind_linear(p, layer, NB_LAYER_INPUT_OUT),
        .dropout = nb_bind_dropout(p),
    };
}

/* Returns the layer's input, with this pass's rows. */
static nb_tensor gate_input(const nb_pass *p, const steps *s)
{
    nb_tensor input = p->whole ? s->t.gathered : s->input;
    if (p->whole)
        p->kernels->gather_rows(p->stream, input, s->input, nb_predicting_rows(p));
    p->kernels->glu(p->stream, s->t.m, s->t.gate, input, s->activation);
    return input;
}

static void compute(const nb_pass *p, int32_t layer, nb_tensor y, nb_tensor x, nb_tensor residual)
{
    const nb_kernels *op = p->kernels;
    const steps s = bind_steps(p, layer);

    nb_linear_forward(op, p->stream, s.t.gate, s.t.u_gate, x, absent, &s.gate, &s.dropout);
    gate_input(p, &s);
    nb_linear_forward(op, p->stream, y, s.t.u_out, s.t.m, residual, &s.out, &s.dropout);
}

static void forward(const nb_pass *p, int32_t layer, nb_tensor y, nb_tensor x, nb_tensor residual)
{
    if (layer == 0)
        make_inputs(whole_of(p));
    compute(p, layer, y, x, residual);
}

static void backward(const nb_pass *p, int32_t layer, nb_tensor dx, nb_tensor dy, nb_tensor x)
{
    const nb_kernels *op = p->kernels;
    const steps s = bind_steps(p, layer);
    nb_tensor d_gate = s.t.gate, through_gate = nb_pass_rows(p, p->memory->dn);

    nb_tensor input = gate_input(p, &s), d_input = input;
    nb_linear_backward(op, p->stream, s.t.dm, dy, s.t.m, s.t.u_out, &s.out, &s.dropout);
    op->glu_backward(p->stream, d_gate, d_input, s.t.dm, s.t.gate, input, s.activation);
    if (p->whole)
        op->gather_rows_backward(p->stream, s.input, d_input, nb_predicting_rows(p));
    nb_linear_backward(op, p->stream, through_gate, d_gate, x, s.t.u_gate, &s.gate, &s.dropout);
    op->add(p->stream, dx, through_gate);
    if (s.t.d_projected.data)
        make_inputs_backward(whole_of(p));
}

/* -- Its self-check -- */

static void add_cases(nb_job_cases *cases, int32_t layer)
{
    const nb_model_config *config = &cases->workload->config;
    int32_t width = config->layer_input_size;
    nb_add_linear_case(cases, "the job's gate on a layer's input", layer, NB_LAYER_INPUT_GATE);
    nb_add_glu_case(cases, "the job's gated layer input", width, config->activation);
    nb_add_linear_case(cases, "the job's projection of a layer's input", layer, NB_LAYER_INPUT_OUT);
    if (layer > 0)
        return;
    nb_add_linear_case(cases, "the job's layer inputs", 0, NB_LAYER_INPUTS)->skips_dx =
        cases->workload->lora.embedding_tokens.count == 0;
    nb_add_norm_case(cases, "the job's norm of the layer inputs",
                     (int64_t)width * config->layer_count, width, NB_WEIGHT_BF16);
}

const nb_branch nb_layer_input_branch = {
    .plan = plan,
    .forward = forward,
    .recompute = compute,
    .backward = backward,
    .add_cases = add_cases,
};
