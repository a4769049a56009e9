#include "engine/model/half.h"

#include <stdlib.h>

/* Neither switch has a default, so a new kind does not compile until it has a case. */

const nb_half *nb_mixer_of(const nb_layer_kind *kind)
{
    switch (kind->mixer) {
    case NB_MIXER_ATTENTION:
        return &nb_attention_half;
    case NB_MIXER_GATED_DELTA:
        break;
    }
    abort();
}

const nb_half *nb_feed_of(const nb_layer_kind *kind)
{
    switch (kind->feed) {
    case NB_FEED_GATED_MLP:
        return &nb_mlp_half;
    }
    abort();
}
