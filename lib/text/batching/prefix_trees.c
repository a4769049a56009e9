#include "text/batching/prefix_trees.h"

#include <stdlib.h>

#include "base/memory.h"
#include "tensor/forest.h"
#include "tensor/micro_batch.h"

static int32_t common_row_count(const nb_path *a, const nb_path *b)
{
    int32_t most = a->kin == b->kin ? NB_MIN(a->row_count, b->row_count) : 0, count = 0;
    while (count < most && a->tokens[count] == b->tokens[count])
        count++;
    return count;
}

/* Where a path meets the one before it. */
typedef struct {
    int32_t path, shared_count;
} seam;

static int compare_seams(const void *a, const void *b)
{
    const seam *left = a, *right = b;
    if (left->shared_count != right->shared_count)
        return left->shared_count > right->shared_count ? -1 : 1;
    return left->path < right->path ? -1 : left->path > right->path;
}

/* Returns seams[*count], which the caller frees: those that share anything, the most first. */
static seam *list_seams(nb_paths paths, int32_t *count)
{
    seam *seams = nb_alloc((size_t)paths.count, sizeof *seams);
    *count = 0;
    for (int32_t i = 1; i < paths.count; i++)
        if (paths.items[i].shared_count > 0)
            seams[(*count)++] = (seam){i, paths.items[i].shared_count};
    qsort(seams, (size_t)*count, sizeof *seams, compare_seams);
    return seams;
}

/* -- Sorting -- */

/* As words in a dictionary. */
static int compare_paths(const void *a, const void *b)
{
    const nb_path *left = a, *right = b;
    if (left->kin != right->kin)
        return left->kin < right->kin ? -1 : 1;
    int32_t common = common_row_count(left, right);
    if (common < left->row_count && common < right->row_count)
        return left->tokens[common] < right->tokens[common] ? -1 : 1;
    if (left->row_count != right->row_count)
        return left->row_count < right->row_count ? -1 : 1;
    return left->id < right->id ? -1 : left->id > right->id;
}

static int32_t shared_at(nb_paths paths, int32_t index)
{
    return index < paths.count ? paths.items[index].shared_count : 0;
}

/* Moves a branching up to the one above it, if that is too near. From the roots down, so that the
 * beginning that most paths share stays whole. */
static void avoid_short_forks(nb_paths paths)
{
    int32_t seam_count;
    seam *seams = list_seams(paths, &seam_count);
    struct {
        int32_t before, after;
    } *links = nb_alloc((size_t)paths.count + 1, sizeof *links);
    for (int32_t i = 0; i <= paths.count; i++) {
        links[i].before = i - 1;
        links[i].after = i + 1;
    }
    /* Once unlinked, a seam keeps links to the nearest on each side that share no more than it. */
    for (int32_t i = 0; i < seam_count; i++) {
        int32_t before = links[seams[i].path].before, after = links[seams[i].path].after;
        links[before].after = after;
        links[after].before = before;
    }
    for (int32_t i = seam_count - 1; i >= 0; i--) {
        int32_t path = seams[i].path;
        int32_t above =
            NB_MAX(shared_at(paths, links[path].before), shared_at(paths, links[path].after));
        if (seams[i].shared_count - above < NB_SHORTEST_FORK)
            paths.items[path].shared_count = above;
    }
    free(links);
    free(seams);
}

void nb_sort_paths(nb_paths paths)
{
    qsort(paths.items, (size_t)(paths.count / paths.group_size),
          (size_t)paths.group_size * sizeof *paths.items, compare_paths);
    for (int32_t i = 0; i < paths.count; i++)
        paths.items[i].shared_count =
            i > 0 ? common_row_count(&paths.items[i - 1], &paths.items[i]) : 0;
    avoid_short_forks(paths);
}

int32_t nb_least_shared_count(const nb_path *first, const nb_path *second)
{
    int32_t common = common_row_count(first, second);
    return NB_MAX(common - (NB_SHORTEST_FORK - 1), 0);
}

/* -- Joining -- */

static nb_tree tree_of(const nb_path *path)
{
    return (nb_tree){.paths = path,
                     .path_count = 1,
                     .size = path->row_count + 1,
                     .token_count = path->length,
                     .trunk = INT32_MAX};
}

/* A tree that branches where the two part has that fork already. */
static nb_tree joined(const nb_tree *left, const nb_tree *right)
{
    int32_t shared = right->paths->shared_count;
    int32_t new_fork_count =
        shared > 0 ? 1 - (left->trunk == shared) - (right->trunk == shared) : 0;
    return (nb_tree){.paths = left->paths,
                     .path_count = left->path_count + right->path_count,
                     .size = left->size + right->size - shared,
                     .token_count = left->token_count + right->token_count,
                     .fork_count = left->fork_count + right->fork_count + new_fork_count,
                     .trunk = NB_MIN(shared, NB_MIN(left->trunk, right->trunk))};
}

static bool fits(const nb_tree *tree, int32_t capacity)
{
    return tree->size <= capacity && tree->fork_count <= NB_MAX_FORKS &&
           tree->token_count <= NB_MAX_MICRO_BATCH_TOKENS;
}

nb_tree *nb_join_paths(nb_paths paths, int32_t capacity, int32_t *tree_count)
{
    /* While they grow, a tree is kept at the place of its first group and of its last. */
    const int32_t group_size = paths.group_size, group_count = paths.count / group_size;
    nb_tree *trees = nb_alloc((size_t)group_count, sizeof *trees);
    for (int32_t i = 0; i < paths.count; i++) {
        const nb_tree own = tree_of(&paths.items[i]);
        trees[i / group_size] = i % group_size == 0 ? own : joined(&trees[i / group_size], &own);
    }

    int32_t seam_count;
    seam *seams = list_seams(paths, &seam_count);
    for (int32_t i = 0; i < seam_count; i++) {
        if (seams[i].path % group_size != 0)
            continue;
        int32_t group = seams[i].path / group_size;
        const nb_tree left = trees[group - 1], right = trees[group], both = joined(&left, &right);
        if (fits(&both, capacity)) {
            trees[group - left.path_count / group_size] = both;
            trees[group + right.path_count / group_size - 1] = both;
        }
    }
    free(seams);

    *tree_count = 0;
    for (int32_t group = 0; group < group_count; group += trees[group].path_count / group_size)
        trees[(*tree_count)++] = trees[group];
    return trees;
}
