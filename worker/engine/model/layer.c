/*     for each branch f:
 *         x = x + f(x)      or, where the layer norms that output, x + rms_norm(f(x))
 *     x = output_scale x
 *
 * In the last layer, the branches after the mixer get the narrowed pass.
 */
#include "engine/model/layer.h"

#include "engine/model/branch.h"

static const nb_tensor absent;

/* A branch, and the residual stream before and after it. */
typedef struct {
    const nb_branch *branch;
    nb_pass pass;
    nb_tensor x, y;
    nb_tensor unnormed; /* f(x), or absent if it has no norm */
    const nb_weight *norm;
    bool is_kept; /* its NB_RECOMPUTABLE tensors outlast the later layers */
} step;

static bool is_last(const nb_pass *p, int32_t layer)
{
    return layer + 1 == p->workload->config.layer_count;
}

static int branch_count(const nb_pass *p, int32_t layer)
{
    return nb_branches_of(&p->workload->config, layer).count;
}

static bool narrows_after(const nb_pass *p, int32_t layer, int b)
{
    return is_last(p, layer) && b == NB_MIXER_BRANCH;
}

static nb_tensor output_of(const nb_pass *p, int32_t layer, int b)
{
    const nb_memory_plan *memory = p->memory;
    if (narrows_after(p, layer, b))
        return memory->n; /* until its rows are gathered */
    if (b + 1 < branch_count(p, layer))
        return memory->layers[layer].branches[b + 1].x;
    return is_last(p, layer) ? memory->output : nb_layer_input(memory, layer + 1);
}

static step bind_step(const nb_pass *p, int32_t layer, int b)
{
    const nb_planned_branch *planned = &p->memory->layers[layer].branches[b];
    const nb_pass pass = is_last(p, layer) && b > NB_MIXER_BRANCH ? nb_narrow_pass(p) : *p;
    return (step){
        .branch = nb_branches_of(&p->workload->config, layer).items[b],
        .pass = pass,
        .x = nb_pass_rows(&pass, planned->x),
        .y = nb_pass_rows(&pass, output_of(p, layer, b)),
        .unnormed = nb_pass_rows(&pass, planned->unnormed),
        .norm = &p->weights->layers[layer].norms[nb_output_norm_of((nb_branch_id)b)],
        .is_kept = planned->memory.own_from <= NB_RECOMPUTABLE,
    };
}

static void add_branch(const step *s, int32_t layer, nb_branch_forward *run)
{
    const nb_pass *p = &s->pass;
    if (!s->unnormed.data) {
        run(p, layer, s->y, s->x, s->x);
        return;
    }
    run(p, layer, s->unnormed, s->x, absent);
    p->kernels->rms_norm(p->stream, s->y, s->unnormed, s->x, s->norm, p->workload->config.norm_eps);
}

void nb_layer_forward(const nb_pass *p, int32_t layer)
{
    for (int b = 0, count = branch_count(p, layer); b < count; b++) {
        const step s = bind_step(p, layer, b);
        add_branch(&s, layer, s.branch->forward);
        if (narrows_after(p, layer, b))
            p->kernels->gather_rows(p->stream, bind_step(p, layer, b + 1).x, s.y,
                                    nb_predicting_rows(p));
        if (b + 1 == count)
            nb_pass_scale(p, s.y, p->weights->layers[layer].output_scale);
    }
}

/* Brings back what later layers have overwritten. The stream between the branches, and their
 * unnormed outputs, are kept as long as the mixer's tensors are. */
static void recompute(const nb_pass *p, int32_t layer)
{
    bool has_stream = bind_step(p, layer, NB_MIXER_BRANCH).is_kept;
    for (int b = 0, count = branch_count(p, layer); b < count; b++) {
        const step s = bind_step(p, layer, b);
        if (s.is_kept)
            continue;
        if (has_stream)
            s.branch->recompute(p, layer, absent, s.x, absent);
        else if (b + 1 == count)
            s.branch->recompute(p, layer, s.unnormed, s.x, absent);
        else
            add_branch(&s, layer, s.branch->recompute);
    }
}

/* In place: turns the gradient of the narrowed pass's rows into that of the whole one's. */
static void widen(const nb_pass *p, nb_tensor d)
{
    nb_tensor narrow = nb_tensor_rows(p->memory->dn, 0, p->prediction_count);
    p->kernels->copy(p->stream, narrow, nb_tensor_rows(d, 0, narrow.rows));
    p->kernels->gather_rows_backward(p->stream, d, narrow, nb_predicting_rows(p));
}

void nb_layer_backward(const nb_pass *p, int32_t layer, bool needs_input)
{
    if (!is_last(p, layer))
        recompute(p, layer);
    for (int count = branch_count(p, layer), b = count - 1; b >= 0; b--) {
        const step s = bind_step(p, layer, b);
        nb_tensor d = nb_pass_rows(&s.pass, p->memory->d_stream), d_output = d;
        if (b + 1 == count)
            nb_pass_scale(p, d, p->weights->layers[layer].output_scale);
        if (narrows_after(p, layer, b))
            widen(p, d);
        if (s.unnormed.data) {
            d_output = nb_pass_rows(&s.pass, p->memory->d_unnormed);
            p->kernels->rms_norm_backward(p->stream, d_output, d, s.unnormed, absent, s.norm,
                                          p->workload->config.norm_eps);
        }
        s.branch->backward(&s.pass, layer, b > 0 || needs_input ? d : absent, d_output, s.x);
    }
}

/* A frozen weight takes part in two products. */
double nb_layer_flops_per_token(const nb_model_config *config, int32_t layer, double length)
{
    const nb_layer_kind *kind = nb_kind_of(config, layer);
    const nb_branches branches = nb_branches_of(config, layer);
    double flops = 2.0 * 2 * (double)nb_active_weight_count(kind);
    for (int b = 0; b < branches.count; b++)
        if (branches.items[b]->other_flops_per_token)
            flops += branches.items[b]->other_flops_per_token(kind, length);
    return flops;
}

void nb_layer_add_cases(nb_job_cases *cases, int32_t layer)
{
    const nb_branches branches = nb_branches_of(&cases->workload->config, layer);
    for (int b = 0; b < branches.count; b++)
        branches.items[b]->add_cases(cases, layer);
}
