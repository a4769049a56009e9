#include "engine/model/branch.h"

#include <stdlib.h>

/* Neither switch has a default, so a new kind does not compile until it has a case. */

static const nb_branch *mixer_of(const nb_layer_kind *kind)
{
    switch (kind->mixer) {
    case NB_MIXER_ATTENTION:
        return &nb_attention_branch;
    case NB_MIXER_GATED_DELTA:
        return &nb_gated_delta_branch;
    }
    abort();
}

static const nb_branch *feed_of(const nb_layer_kind *kind)
{
    switch (kind->feed) {
    case NB_FEED_GATED_MLP:
        return &nb_mlp_branch;
    case NB_FEED_EXPERTS:
        return &nb_experts_branch;
    }
    abort();
}

nb_branches nb_branches_of(const nb_model_config *config, int32_t layer)
{
    const nb_layer_kind *kind = nb_kind_of(config, layer);
    return (nb_branches){{mixer_of(kind), feed_of(kind), &nb_layer_input_branch},
                         config->layer_input_size > 0 ? NB_MAX_BRANCHES : NB_LAYER_INPUT_BRANCH};
}

nb_norm_id nb_output_norm_of(nb_branch_id branch)
{
    static const nb_norm_id norms[NB_MAX_BRANCHES] = {NB_MIXER_OUTPUT_NORM, NB_FEED_OUTPUT_NORM,
                                                      NB_LAYER_INPUT_OUTPUT_NORM};
    return norms[branch];
}
