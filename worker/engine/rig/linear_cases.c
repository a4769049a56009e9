/* The cases of a linear, alone and with the operation that makes its input. */
#include "engine/rig/case_tensors.h"
#include "engine/rig/repetition.h"
#include "kernels/fusions.h"

static const nb_tensor absent;

static nb_linear make_linear(nb_rig *rig, const nb_case *c)
{
    nb_linear linear = {.lora_scale = 0.3F, .spare_cols = c->spare_cols};
    for (int p = 0; p < NB_MAX_LINEAR_PARTS && c->outputs[p] > 0; p++) {
        nb_linear_part *part = &linear.parts[linear.part_count++];
        nb_weight_format format = c->bf16_parts >> p & 1 ? NB_WEIGHT_BF16 : c->format;
        part->weight = nb_rig_scaled_weight(rig, format, c->scales, c->outputs[p], c->width);
        part->bias =
            nb_rig_weight(rig, c->has_bias ? NB_WEIGHT_BF16 : NB_WEIGHT_ABSENT, 1, c->outputs[p]);
        part->dropout_site = 7 + (uint32_t)p;
        if (c->rank == 0 || c->unadapted_parts >> p & 1)
            continue;
        part->a = nb_rig_random(rig, "a", c->rank, c->width);
        part->b = nb_rig_random(rig, "b", c->outputs[p], c->rank);
        part->a_gradient = nb_rig_floats(rig, "da", c->rank, c->width, 1);
        part->b_gradient = nb_rig_floats(rig, "db", c->outputs[p], c->rank, 1);
    }
    return linear;
}

/* The last `spare_cols` of t, which may be none. */
static nb_tensor split_off(nb_tensor *t, int64_t spare_cols)
{
    t->cols -= spare_cols;
    nb_tensor spare = {nb_tensor_at(*t, 0, t->cols), t->dtype, t->rows, spare_cols, t->stride};
    return spare_cols > 0 ? spare : absent;
}

/* A linear, and what its x is made from. */
typedef struct {
    nb_linear linear;
    nb_dropout dropout;
    nb_weight norm;
    nb_tensor source, x, u, residual, y;
    nb_tensor beside_x;
} linear_call;

static linear_call make_linear_call(nb_rig *rig, const nb_case *c)
{
    linear_call l = {.linear = make_linear(rig, c)};
    int64_t outputs = nb_case_output_count(c), ranks = (int64_t)l.linear.part_count * c->rank;
    l.dropout = nb_case_dropout(rig, c);
    l.x = nb_case_per_token(rig, c, nb_case_input(rig, c, c->tokens, c->width + c->spare_cols));
    l.beside_x = split_off(&l.x, c->spare_cols);
    l.u = ranks > 0 ? nb_case_rows(rig, c, "u", ranks) : absent;
    l.residual = c->has_residual ? nb_case_rows(rig, c, "residual", outputs) : absent;
    l.y = c->has_fp32_output
              ? nb_case_per_token(rig, c, nb_rig_floats(rig, "y", c->tokens, outputs, 1))
              : nb_case_rows(rig, c, "y", outputs);
    if (c->source == NB_FROM_NORM) {
        NB_ASSERT(!c->has_residual);
        l.norm = nb_rig_weight(rig, NB_WEIGHT_BF16, 1, c->width);
        l.source = nb_case_rows(rig, c, "source", c->width);
    } else if (c->source == NB_FROM_GLU) {
        l.source =
            nb_case_per_token(rig, c, nb_rig_scaled(rig, "source", c->tokens, 2 * c->width, 3));
    }
    return l;
}

static nb_norm_linear after_norm(const linear_call *l)
{
    return (nb_norm_linear){l->y, l->u, l->x, l->source, l->norm, 1e-5F, l->linear, l->dropout};
}

static nb_glu_linear after_glu(const linear_call *l, const nb_case *c)
{
    return (nb_glu_linear){l->y,        l->u,      l->x,       l->source,
                           l->residual, l->linear, l->dropout, c->activation};
}

static void linear_forward(nb_rig *rig, const nb_case *c, const linear_call *l)
{
    if (c->source == NB_FROM_NOWHERE) {
        NB_RIG_RUN(rig, linear, l->y, l->u, l->x, l->residual, &l->linear, &l->dropout);
    } else if (c->source == NB_FROM_NORM) {
        const nb_norm_linear run = after_norm(l);
        if (nb_rig_watch(rig, "norm_linear"))
            nb_norm_linear_forward(rig->kernels, rig->stream, &run);
    } else {
        const nb_glu_linear run = after_glu(l, c);
        if (nb_rig_watch(rig, "glu_linear"))
            nb_glu_linear_forward(rig->kernels, rig->stream, &run);
    }
    for (int p = 0; l->u.data && p < l->linear.part_count; p++)
        nb_case_record_rows(rig, c, "u", nb_tensor_cols(l->u, (int64_t)p * c->rank, c->rank),
                            l->linear.parts[p].a.data ? NB_ROUNDED_INSIDE : NB_OPAQUE);
    nb_case_record_rows(rig, c, "y", l->y, NB_ROUNDED_INSIDE);
    nb_case_record_rows(rig, c, "the spare columns", l->beside_x, NB_OPAQUE);
    if (c->source != NB_FROM_NOWHERE)
        nb_case_record_rows(rig, c, "the linear's x", l->x, NB_OPAQUE);
}

