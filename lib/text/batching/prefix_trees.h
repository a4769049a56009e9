/* Gathers a step's examples that begin alike into trees, each of which fits a micro-batch. It takes
 * O(n log n) comparisons of examples. */
#pragma once

#include <stdint.h>

/* An example, as a path from the root of a tree. */
typedef struct {
    int64_t id;
    int64_t kin; /* it shares only with paths that have the same */
    const int32_t *tokens;
    const uint8_t *is_target;
    int32_t target_count;
    int32_t length;
    int32_t row_count;    /* the tokens before its last target */
    int32_t shared_count; /* a result: how many of those it has in common with the path before */
} nb_path;

/* In groups, which stay together and keep their inner order. */
typedef struct {
    nb_path *items;
    int32_t count, group_size;
} nb_paths;

/* Puts groups that begin alike side by side, and sets each path's shared_count. That leaves out a
 * few tokens where a fork would otherwise be shorter than NB_SHORTEST_FORK. */
void nb_sort_paths(nb_paths paths);
/* What the second path of a group then shares at least, whichever groups are around it. */
int32_t nb_least_shared_count(const nb_path *first, const nb_path *second);

typedef struct {
    const nb_path *paths; /* the first shares nothing here, whatever its shared_count */
    int32_t path_count;
    /* Its rows, and each path's last target. So it also bounds the tree's predictions. */
    int32_t size;
    int32_t token_count; /* the sum of the paths' lengths; at most NB_MAX_MICRO_BATCH_TOKENS */
    int32_t fork_count;  /* an upper bound; at most NB_MAX_FORKS */
    int32_t trunk;       /* the rows that all its paths share; INT32_MAX for a single one */
} nb_tree;

/* Joins neighbours among sorted paths, those that share most first. Only a tree of a single group
 * has a size above `capacity`. Returns trees[*tree_count] in the paths' order, which the caller
 * frees. */
nb_tree *nb_join_paths(nb_paths paths, int32_t capacity, int32_t *tree_count);
