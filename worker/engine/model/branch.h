/* A layer is a few branches, each a function f of the residual stream x[T, D] whose output is added
 * to it. Each kind of branch is a file that fills in an nb_branch, and a case in branch.c. Nothing
 * else in the engine knows what is inside one. */
#pragma once

#include "engine/model/job_cases.h"
#include "engine/model/pass.h"

/* y = residual + f(x). The residual may be absent. A mixer's y may be memory->n, and another
 * branch's pass may be narrowed. */
typedef void nb_branch_forward(const nb_pass *p, int32_t layer, nb_tensor y, nb_tensor x,
                               nb_tensor residual);

typedef struct {
    /* Takes all its tensors. A pass finds them by taking them again from nb_bind_memory. */
    void (*plan)(nb_branch_memory *memory, const nb_workload *workload, int32_t layer);

    nb_branch_forward *forward;
    /* Makes its NB_RECOMPUTABLE tensors again, to the same bits, and y too unless that is absent.
     * A mixer's never is. */
    nb_branch_forward *recompute;
    /* dx += the gradient of x through f, given dy, and stores its adapter's gradients. dx may be
     * dy, and is absent if it is not needed. */
    void (*backward)(const nb_pass *p, int32_t layer, nb_tensor dx, nb_tensor dy, nb_tensor x);

    /* For generating, in a branch that has caches. Makes one text's cache from another's. */
    void (*copy_text)(const nb_pass *p, int32_t layer, nb_text_copy copy);
    /* Once all layers have had the pass, drops what no later one will read. May be NULL. */
    void (*trim_texts)(const nb_pass *p, int32_t layer);

    /* Of forward and backward, but for its modules, in examples of this length. May be NULL. */
    double (*other_flops_per_token)(const nb_layer_kind *kind, double length);
    /* Adds a self-check case for each operation that it calls, at the layer's widths. */
    void (*add_cases)(nb_job_cases *cases, int32_t layer);
} nb_branch;

extern const nb_branch nb_attention_branch, nb_gated_delta_branch, nb_mlp_branch, nb_experts_branch,
    nb_layer_input_branch;

/* In the order of nb_branch_id. */
typedef struct {
    const nb_branch *items[NB_MAX_BRANCHES];
    int count;
} nb_branches;

nb_branches nb_branches_of(const nb_model_config *config, int32_t layer);
/* The norm of a branch's output, which a layer may lack. */
nb_norm_id nb_output_norm_of(nb_branch_id branch);