/* The backward pass of the linear and of the operation that makes its x. */
static void go_back_to_source(nb_rig *rig, const nb_case *c, const linear_call *l, nb_tensor dx,
                              nb_tensor dy)
{
    if (c->source == NB_FROM_NORM) {
        nb_tensor gradient = nb_case_rows(rig, c, "gradient", c->width);
        const nb_norm_linear run = after_norm(l);
        if (nb_rig_watch(rig, "norm_linear_backward"))
            nb_norm_linear_backward(rig->kernels, rig->stream, gradient, dx, dy, &run);
        nb_case_record_rows(rig, c, "dx", gradient, NB_ROUNDED_INSIDE);
    } else {
        const nb_glu_linear run = after_glu(l, c);
        if (nb_rig_watch(rig, "glu_linear_backward"))
            nb_glu_linear_backward(rig->kernels, rig->stream, dx, dy, &run);
        nb_case_record_rows(rig, c, "gate_up", l->source, NB_ROUNDED_INSIDE);
    }
    nb_case_record_rows(rig, c, "the linear's x", l->x, NB_OPAQUE);
    nb_case_record_rows(rig, c, "the linear's dx", dx, NB_OPAQUE);
}

void nb_case_linear(nb_rig *rig, const nb_case *c)
{
    linear_call l = make_linear_call(rig, c);
    bool goes_back = !c->has_fp32_output && !c->skips_backward;
    nb_tensor dy = nb_rig_random(rig, "dy", c->tokens, nb_case_output_count(c) + c->spare_cols);
    if (goes_back && c->repeated_tokens)
        dy = nb_repeat_tokens(rig, dy, c->repeated_tokens, true);
    nb_tensor beside_dy = split_off(&dy, c->spare_cols);
    nb_tensor dx = goes_back && !c->skips_dx ? nb_case_rows(rig, c, "dx", c->width) : absent;
    nb_case_prepare(rig, c);
    if (!c->has_fp32_output || c->rank > 0) /* a linear for logits is never prepared */
        nb_rig_prepare(rig, &l.linear, c->keeps_decoded);

    linear_forward(rig, c, &l);
    if (!goes_back)
        return;
    if (c->source == NB_FROM_NOWHERE) {
        NB_RIG_RUN(rig, linear_backward, dx, dy, l.x, l.u, &l.linear, &l.dropout);
        nb_case_record_rows(rig, c, "dx", dx, NB_ROUNDED_INSIDE);
    } else {
        go_back_to_source(rig, c, &l, dx, dy);
    }
    nb_case_record_rows(rig, c, "the spare columns", beside_dy, NB_OPAQUE);
    for (int p = 0; p < l.linear.part_count; p++) {
        nb_rig_record(rig, "a_gradient", l.linear.parts[p].a_gradient, NB_ROUNDED_INSIDE);
        nb_rig_record(rig, "b_gradient", l.linear.parts[p].b_gradient, NB_ROUNDED_INSIDE);
    }
}

/* The device is compared with itself and not with a twin, because in FP8 a difference in the last
 * bit of gate or up can round down's input to another code, which no allowance would cover. */
void nb_case_mlp(nb_rig *rig, const nb_case *c)
{
    nb_case first = *c, second = *c;
    first.source = NB_FROM_NORM;
    second.width = nb_case_output_count(c) / 2;
    second.outputs[0] = c->width;
    second.outputs[1] = 0;
    second.unadapted_parts = second.bf16_parts = 0;
    linear_call gate_up = make_linear_call(rig, &first), down = make_linear_call(rig, &second);
    nb_rig_prepare(rig, &gate_up.linear, c->keeps_decoded);
    nb_rig_prepare(rig, &down.linear, c->keeps_decoded);
    down.source = gate_up.y;
    down.residual = gate_up.source;
    const nb_norm_linear first_run = after_norm(&gate_up);
    const nb_glu_linear second_run = after_glu(&down, c);
    const nb_tensor undefined[] = {gate_up.x, gate_up.beside_x, down.x, down.beside_x};
    const nb_tensor outputs[] = {gate_up.y, gate_up.u, down.u, down.y};
    const char *const names[] = {"gate_up", "u_gate_up", "u_down", "y"};

    for (int is_fused = 1; is_fused >= 0 && nb_rig_watch(rig, "mlp"); is_fused--) {
        if (is_fused) {
            nb_mlp_forward(rig->kernels, rig->stream, &first_run, &second_run);
        } else {
            nb_norm_linear_forward(rig->kernels, rig->stream, &first_run);
            nb_glu_linear_forward(rig->kernels, rig->stream, &second_run);
        }
        for (size_t i = 0; i < NB_COUNT(undefined); i++)
            nb_rig_record(rig, "an input", undefined[i], NB_OPAQUE);
        for (size_t i = 0; i < NB_COUNT(outputs); i++) {
            if (is_fused)
                nb_rig_record(rig, names[i], outputs[i], NB_OPAQUE);
            else
                nb_rig_require_unchanged(rig, names[i], outputs[i]);
        }
    }
}
