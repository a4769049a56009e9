/* Runs a case of any kind. */
#include "engine/rig/case_tensors.h"

nb_kernel_limits nb_case_limits(const nb_case *c)
{
    if (c->run == nb_case_accumulate)
        return (nb_kernel_limits){0};
    int64_t token_count = NB_MAX(c->tokens, c->repeated_tokens);
    nb_limb limbs[NB_CASE_MAX_EXAMPLES];
    const nb_forest forest = nb_case_limbs(limbs, c);
    return (nb_kernel_limits){
        .token_count = token_count,
        .key_count = c->cached_count + forest.longest_path,
        .fork_count = forest.fork_count,
        .text_count = c->run == nb_case_attend_to_caches ? (int32_t)forest.limbs.rows
                      : c->run == nb_case_sample         ? (int32_t)c->tokens
                                                         : c->is_sampling,
        .feature_count = NB_MAX(nb_case_row_width(c), nb_case_output_count(c)),
        .hidden_size = c->width,
        .vocab_size = c->vocab_size,
        .loss_row_count =
            c->run == nb_case_head_loss || c->run == nb_case_multiply ? token_count : 0,
        .head_count = c->head_count,
        .kv_head_count = c->kv_head_count,
        .head_size = c->head_size,
        .delta = c->delta,
        .experts = c->experts,
        .rank = c->rank,
    };
}

void nb_case_run_on(nb_rig *rig, const nb_case *c)
{
    c->run(rig, c);
    nb_rig_watch(rig, NULL);
}

nb_rig nb_case_run(const nb_case *c, nb_rig_target target)
{
    nb_kernel_limits limits = nb_case_limits(c);
    nb_rig rig = nb_rig_open(target, &limits);
    nb_case_run_on(&rig, c);
    return rig;
}
