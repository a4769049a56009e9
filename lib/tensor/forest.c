#include "tensor/forest.h"

#include "base/macros.h"

nb_forest nb_link_limbs(nb_limb *limbs, int32_t limb_count)
{
    nb_forest forest = {.limbs = nb_matrix(limbs, NB_I32, limb_count, NB_LIMB_WORDS)};
    int32_t row = 0;
    for (int32_t i = 0; i < limb_count; i++) {
        nb_limb *limb = &limbs[i];
        *limb = (nb_limb){row, limb->row_count, 0, limb->parent, i + 1, NB_NO_LIMB};
        if (limb->parent != NB_NO_LIMB) {
            nb_limb *parent = &limbs[limb->parent];
            NB_ASSERT(limb->parent < i && parent->end == i);
            NB_ASSERT(parent->row_count >= NB_SHORTEST_FORK);
            limb->first_position = parent->first_position + parent->row_count;
            if (parent->fork == NB_NO_LIMB)
                parent->fork = forest.fork_count++;
        }
        for (int32_t above = limb->parent; above != NB_NO_LIMB; above = limbs[above].parent)
            limbs[above].end = i + 1;
        row += limb->row_count;
        forest.longest_limb = NB_MAX(forest.longest_limb, limb->row_count);
        forest.longest_path = NB_MAX(forest.longest_path, limb->first_position + limb->row_count);
    }
    NB_ASSERT(forest.fork_count <= NB_MAX_FORKS);
    return forest;
}

int32_t nb_most_forks(int32_t row_count, int64_t example_count)
{
    return (int32_t)NB_MIN(example_count - 1, NB_MIN(row_count / NB_SHORTEST_FORK, NB_MAX_FORKS));
}
