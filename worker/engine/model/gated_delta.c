/* The gated delta rule, as a layer's mixer. Where attention looks back at every token, it carries a
 * state of a fixed size from one token to the next:
 *
 *     qkv, z, b, a = In(rms_norm(x))
 *     o            = delta_rule(convolve(qkv), b, a)
 *     f(x)         = Out(silu(z) * rms_norm(o))          with a norm for each head
 *
 * Letters are those of kernels.h, and C is the width of qkv. */
#include "engine/model/branch.h"
#include "kernels/fusions.h"

static const nb_tensor absent;

/* -- Tensors -- */

typedef struct {
    nb_tensor in, d_in;      /* [T, C + H dv + 2 H] */
    nb_tensor qkv, dqkv;     /* [T, C], after the convolution, which is cheap to repeat */
    nb_tensor o;             /* [T, H dv] */
    nb_tensor normed, gated; /* the same, and cheap to repeat */
    nb_tensor d_gated;
    nb_tensor u_in, u_out; /* what each linear keeps for its adapter */

    /* For generating. These have a region for each text. */
    nb_tensor states;                   /* fp32 [H dk, dv] */
    nb_tensor recent_in;                /* a ring of the convolution's inputs */
    nb_tensor recent_qkv, recent_gates; /* rings of the inputs that the state has yet to take in */
    /* An operation's inputs and output, with the rows that the pass repeats. */
    nb_tensor joined_in, joined_gates, joined_out;
} tensors;

static tensors take_tensors(nb_branch_memory *memory, const nb_workload *workload, int32_t layer)
{
    const nb_layer_kind *kind = nb_kind_of(&workload->config, layer);
    const nb_delta_heads heads = kind->delta;
    nb_arena *scratch = nb_arena_for(memory, NB_SCRATCH), *cached = nb_arena_for(memory, NB_CACHED);
    nb_arena *recomputable = nb_arena_for(memory, NB_RECOMPUTABLE);
    int64_t in = nb_linear_sizes_of(workload, layer, NB_QKV).output_count;
    int64_t qkv = nb_delta_qkv_width(heads), v = nb_delta_value_width(heads);
    int64_t rank = workload->lora.rank;
    tensors t = {0};
    t.in = nb_take_activation(recomputable, in);
    t.qkv = nb_take_activation(scratch, qkv);
    t.o = nb_take_activation(recomputable, v);
    t.normed = nb_take_activation(scratch, v);
    t.gated = nb_take_linear_operand(scratch, v);
    t.u_in = nb_take_u(recomputable, workload, layer, NB_QKV, 4 * rank);
    t.u_out = nb_take_u(recomputable, workload, layer, NB_O, rank);
    if (workload->purpose == NB_TRAIN) {
        t.d_in = nb_take_linear_operand(scratch, in);
        t.dqkv = nb_take_activation(scratch, qkv);
        t.d_gated = nb_take_activation(scratch, v);
    }
    if (workload->purpose == NB_GENERATE) {
        const int32_t period = cached->delta_state_period;
        const int64_t texts = workload->text_count, gates = in - qkv - v;
        const int64_t joined_rows = nb_most_joined_rows(workload, period);
        t.states = nb_take_matrix(cached, NB_F32, texts * heads.value_head_count * heads.key_size,
                                  heads.value_size);
        t.recent_in = nb_take_rows(cached, texts * nb_ring_rows(nb_convolution_history), qkv);
        t.joined_in = nb_take_rows(scratch, joined_rows, qkv);
        t.joined_out = nb_take_rows(scratch, joined_rows, qkv);
        if (period > 1) {
            t.recent_qkv = nb_take_rows(cached, texts * period, qkv);
            t.recent_gates = nb_take_rows(cached, texts * period, gates);
            t.joined_gates = nb_take_rows(scratch, joined_rows, gates);
        }
    }
    return t;
}

static void plan(nb_branch_memory *memory, const nb_workload *workload, int32_t layer)
{
    take_tensors(memory, workload, layer);
}

/* The columns of `in` or of its gradient. */
typedef struct {
    nb_tensor qkv, z, gates;
} columns;

static columns columns_of(nb_tensor in, nb_delta_heads heads)
{
    int64_t qkv = nb_delta_qkv_width(heads), z = nb_delta_value_width(heads);
    return (columns){nb_tensor_cols(in, 0, qkv), nb_tensor_cols(in, qkv, z),
                     nb_tensor_cols(in, qkv + z, in.cols - qkv - z)};
}

/* -- The formula, for one layer and one micro-batch -- */

