/* BPE's rules: which pairs of tokens join, and in what order. */
#pragma once

#include "text/tokenizer/vocabulary.h"

enum { NB_NO_RANK = -1 };

typedef struct {
    int32_t left, right;
    int32_t rank; /* the rule's place in the file; NB_NO_RANK in an empty slot */
} nb_merge;

typedef struct {
    uint8_t first, last;
} nb_token_edges;

typedef struct {
    nb_merge *slots; /* a hash table, with linear probing */
    size_t slot_mask;
    int32_t *results;      /* [rank]: the joined token */
    nb_token_edges *edges; /* [id]: the outer bytes of its spelling */
    /* [last byte of a left token][first byte of a right one]: whether any rule has such a seam */
    bool seams[256][256];
} nb_merges;

/* The caller frees the merges even on failure. */
bool nb_merges_read(nb_merges *merges, const json_t *list, const nb_vocabulary *vocabulary,
                    nb_error *err);
void nb_merges_free(nb_merges *merges); /* accepts a zeroed struct */

/* The slot that holds the pair's rule, or else the empty one where it belongs. */
static inline nb_merge *nb_merges_slot(const nb_merges *merges, int32_t left, int32_t right)
{
    uint64_t pair = (uint64_t)left << 24 | (uint64_t)right;
    for (size_t at = pair * 0x9e3779b97f4a7c15U >> 36;; at++) {
        nb_merge *slot = &merges->slots[at & merges->slot_mask];
        if (slot->rank == NB_NO_RANK || (slot->left == left && slot->right == right))
            return slot;
    }
}

/* False if no token that ends like `left` ever joins one that starts like `right`. */
static inline bool nb_merges_may_cross(const nb_merges *merges, int32_t left, int32_t right)
{
    return merges->seams[merges->edges[left].last][merges->edges[right].first];
}
