/* The rows of a micro-batch, as trees. Examples that begin alike share the rows of their beginning,
 * so each is a path from a root, and a token depends on the rows of its path alone.
 *
 * A limb is a run of rows without a fork inside. Limbs lie depth first: a limb's descendants follow
 * it directly, in the list and in the rows. An example that shares nothing is one limb. */
#pragma once

#include "tensor/tensor.h"

enum {
    NB_NO_LIMB = -1,
    /* A fork is a limb that has children. A shorter one would cost the kernels more than it saves.
     * So a convolution never reaches past a limb's parent. */
    NB_SHORTEST_FORK = 16,
    /* In one micro-batch. A recurrent layer keeps a state for each. */
    NB_MAX_FORKS = 64,
};

typedef struct {
    int32_t first_row, row_count; /* at least one */
    int32_t first_position;       /* the rows of its ancestors */
    int32_t parent;               /* or NB_NO_LIMB for a root */
    int32_t end;                  /* the limb after its last descendant */
    int32_t fork;                 /* its number among the forks, or NB_NO_LIMB */
} nb_limb;

enum { NB_LIMB_WORDS = sizeof(nb_limb) / sizeof(int32_t) };

typedef struct {
    nb_tensor limbs; /* int32 [limbs, NB_LIMB_WORDS] without gaps, wherever the arithmetic is */
    int32_t longest_limb, longest_path, fork_count;
} nb_forest;

/* Fills in the limbs from their `row_count` and `parent`. The forest points to them. */
nb_forest nb_link_limbs(nb_limb *limbs, int32_t limb_count);

/* The most that so many rows of so many examples can have. */
int32_t nb_most_forks(int32_t row_count, int64_t example_count);

/* These two need the limbs in host memory. */
static inline nb_limb nb_limb_at(const nb_forest *forest, int64_t index)
{
    return ((const nb_limb *)forest->limbs.data)[index];
}

/* The row at a position of the path to `limb`. */
static inline int32_t nb_row_at(const nb_forest *forest, nb_limb limb, int32_t position)
{
    while (position < limb.first_position && limb.parent != NB_NO_LIMB)
        limb = nb_limb_at(forest, limb.parent);
    return limb.first_row + position - limb.first_position;
}