typedef struct {
    tensors t;
    columns c; /* of t.in */
    nb_norm_linear in;
    nb_convolution convolution;
    nb_delta_rule rule;
    const nb_weight *norm;
    nb_linear out;
    nb_dropout dropout;
} steps;

static steps bind_steps(const nb_pass *p, int32_t layer, nb_tensor x)
{
    const nb_delta_heads heads = nb_kind_of(&p->workload->config, layer)->delta;
    const nb_layer_weights *weights = &p->weights->layers[layer];
    nb_branch_memory memory = nb_bind_memory(p, layer, NB_MIXER_BRANCH);
    const tensors t = take_tensors(&memory, p->workload, layer);
    return (steps){
        .t = t,
        .c = columns_of(t.in, heads),
        .in = nb_bind_norm_linear(p, layer, NB_MIXER_NORM, NB_QKV, t.in, t.u_in, x),
        .convolution = {.taps = weights->constants[NB_CONVOLUTION_TAPS],
                        .positions = nb_pass_values(p, p->memory->inputs.positions),
                        .forest = p->forest},
        .rule = {.heads = heads,
                 .decay_logs = weights->constants[NB_DECAY_LOGS],
                 .step_biases = weights->constants[NB_STEP_BIASES],
                 .forest = p->forest},
        .norm = &weights->norms[NB_DELTA_NORM],
        .out = nb_bind_linear(p, layer, NB_O),
        .dropout = nb_bind_dropout(p),
    };
}

/* Returns x, in the room, with the rows that the pass repeats. The rings then get its latest. */
static nb_tensor join(const nb_pass *p, const nb_history *h, nb_tensor room, nb_tensor rings,
                      nb_tensor x)
{
    const nb_kernels *op = p->kernels;
    nb_tensor joined = nb_tensor_rows(room, 0, h->positions.cols);
    if (h->loaded_rows.cols > 0)
        op->move_rows(p->stream, joined, rings, h->loaded_rows, h->loaded_from);
    op->scatter_rows(p->stream, joined, x, h->own_rows);
    op->move_rows(p->stream, rings, x, h->stored_rows, h->stored_from);
    return joined;
}

static void convolve_texts(const nb_pass *p, const steps *s)
{
    const nb_history *h = &p->texts->convolution;
    const nb_convolution convolution = {s->convolution.taps, h->positions, h->forest};
    nb_tensor x = join(p, h, s->t.joined_in, s->t.recent_in, s->c.qkv);
    nb_tensor y = nb_tensor_rows(s->t.joined_out, 0, x.rows);
    p->kernels->convolve(p->stream, y, x, &convolution);
    p->kernels->gather_rows(p->stream, s->t.qkv, y, h->own_rows);
}

/* Where the table has a period, the tokens since the last one are taken again. The rule then works
 * in the very chunks that training does. */
static void apply_rule_to_texts(const nb_pass *p, const steps *s)
{
    const nb_history *h = &p->texts->delta;
    nb_delta_rule rule = s->rule;
    rule.forest = h->forest;
    rule.states = s->t.states;
    rule.texts = p->texts->numbers;
    rule.state_period = p->kernels->delta_state_period;
    if (rule.state_period == 1) {
        p->kernels->delta_rule(p->stream, s->t.o, s->t.qkv, s->c.gates, &rule);
        return;
    }
    nb_tensor qkv = join(p, h, s->t.joined_in, s->t.recent_qkv, s->t.qkv);
    nb_tensor gates = join(p, h, s->t.joined_gates, s->t.recent_gates, s->c.gates);
    nb_tensor o = nb_tensor_cols(nb_tensor_rows(s->t.joined_out, 0, qkv.rows), 0, s->t.o.cols);
    p->kernels->delta_rule(p->stream, o, qkv, gates, &rule);
    p->kernels->gather_rows(p->stream, s->t.o, o, h->own_rows);
}

static void gate_output(const nb_pass *p, const steps *s)
{
    p->kernels->rms_norm(p->stream, s->t.normed, s->t.o, absent, s->norm, s->in.eps);
    p->kernels->glu(p->stream, s->t.gated, s->c.z, s->t.normed, NB_SILU);
}

static void forward(const nb_pass *p, int32_t layer, nb_tensor y, nb_tensor x, nb_tensor residual)
{
    const nb_kernels *op = p->kernels;
    const steps s = bind_steps(p, layer, x);

    nb_norm_linear_forward(op, p->stream, &s.in);
    if (p->texts) {
        convolve_texts(p, &s);
        apply_rule_to_texts(p, &s);
    } else {
        op->convolve(p->stream, s.t.qkv, s.c.qkv, &s.convolution);
        op->delta_rule(p->stream, s.t.o, s.t.qkv, s.c.gates, &s.rule);
    }
    gate_output(p, &s);
    nb_linear_forward(op, p->stream, y, s.t.u_out, s.t.gated, residual, &s.out, &s.dropout);
}

