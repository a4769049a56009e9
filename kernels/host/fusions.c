#include "kernels/fusions.h"

#include "kernels/dora.h"

static const nb_tensor absent;

/* No back end's fused runs know DoRA. */
static bool fuses(const nb_kernels *op, const nb_linear *linear)
{
    return op->fusions && !nb_has_dora(linear);
}

/* Of a tensor that holds the heads of q and then those of k. */
static nb_tensor queries(const nb_rope_attention *t, nb_tensor qk)
{
    return nb_tensor_cols(qk, 0, t->o.cols);
}

static nb_tensor keys(const nb_rope_attention *t, nb_tensor qk)
{
    return nb_tensor_cols(qk, t->o.cols, t->v.cols);
}

static nb_tensor gate(const nb_glu_linear *t)
{
    return nb_tensor_cols(t->gate_up, 0, t->m.cols);
}

static nb_tensor up(const nb_glu_linear *t)
{
    return nb_tensor_cols(t->gate_up, t->m.cols, t->m.cols);
}

void nb_norm_linear_forward(const nb_kernels *op, nb_stream *s, const nb_norm_linear *t)
{
    if (fuses(op, &t->linear)) {
        op->fusions->norm_linear(s, t);
        return;
    }
    op->rms_norm(s, t->n, t->x, absent, &t->norm, t->eps);
    nb_linear_forward(op, s, t->y, t->u, t->n, absent, &t->linear, &t->dropout);
}

void nb_glu_linear_forward(const nb_kernels *op, nb_stream *s, const nb_glu_linear *t)
{
    if (fuses(op, &t->linear)) {
        op->fusions->glu_linear(s, t);
        return;
    }
    op->glu(s, t->m, gate(t), up(t), t->activation);
    nb_linear_forward(op, s, t->y, t->u, t->m, t->residual, &t->linear, &t->dropout);
}

void nb_mlp_forward(const nb_kernels *op, nb_stream *s, const nb_norm_linear *gate_up,
                    const nb_glu_linear *down)
{
    if (fuses(op, &gate_up->linear) && fuses(op, &down->linear)) {
        op->fusions->mlp(s, gate_up, down);
        return;
    }
    nb_norm_linear_forward(op, s, gate_up);
    nb_glu_linear_forward(op, s, down);
}

void nb_rope_attention_forward(const nb_kernels *op, nb_stream *s, const nb_rope_attention *t)
{
    if (op->fusions) {
        op->fusions->rope_attention(s, t);
        return;
    }
    op->rope(s, t->qk, t->x, &t->rope);
    op->attention(s, t->o, t->log_sums, queries(t, t->qk), keys(t, t->qk), t->v, &t->attention);
}

void nb_norm_linear_backward(const nb_kernels *op, nb_stream *s, nb_tensor dx, nb_tensor dn,
                             nb_tensor dy, const nb_norm_linear *t)
{
    if (fuses(op, &t->linear) && dx.data) {
        op->fusions->norm_linear_backward(s, dx, dn, dy, t);
        return;
    }
    op->rms_norm(s, t->n, t->x, absent, &t->norm, t->eps);
    nb_linear_backward(op, s, dx.data ? dn : absent, dy, t->n, t->u, &t->linear, &t->dropout);
    if (dx.data)
        op->rms_norm_backward(s, dx, dn, t->x, dx, &t->norm, t->eps);
}

void nb_glu_linear_backward(const nb_kernels *op, nb_stream *s, nb_tensor dm, nb_tensor dy,
                            const nb_glu_linear *t)
{
    if (fuses(op, &t->linear)) {
        op->fusions->glu_linear_backward(s, dm, dy, t);
        return;
    }
    op->glu(s, t->m, gate(t), up(t), t->activation);
    nb_linear_backward(op, s, dm, dy, t->m, t->u, &t->linear, &t->dropout);
    op->glu_backward(s, gate(t), up(t), dm, gate(t), up(t), t->activation);
}

void nb_rope_attention_backward(const nb_kernels *op, nb_stream *s, nb_tensor dx, nb_tensor dv,
                                nb_tensor d_o, const nb_rope_attention *t)
{
    if (op->fusions) {
        op->fusions->rope_attention_backward(s, dx, dv, d_o, t);
        return;
    }
    op->attention_backward(s, queries(t, dx), keys(t, dx), dv, d_o, t->o, t->log_sums,
                           queries(t, t->qk), keys(t, t->qk), t->v, &t->attention);
    op->rope_backward(s, dx, t->x, &t->rope);
}
