/*     for each branch f:
 *         x = x + f(x)      or, where the layer norms that output, x + rms_norm(f(x))
 *     x = output_scale x
 */
#include "engine/model/layer.h"

#include "engine/model/branch.h"

static const nb_tensor absent;

/* A branch, and the residual stream before and after it. */
typedef struct {
    const nb_branch *branch;
    nb_tensor x, y;
    nb_tensor unnormed; /* f(x), or absent if it has no norm */
    const nb_weight *norm;
    bool is_kept; /* its NB_RECOMPUTABLE tensors outlast the later layers */
} step;

static bool is_last(const nb_pass *p, int32_t layer)
{
    return layer + 1 == p->workload->config.layer_count;
}

static nb_tensor output_of(const nb_pass *p, int32_t layer)
{
    return nb_pass_rows(p, is_last(p, layer) ? p->memory->output
                                             : nb_layer_input(p->memory, layer + 1));
}

static int branch_count(const nb_pass *p, int32_t layer)
{
    return nb_branches_of(&p->workload->config, layer).count;
}

static step bind_step(const nb_pass *p, int32_t layer, int b)
{
    const nb_branches branches = nb_branches_of(&p->workload->config, layer);
    const nb_planned_branch *planned = p->memory->layers[layer].branches;
    return (step){
        .branch = branches.items[b],
        .x = nb_pass_rows(p, planned[b].x),
        .y = b + 1 < branches.count ? nb_pass_rows(p, planned[b + 1].x) : output_of(p, layer),
        .unnormed = nb_pass_rows(p, planned[b].unnormed),
        .norm = &p->weights->layers[layer].norms[nb_output_norm_of((nb_branch_id)b)],
        .is_kept = planned[b].memory.own_from <= NB_RECOMPUTABLE,
    };
}

static void add_branch(const nb_pass *p, int32_t layer, const step *s, nb_branch_forward *run)
{
    if (!s->unnormed.data) {
        run(p, layer, s->y, s->x, s->x);
        return;
    }
    run(p, layer, s->unnormed, s->x, absent);
    p->kernels->rms_norm(p->stream, s->y, s->unnormed, s->x, s->norm, p->workload->config.norm_eps);
}

void nb_layer_forward(const nb_pass *p, int32_t layer)
{
    for (int b = 0; b < branch_count(p, layer); b++) {
        const step s = bind_step(p, layer, b);
        add_branch(p, layer, &s, s.branch->forward);
    }
    nb_pass_scale(p, output_of(p, layer), p->weights->layers[layer].output_scale);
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
            add_branch(p, layer, &s, s.branch->recompute);
    }
}

void nb_layer_backward(const nb_pass *p, int32_t layer, nb_tensor d, bool needs_input)
{
    if (!is_last(p, layer))
        recompute(p, layer);
    nb_pass_scale(p, d, p->weights->layers[layer].output_scale);
    for (int b = branch_count(p, layer) - 1; b >= 0; b--) {
        const step s = bind_step(p, layer, b);
        nb_tensor d_output = d;
        if (s.unnormed.data) {
            d_output = nb_pass_rows(p, p->memory->d_unnormed);
            p->kernels->rms_norm_backward(p->stream, d_output, d, s.unnormed, absent, s.norm,
                                          p->workload->config.norm_eps);
        }
        s.branch->backward(p, layer, b > 0 || needs_input ? d : absent, d_output, s.x);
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