static void backward(const nb_pass *p, int32_t layer, nb_tensor dx, nb_tensor dy, nb_tensor x)
{
    const nb_kernels *op = p->kernels;
    const steps s = bind_steps(p, layer, x);
    const columns d = columns_of(s.t.d_in, s.rule.heads);
    nb_tensor d_normed = s.t.d_gated, d_o = s.t.normed; /* reused once they are done with */

    gate_output(p, &s);
    nb_linear_backward(op, p->stream, s.t.d_gated, dy, s.t.gated, s.t.u_out, &s.out, &s.dropout);
    op->glu_backward(p->stream, d.z, d_normed, s.t.d_gated, s.c.z, s.t.normed, NB_SILU);
    op->rms_norm_backward(p->stream, d_o, d_normed, s.t.o, absent, s.norm, s.in.eps);

    op->convolve(p->stream, s.t.qkv, s.c.qkv, &s.convolution);
    op->delta_rule_backward(p->stream, s.t.dqkv, d.gates, d_o, s.t.qkv, s.c.gates, &s.rule);
    op->convolve_backward(p->stream, d.qkv, s.t.dqkv, s.c.qkv, &s.convolution);
    nb_norm_linear_backward(op, p->stream, dx, nb_pass_rows(p, p->memory->dn), s.t.d_in, &s.in);
}

/* -- Its caches -- */

static nb_tensor region_of(const nb_pass *p, nb_tensor t, int32_t text)
{
    int64_t rows = t.rows / p->workload->text_count;
    return nb_tensor_rows(t, text * rows, rows);
}

static void copy_text(const nb_pass *p, int32_t layer, nb_text_copy copy)
{
    nb_branch_memory memory = nb_bind_memory(p, layer, NB_MIXER_BRANCH);
    const tensors t = take_tensors(&memory, p->workload, layer);
    if (copy.from == NB_NO_TEXT) {
        p->kernels->zero(p->stream, region_of(p, t.states, copy.to));
        return;
    }
    const nb_tensor all[] = {t.states, t.recent_in, t.recent_qkv, t.recent_gates};
    for (size_t i = 0; i < NB_COUNT(all) && all[i].data; i++)
        p->kernels->copy(p->stream, region_of(p, all[i], copy.to), region_of(p, all[i], copy.from));
}

/* -- Its cost, and its self-check -- */

/* A token reads each state twice and writes it once. The backward pass does twice that. */
static double other_flops_per_token(const nb_layer_kind *kind, double length)
{
    (void)length;
    return 2.0 * 9 * kind->delta.key_size * nb_delta_value_width(kind->delta);
}

static void add_cases(nb_job_cases *cases, int32_t layer)
{
    const nb_layer_kind *kind = nb_kind_of(&cases->workload->config, layer);
    int64_t value_width = nb_delta_value_width(kind->delta);

    nb_add_linear_case(cases, "the job's qkv, z, b and a", layer, NB_QKV)->source = NB_FROM_NORM;
    nb_pack_examples(cases, nb_add_case(cases, (nb_case){"the job's convolution", nb_case_convolve,
                                                         .width = nb_delta_qkv_width(kind->delta),
                                                         .format = NB_WEIGHT_BF16,
                                                         .tap_count = kind->convolution_taps}));
    nb_pack_examples(
        cases, nb_add_case(cases, (nb_case){"the job's delta rule", nb_case_delta_rule,
                                            .allows_three_roundings = true, .delta = kind->delta}));
    if (cases->workload->purpose == NB_GENERATE)
        nb_add_case(cases,
                    (nb_case){"the job's delta rule, from its states", nb_case_delta_rule,
                              .tokens = 5, .allows_three_roundings = true, .lengths = {1, 3, 1},
                              .delta = kind->delta, .keeps_state = true});
    nb_add_norm_case(cases, "the job's norm of o", value_width, kind->delta.value_size,
                     nb_norm_format(kind, NB_DELTA_NORM));
    nb_add_glu_case(cases, "the job's gate by z", value_width, NB_SILU);
    nb_add_linear_case(cases, "the job's out", layer, NB_O)->has_residual = true;
}

const nb_branch nb_gated_delta_branch = {
    .plan = plan,
    .forward = forward,
    .recompute = forward,
    .backward = backward,
    .copy_text = copy_text,
    .other_flops_per_token = other_flops_per_token,
    .add_cases = add_cases,
};
