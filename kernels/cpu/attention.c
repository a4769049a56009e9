/* Tiled attention with an online softmax.
 *
 * The queries of a tree that share a key/value head are numbered row by row, and taken COLUMNS at a
 * time, so short limbs share a block and its work on their ancestors. A tile of scores has a key to
 * each row and one of those queries to each column. So the softmax runs down the columns with no
 * sum across a vector, and keys and values need no transposing. Going forward, keys are cut
 * into tiles by their positions. So a query's result depends on its own path alone, however that is
 * cut into limbs, and whether or not it comes from a cache. */
#include <float.h>
#include <math.h>
#include <sched.h>
#include <stdatomic.h>

#include "base/parallel.h"
#include "kernels/cpu/limbs.h"
#include "kernels/cpu/operations.h"
#include "kernels/cpu/product.h"

enum { COLUMNS = NB_QUERY_COLUMNS, FEW_COLUMNS = 8, TILE_KEYS = NB_KEY_PERIOD };

typedef struct {
    const nb_stream *stream;
    const nb_routines *routines;
    const nb_attention *attention;
    const nb_forest *forest;
    int64_t group_size; /* query heads to a key/value head */
    nb_tensor o, log_sums, q, k, v;
    const nb_key_ranges *ranges; /* only for attend_to_caches */

    nb_tensor dq, dk, dv, d_o;
    nb_tensor dq_sums, dk_sums,
        dv_sums; /* fp32: the gradients themselves, or else scratch memory */
    int64_t band_keys;
    /* [T, H]. At a block's first query: the key that is next to be added to the block's dq_sums. */
    atomic_int *turns;
} attention_job;

/* One key/value head of one tree. */
typedef struct {
    const attention_job *job;
    int32_t root;
    int64_t first_row, length, kv_head;
} sequence;

/* Up to COLUMNS queries of a sequence. */
typedef struct {
    int64_t count;
    int32_t first_limb, last_limb;
    int32_t rows[COLUMNS], heads[COLUMNS], positions[COLUMNS];
} query_block;

/* For the backward pass: goes up through the keys that any query of a block sees, which are named
 * by their rows in k. */
typedef struct {
    const attention_job *job;
    const query_block *block;
    int32_t limb, limb_start;
    int32_t key, end; /* what is left of that limb's. They meet only when the walk is over */
    int32_t oldest[COLUMNS], newest[COLUMNS]; /* the limb's keys that each query sees */
    int32_t all_see_from, all_see_to;
} key_walk;

/* A thread's scratch. Names that end in _t are transposed: [d, COLUMNS]. */
typedef struct {
    nb_tensor q, d_o;             /* [COLUMNS, d] */
    nb_tensor q_t, d_o_t, sums_t; /* sums_t gathers o or dq */
    nb_tensor p, dp, dp_words;    /* [TILE_KEYS, COLUMNS] */
    nb_tensor key_words;          /* [TILE_KEYS, d]: a tile of k or v */
    nb_tensor joined_keys;        /* the same, for a tile that lies in several limbs */
} workspace;

/* -- Scratch -- */

static int64_t turn_floats(int64_t token_count, int64_t head_count)
{
    return NB_ROUND_UP(token_count * head_count, NB_MAX_LANES);
}

static int64_t sum_stride(int64_t head_count, int64_t kv_head_count, int64_t head_size)
{
    return nb_scratch_stride((head_count + 2 * kv_head_count) * head_size);
}

nb_scratch_need nb_attention_need(const nb_routines *routines, const nb_kernel_limits *limits)
{
    int64_t d = NB_ROUND_UP((int64_t)limits->head_size, NB_MAX_LANES);
    int64_t sums = limits->token_count *
                   sum_stride(limits->head_count, limits->kv_head_count, limits->head_size);
    return (nb_scratch_need){.per_thread =
                                 5 * d * COLUMNS + TILE_KEYS * (3 * (int64_t)COLUMNS + 2 * d),
                             .shared = turn_floats(limits->token_count, limits->head_count) +
                                       (routines->dtype == NB_F32 ? 0 : sums)};
}

static nb_tensor take_matrix(float **scratch, int64_t rows, int64_t cols)
{
    nb_tensor t = {*scratch, NB_F32, rows, cols, NB_ROUND_UP(cols, NB_MAX_LANES)};
    *scratch += rows * t.stride;
    return t;
}

static workspace workspace_of(const attention_job *job, int thread)
{
    float *scratch = nb_thread_scratch(job->stream, thread);
    int64_t d = job->attention->head_size;
    workspace w;
    w.q = take_matrix(&scratch, COLUMNS, d);
    w.d_o = take_matrix(&scratch, COLUMNS, d);
    w.q_t = take_matrix(&scratch, d, COLUMNS);
    w.d_o_t = take_matrix(&scratch, d, COLUMNS);
    w.sums_t = take_matrix(&scratch, d, COLUMNS);
    w.p = take_matrix(&scratch, TILE_KEYS, COLUMNS);
    w.dp = take_matrix(&scratch, TILE_KEYS, COLUMNS);
    w.dp_words = take_matrix(&scratch, TILE_KEYS, COLUMNS);
    w.key_words = take_matrix(&scratch, TILE_KEYS, d);
    w.joined_keys = take_matrix(&scratch, TILE_KEYS, d);
    w.joined_keys.dtype = job->routines->dtype;
    return w;
}

static void clear(nb_tensor t)
{
    memset(t.data, 0, (size_t)(t.rows * t.stride) * sizeof(float));
}

/* -- Queries -- */

static query_block query_block_at(const sequence *seq, int64_t first_query)
{
    const attention_job *job = seq->job;
    int64_t group = job->group_size, head = first_query % group;
    int32_t row = (int32_t)(seq->first_row + first_query / group);
    query_block block = {.count = NB_MIN(seq->length * group - first_query, COLUMNS)};
    block.first_limb = block.last_limb = nb_limb_holding(job->forest, row);
    nb_limb limb = nb_limb_at(job->forest, block.first_limb);
    for (int64_t c = 0; c < block.count; c++) {
        if (row == nb_limb_end_row(limb))
            limb = nb_limb_at(job->forest, ++block.last_limb);
        block.rows[c] = row;
        block.heads[c] = (int32_t)(seq->kv_head * group + head);
        block.positions[c] =
            job->attention->cached_count + limb.first_position + row - limb.first_row;
        if (++head == group)
            head = 0, row++;
    }
    return block;
}

/* [1, d]: column c's query in q, o or one of their gradients. */
static nb_tensor query_in(const attention_job *job, nb_tensor t, const query_block *block,
                          int64_t c)
{
    int64_t d = job->attention->head_size;
    return nb_tensor_cols(nb_tensor_rows(t, block->rows[c], 1), block->heads[c] * d, d);
}

static void prefetch_queries(const attention_job *job, nb_tensor t, const query_block *block)
{
    for (int64_t c = 0; c < block->count; c++)
        nb_prefetch(query_in(job, t, block, c));
}

/* rows = the block's queries in t, and columns = their transpose. Both are padded with zeros,
 * since products read whole vectors. */
static void load_queries(const attention_job *job, nb_tensor rows, nb_tensor columns, nb_tensor t,
                         const query_block *block)
{
    prefetch_queries(job, t, block);
    if (rows.cols < rows.stride)
        clear(rows);
    const int64_t used_cols = NB_ROUND_UP(block->count, NB_MAX_LANES);
    for (int64_t i = 0; block->count < used_cols && i < columns.rows; i++)
        memset(nb_row(columns, i) + used_cols - NB_MAX_LANES, 0, NB_MAX_LANES * sizeof(float));
    for (int64_t c = 0; c < block->count; c++)
        nb_load_row(job->routines, nb_row(rows, c), query_in(job, t, block, c), 0);
    job->routines->transpose(columns.data, columns.stride, rows.data, rows.stride, block->count,
                             rows.cols);
}

/* Turns the sums of w->sums_t into rows of w->q, on their way to t. */
static void transpose_sums(const attention_job *job, nb_tensor t, const workspace *w,
                           const query_block *block)
{
    for (int64_t c = 0; c < block->count; c++)
        job->routines->prefetch_output(query_in(job, t, block, c));
    job->routines->transpose(w->q.data, w->q.stride, w->sums_t.data, COLUMNS, w->q.cols,
                             block->count);
}

/* -- Keys -- */

static void enter_limb(key_walk *walk, int32_t index)
{
    const attention_job *job = walk->job;
    const query_block *block = walk->block;
    const int32_t window = job->attention->window;
    const nb_limb limb = nb_limb_at(job->forest, index);
    const int32_t end_row = nb_subtree_end_row(job->forest, limb);
    int32_t first = INT32_MAX, last = -1, all_see_from = 0, all_see_to = INT32_MAX;
    for (int64_t c = 0; c < block->count; c++) {
        int32_t too_old = window ? block->positions[c] - window + 1 - limb.first_position : 0;
        int32_t oldest = limb.first_row + NB_MAX(too_old, 0);
        int32_t newest = NB_MIN(block->rows[c], nb_limb_end_row(limb) - 1);
        if (block->rows[c] >= end_row)
            newest = -1;
        if (oldest <= newest)
            first = NB_MIN(first, oldest), last = NB_MAX(last, newest);
        all_see_from = NB_MAX(all_see_from, oldest), all_see_to = NB_MIN(all_see_to, newest);
        walk->oldest[c] = oldest, walk->newest[c] = newest;
    }
    walk->limb = index, walk->limb_start = limb.first_row;
    walk->all_see_from = all_see_from, walk->all_see_to = all_see_to;
    /* It starts on a step of the product, so that a key is summed in the same group in any block.
     */
    walk->key = first - (first - limb.first_row) % (int32_t)job->routines->blocking.step_depth;
    walk->end = last + 1;
}

/* The limbs that a block sees are those from the root to its first, and then its others. */
static int32_t next_limb(const nb_forest *forest, const query_block *block, int32_t limb)
{
    int32_t next = NB_MAX(limb + 1, block->first_limb);
    while (next > limb + 1 && nb_limb_at(forest, next).parent != limb)
        next = nb_limb_at(forest, next).parent;
    return next;
}

/* Moves on to the first key that is seen and not before `key`. */
static void walk_to(key_walk *walk, int32_t key)
{
    while (NB_MAX(walk->key, key) >= walk->end && walk->limb != walk->block->last_limb)
        enter_limb(walk, next_limb(walk->job->forest, walk->block, walk->limb));
    walk->key = NB_MIN(NB_MAX(walk->key, key), walk->end);
}

static key_walk start_walk(const sequence *seq, const query_block *block)
{
    key_walk walk = {seq->job, .block = block};
    enter_limb(&walk, seq->root);
    walk_to(&walk, 0);
    return walk;
}

/* [count, d]: some of a sequence's keys in k, v or one of their gradients. */
static nb_tensor keys_in(const sequence *seq, nb_tensor t, int64_t first_key, int64_t count)
{
    int64_t d = seq->job->attention->head_size;
    return nb_tensor_cols(nb_tensor_rows(t, first_key, count), seq->kv_head * d, d);
}

/* -- Tiles -- */

/* The scores of the walk's next keys, up to the end of their tile. */
static nb_scores tile_at(const key_walk *walk, const workspace *w)
{
    int32_t tile_start = walk->key - (walk->key - walk->limb_start) % TILE_KEYS;
    int32_t end = NB_MIN(tile_start + TILE_KEYS, walk->end);
    return (nb_scores){
        .values = w->p.data,
        .key_count = end - walk->key,
        .column_count = walk->block->count,
        .first_key = walk->key,
        .scale = walk->job->attention->softmax_scale,
        .oldest = walk->oldest,
        .newest = walk->newest,
        .all_seen = walk->key >= walk->all_see_from && end - 1 <= walk->all_see_to,
    };
}

typedef enum { OVERWRITE, ADD } product_mode;

/* c = a[c.rows, depth] b[depth, c.cols], or c += it. b is words. */
static void multiply(const attention_job *job, nb_tensor c, product_mode mode, nb_left a,
                     nb_tensor b, int64_t depth)
{
    nb_factors term = {depth, a, b.data, b.stride, job->routines->blocking.panel_cols};
    job->routines->multiply(&(nb_block){.c = c,
                                        .addend = mode == ADD ? c : (nb_tensor){0},
                                        .terms = &term,
                                        .term_count = 1,
                                        .is_small = true});
}

/* The first `rows` of a [*, COLUMNS] matrix, as wide as the whole vectors that a block fills. */
static nb_tensor in_use(nb_tensor t, int64_t rows, const query_block *block)
{
    t.rows = rows;
    t.cols = NB_ROUND_UP(block->count, NB_MAX_LANES);
    return t;
}

/* sums_t += keys^T weights, for a tile of k or v and one of scores, whose words go in `room`. */
static void add_weighted_keys(const attention_job *job, const workspace *w, nb_tensor sums_t,
                              nb_tensor keys, nb_tensor weights, nb_tensor room)
{
    nb_tensor key_words = nb_words_of(job->routines, w->key_words, keys);
    multiply(job, sums_t, ADD, nb_left_transposed(key_words),
             nb_words_of(job->routines, room, weights), keys.rows);
}

/* -- Forward --
 *
 * A query takes a tile from the limb that holds the last key that it sees there. So a limb's last
 * tile serves its descendants only if it is whole, and its first may begin among its ancestors. */

typedef struct {
    query_block block;
    /* So few queries, as of one token, would leave most of each vector idle as columns. */
    bool sums_in_rows;
    float maxima[COLUMNS], sums[COLUMNS];
} online_softmax;

/* [count, d]: the keys in k or v from a position of the path to a limb on. */
static nb_tensor keys_on_path(const sequence *seq, const workspace *w, nb_tensor t, nb_limb limb,
                              int32_t first, int32_t count)
{
    const nb_forest *forest = seq->job->forest;
    int32_t first_row = nb_row_at(forest, limb, first);
    if (nb_row_at(forest, limb, first + count - 1) == first_row + count - 1)
        return keys_in(seq, t, first_row, count);
    for (int32_t i = 0; i < count; i++)
        memcpy(nb_tensor_at(w->joined_keys, i, 0),
               keys_in(seq, t, nb_row_at(forest, limb, first + i), 1).data,
               (size_t)w->joined_keys.cols * nb_dtype_size(t.dtype));
    return nb_tensor_rows(w->joined_keys, 0, count);
}

/* Takes the scores into the softmax, and adds the values that they weigh to the rows of w->q. The
 * factors of add_weighted_keys only change places, so the bits stay. */
static void add_to_few_rows(const attention_job *job, const workspace *w, online_softmax *softmax,
                            const nb_scores *scores, nb_tensor p, nb_tensor values)
{
    const nb_routines *routines = job->routines;
    nb_tensor sums = nb_tensor_rows(w->q, 0, softmax->block.count);
    float shrinks[COLUMNS];
    for (int c = 0; c < NB_MAX_LANES; c++)
        shrinks[c] = 1;
    routines->softmax_step(scores, softmax->maxima, softmax->sums, shrinks, 1);
    for (int64_t c = 0; c < sums.rows; c++)
        routines->scale(nb_row(sums, c), nb_row(sums, c), shrinks[c], sums.cols);
    multiply(job, sums, ADD, nb_left_transposed(nb_words_of(routines, p, p)),
             nb_words_of(routines, w->key_words, values), values.rows);
}

/* The queries in the limb's rows and on to end_row take the tile that starts at that position. */
static void take_tile(const sequence *seq, const workspace *w, online_softmax *softmax,
                      nb_limb limb, int32_t end_row, int32_t tile_start)
{
    const attention_job *job = seq->job;
    const query_block *block = &softmax->block;
    const int32_t window = job->attention->window, tile_last = tile_start + TILE_KEYS - 1;
    int32_t oldest[COLUMNS] = {0}, newest[COLUMNS] = {0}, first = INT32_MAX, last = -1;
    int64_t first_col = COLUMNS, end_col = 0, d = job->attention->head_size;
    for (int64_t c = 0; c < block->count; c++) {
        bool takes_it = block->rows[c] >= limb.first_row && block->rows[c] < end_row;
        oldest[c] = NB_MAX(window ? block->positions[c] - window + 1 : 0, tile_start);
        newest[c] = takes_it ? NB_MIN(block->positions[c], tile_last) : -1;
        if (oldest[c] <= newest[c]) {
            first = NB_MIN(first, oldest[c]), last = NB_MAX(last, newest[c]);
            first_col = NB_MIN(first_col, c), end_col = c + 1;
        }
    }
    if (last < 0)
        return;
    /* It starts on a step of the product, so that a key is summed in the same group in any block.
     */
    first -= first % (int32_t)job->routines->blocking.step_depth;
    first_col -= first_col % NB_MAX_LANES;
    const int64_t cols =
        softmax->sums_in_rows ? FEW_COLUMNS : NB_ROUND_UP(end_col - first_col, NB_MAX_LANES);
    const int32_t count = last + 1 - first;

    nb_tensor p = nb_tensor_cols(nb_tensor_rows(w->p, 0, count), 0, cols);
    nb_tensor sums_t = nb_tensor_cols(w->sums_t, first_col, cols);
    nb_scores scores = {.values = p.data,
                        .key_count = count,
                        .column_count = NB_MIN(cols, block->count - first_col),
                        .first_key = first,
                        .scale = job->attention->softmax_scale,
                        .oldest = oldest + first_col,
                        .newest = newest + first_col,
                        .all_seen = true};
    for (int64_t c = 0; c < scores.column_count; c++)
        scores.all_seen &= scores.oldest[c] <= first && scores.newest[c] >= last;
    nb_tensor keys = keys_on_path(seq, w, job->k, limb, first, count);
    multiply(job, p, OVERWRITE, nb_left_of(keys), nb_tensor_cols(w->q_t, first_col, cols), d);
    nb_tensor values = keys_on_path(seq, w, job->v, limb, first, count);
    if (softmax->sums_in_rows) {
        add_to_few_rows(job, w, softmax, &scores, p, values);
        return;
    }
    job->routines->softmax_step(&scores, softmax->maxima + first_col, softmax->sums + first_col,
                                sums_t.data, d);
    add_weighted_keys(job, w, sums_t, values, p, p);
}

static void take_limb(const sequence *seq, const workspace *w, online_softmax *softmax,
                      nb_limb limb)
{
    const nb_attention *attention = seq->job->attention;
    const query_block *block = &softmax->block;
    int32_t earliest = INT32_MAX, latest = 0;
    for (int64_t c = 0; c < block->count; c++)
        earliest = NB_MIN(earliest, block->positions[c]),
        latest = NB_MAX(latest, block->positions[c]);
    const int32_t first =
        NB_MAX(limb.first_position, attention->window ? earliest - attention->window + 1 : 0);
    const int32_t end = attention->cached_count + limb.first_position + limb.row_count;
    for (int32_t start = first - first % TILE_KEYS; start < NB_MIN(end, latest + 1);
         start += TILE_KEYS)
        take_tile(seq, w, softmax, limb,
                  start + TILE_KEYS <= end ? nb_subtree_end_row(seq->job->forest, limb)
                                           : nb_limb_end_row(limb),
                  start);
}

static void forward_block(const sequence *seq, const workspace *w, int64_t first_query)
{
    const attention_job *job = seq->job;
    online_softmax softmax = {.block = query_block_at(seq, first_query)};
    const query_block *block = &softmax.block;
    float *maxima = softmax.maxima, *sums = softmax.sums;
    load_queries(job, w->q, w->q_t, job->q, block);
    nb_words_of(job->routines, w->q_t, w->q_t);
    /* Values are then read where they lie, in whole vectors. */
    softmax.sums_in_rows = block->count <= FEW_COLUMNS && w->q.cols == w->q.stride;
    clear(softmax.sums_in_rows ? nb_tensor_rows(w->q, 0, block->count) : w->sums_t);
    for (int c = 0; c < COLUMNS; c++)
        maxima[c] = -FLT_MAX; /* finite, so that a tile of which a query sees nothing adds zero */
    for (int64_t c = 0; job->attention->sinks.format && c < block->count; c++) {
        /* A sink is a first score that has no value. The backward pass finds it in log_sums. */
        nb_weight_decode(&maxima[c], &job->attention->sinks, block->heads[c], 1);
        sums[c] = 1;
    }

    for (int32_t limb = seq->root; limb <= block->last_limb;
         limb = next_limb(job->forest, block, limb))
        take_limb(seq, w, &softmax, nb_limb_at(job->forest, limb));

    if (!softmax.sums_in_rows)
        transpose_sums(job, job->o, w, block);
    for (int64_t c = 0; c < block->count; c++) {
        if (job->log_sums.data)
            nb_row(job->log_sums, block->rows[c])[block->heads[c]] = maxima[c] + logf(sums[c]);
        job->routines->scale(nb_row(w->q, c), nb_row(w->q, c), 1 / sums[c], w->q.cols);
        nb_store_row(job->routines, query_in(job, job->o, block, c), 0, nb_row(w->q, c));
    }
}

/* -- Backward --
 *
 * A task owns dk and dv of a band of keys, and takes the blocks that see it in the order of their
 * rows. A block's dq is handed from each band to the next. So both are summed in one order however
 * the bands are cut, and the tasks of one sequence run side by side, each a block behind the last.
 */

/* What the block's queries and the keys in [first_key, end_key) give each other. */
static void backward_block(const sequence *seq, const workspace *w, const query_block *block,
                           int32_t first_key, int32_t end_key)
{
    const attention_job *job = seq->job;
    const nb_routines *routines = job->routines;
    int64_t d = job->attention->head_size;
    key_walk walk = start_walk(seq, block);
    bool begins_dq = walk.key >= first_key;
    walk_to(&walk, first_key);
    if (walk.key >= NB_MIN(walk.end, end_key))
        return;

    atomic_int *turn =
        &job->turns[(int64_t)block->rows[0] * job->attention->head_count + block->heads[0]];
    if (begins_dq) {
        clear(w->sums_t);
    } else {
        while (*turn != walk.key) /* an earlier band's task has started, since they do in order */
            sched_yield();
        load_queries(job, w->q, w->sums_t, job->dq_sums, block);
    }
    load_queries(job, w->q, w->q_t, job->q, block);
    load_queries(job, w->d_o, w->d_o_t, job->d_o, block);
    nb_words_of(routines, w->q_t, w->q_t);
    nb_words_of(routines, w->d_o_t, w->d_o_t);
    prefetch_queries(job, job->o, block);
    float log_sums[COLUMNS] = {0}, mean_dp[COLUMNS] = {0}, *o = w->key_words.data;
    for (int64_t c = 0; c < block->count; c++) {
        log_sums[c] = nb_row(job->log_sums, block->rows[c])[block->heads[c]];
        nb_load_row(routines, o, query_in(job, job->o, block, c), 0);
        mean_dp[c] = routines->dot(nb_row(w->d_o, c), o, d);
    }
    nb_tensor q = nb_words_of(routines, w->q, nb_tensor_rows(w->q, 0, block->count));
    nb_tensor d_o = nb_words_of(routines, w->d_o, nb_tensor_rows(w->d_o, 0, block->count));

    while (walk.key < NB_MIN(walk.end, end_key)) {
        nb_scores scores = tile_at(&walk, w);
        int32_t key = walk.key, count = (int32_t)scores.key_count;
        nb_tensor k = keys_in(seq, job->k, key, count), v = keys_in(seq, job->v, key, count);
        nb_tensor p = in_use(w->p, count, block), dp = in_use(w->dp, count, block);
        multiply(job, p, OVERWRITE, nb_left_of(k), w->q_t, d);
        multiply(job, dp, OVERWRITE, nb_left_of(v), w->d_o_t, d);
        routines->softmax_backward(&scores, dp.data, log_sums, mean_dp);
        add_weighted_keys(job, w, in_use(w->sums_t, d, block), k, dp, w->dp_words);
        multiply(job, keys_in(seq, job->dk_sums, key, count), ADD,
                 nb_left_of(nb_narrow_in_place(routines, dp)), q, block->count);
        multiply(job, keys_in(seq, job->dv_sums, key, count), ADD,
                 nb_left_of(nb_narrow_in_place(routines, p)), d_o, block->count);
        walk_to(&walk, key + count);
    }
    const nb_tensor dq = walk.key == walk.end ? job->dq : job->dq_sums;
    transpose_sums(job, dq, w, block);
    for (int64_t c = 0; c < block->count; c++)
        nb_store_row(routines, query_in(job, dq, block, c), 0, nb_row(w->q, c));
    *turn = walk.key;
}

/* Where a band that is cut at `row` ends and the next starts: on a tile, or at the tree's end. */
static int32_t band_edge(const sequence *seq, int64_t row)
{
    const nb_forest *forest = seq->job->forest;
    if (row >= seq->first_row + seq->length)
        return (int32_t)(seq->first_row + seq->length);
    int32_t limb_start = nb_limb_at(forest, nb_limb_holding(forest, row)).first_row;
    return (int32_t)(row - (row - limb_start) % TILE_KEYS);
}

/* No query from this row on sees any key in [first_key, end_key). */
static int64_t end_of_readers(const attention_job *job, int32_t first_key, int32_t end_key)
{
    int64_t end_row = 0, window = job->attention->window;
    int32_t last = nb_limb_holding(job->forest, end_key - 1);
    for (int32_t index = nb_limb_holding(job->forest, first_key); index <= last; index++) {
        nb_limb limb = nb_limb_at(job->forest, index);
        bool ends_within = window && end_key + window <= nb_limb_end_row(limb);
        int64_t reach = ends_within ? end_key + window : nb_subtree_end_row(job->forest, limb);
        end_row = NB_MAX(end_row, reach);
    }
    return end_row;
}

static void backward_band(const sequence *seq, const workspace *w, int64_t rows_before)
{
    const attention_job *job = seq->job;
    int32_t first_key = band_edge(seq, seq->first_row + rows_before);
    int32_t end_key = band_edge(seq, seq->first_row + rows_before + job->band_keys);
    nb_tensor dk = keys_in(seq, job->dk_sums, 0, end_key),
              dv = keys_in(seq, job->dv_sums, 0, end_key);
    for (int64_t n = first_key; n < end_key; n++) {
        memset(nb_row(dk, n), 0, (size_t)dk.cols * sizeof(float));
        memset(nb_row(dv, n), 0, (size_t)dv.cols * sizeof(float));
    }
    int64_t query = (first_key - seq->first_row) * job->group_size / COLUMNS * COLUMNS;
    int64_t end = (end_of_readers(job, first_key, end_key) - seq->first_row) * job->group_size;
    for (; query < end; query += COLUMNS) {
        query_block block = query_block_at(seq, query);
        backward_block(seq, w, &block, first_key, end_key);
    }
    for (int64_t n = first_key; n < end_key; n++) {
        nb_store_row(job->routines, keys_in(seq, job->dk, n, 1), 0, nb_row(dk, n));
        nb_store_row(job->routines, keys_in(seq, job->dv, n, 1), 0, nb_row(dv, n));
    }
}

/* -- Tasks -- */

/* Each tree is cut into pieces of `size` items, of which a row has `per_row`. Giving every limb one
 * number to spare lets a piece be found from its number with no table. */
typedef struct {
    int64_t per_row, size;
} piece_size;

static int64_t first_piece(const attention_job *job, piece_size pieces, int64_t limb)
{
    int64_t row =
        limb < job->forest->limbs.rows ? nb_limb_at(job->forest, limb).first_row : job->q.rows;
    return row * pieces.per_row / pieces.size + limb;
}

static int64_t piece_count(const attention_job *job, piece_size pieces)
{
    return first_piece(job, pieces, job->forest->limbs.rows);
}

/* Finds the piece's tree, for a sequence that has its job and head. Returns the piece's first item,
 * or -1 for a spare number. */
static int64_t find_piece(sequence *seq, piece_size pieces, int64_t piece)
{
    const attention_job *job = seq->job;
    int32_t low = 0, high = (int32_t)job->forest->limbs.rows;
    while (high - low > 1) {
        int32_t middle = (low + high) / 2;
        if (first_piece(job, pieces, middle) <= piece)
            low = middle;
        else
            high = middle;
    }
    seq->root = low;
    while (nb_limb_at(job->forest, seq->root).parent != NB_NO_LIMB)
        seq->root = nb_limb_at(job->forest, seq->root).parent;
    nb_limb root = nb_limb_at(job->forest, seq->root);
    seq->first_row = root.first_row;
    seq->length = nb_subtree_end_row(job->forest, root) - root.first_row;
    int64_t first_item = (piece - first_piece(job, pieces, seq->root)) * pieces.size;
    return first_item < seq->length * pieces.per_row ? first_item : -1;
}

/* Late queries see the most keys, so they go first and the short tasks even out the end. */
static void forward_task(void *context, int64_t index, int thread)
{
    const attention_job *job = context;
    const piece_size blocks = {job->group_size, COLUMNS};
    int64_t per_head = piece_count(job, blocks);
    workspace w = workspace_of(job, thread);
    sequence seq = {job, .kv_head = index / per_head};
    int64_t first_query = find_piece(&seq, blocks, per_head - 1 - index % per_head);
    if (first_query >= 0)
        forward_block(&seq, &w, first_query);
}

/* A text's newest token is an attention of its own, with one row and a cache. */
static void cached_task(void *context, int64_t index, int thread)
{
    attention_job job = *(const attention_job *)context;
    nb_attention alone = *job.attention;
    const int64_t row = index / alone.kv_head_count;
    const int64_t first = nb_index_at(job.ranges->first_rows, row);
    const int64_t count = nb_index_at(job.ranges->last_rows, row) + 1 - first;
    nb_limb limb = {.row_count = 1, .parent = NB_NO_LIMB};
    alone.forest = nb_link_limbs(&limb, 1);
    alone.cached_count = (int32_t)count - 1;
    job.attention = &alone, job.forest = &alone.forest;
    job.o = nb_tensor_rows(job.o, row, 1), job.q = nb_tensor_rows(job.q, row, 1);
    job.k = nb_tensor_rows(job.k, first, count), job.v = nb_tensor_rows(job.v, first, count);
    const workspace w = workspace_of(&job, thread);
    const sequence seq = {&job, .length = 1, .kv_head = index % alone.kv_head_count};
    for (int64_t query = 0; query < job.group_size; query += COLUMNS)
        forward_block(&seq, &w, query);
}

/* The heads take turns, so that a band has a lead over the next, which would wait for it. */
static void backward_task(void *context, int64_t index, int thread)
{
    const attention_job *job = context;
    const int64_t kv_head_count = job->attention->kv_head_count;
    workspace w = workspace_of(job, thread);
    sequence seq = {job, .kv_head = index % kv_head_count};
    int64_t rows_before = find_piece(&seq, (piece_size){1, job->band_keys}, index / kv_head_count);
    if (rows_before >= 0)
        backward_band(&seq, &w, rows_before);
}

/* Each band loads the queries anew, so bands are wide. But none may have more than two thirds of a
 * thread's share of the scores, even if all rows of the largest tree see it. */
static int64_t band_keys_for(const attention_job *job)
{
    int64_t score_count = 0, most_rows = 1, threads = job->stream->device->thread_count;
    for (int64_t index = 0; index < job->forest->limbs.rows; index++) {
        nb_limb limb = nb_limb_at(job->forest, index);
        score_count += (int64_t)limb.row_count * (limb.first_position + (limb.row_count + 1) / 2);
        most_rows = NB_MAX(most_rows, nb_subtree_end_row(job->forest, limb) - limb.first_row);
    }
    int64_t share = score_count * job->attention->kv_head_count / threads;
    int64_t keys = threads == 1 ? most_rows : share * 2 / 3 / most_rows;
    return NB_ROUND_UP(NB_MAX(keys, 1), TILE_KEYS);
}

static attention_job job_for(const nb_stream *s, nb_tensor o, nb_tensor log_sums, nb_tensor q,
                             nb_tensor k, nb_tensor v, const nb_attention *attention)
{
    NB_ASSERT(attention->head_size <= s->limits.head_size);
    NB_ASSERT(TILE_KEYS % nb_routines_of(s)->blocking.step_depth == 0);
    return (attention_job){.stream = s,
                           .routines = nb_routines_of(s),
                           .attention = attention,
                           .forest = &attention->forest,
                           .group_size = attention->head_count / attention->kv_head_count,
                           .o = o,
                           .log_sums = log_sums,
                           .q = q,
                           .k = k,
                           .v = v};
}

void nb_cpu_attention(nb_stream *s, nb_tensor o, nb_tensor log_sums, nb_tensor q, nb_tensor k,
                      nb_tensor v, const nb_attention *attention)
{
    attention_job job = job_for(s, o, log_sums, q, k, v, attention);
    int64_t block_count = piece_count(&job, (piece_size){job.group_size, COLUMNS});
    nb_parallel_for(s->device->thread_count, block_count * attention->kv_head_count, forward_task,
                    &job);
}

void nb_cpu_attend_to_caches(nb_stream *s, nb_tensor o, nb_tensor q, nb_tensor k, nb_tensor v,
                             const nb_key_ranges *ranges, const nb_attention *attention)
{
    attention_job job = job_for(s, o, (nb_tensor){0}, q, k, v, attention);
    job.ranges = ranges;
    nb_parallel_for(s->device->thread_count, q.rows * attention->kv_head_count, cached_task, &job);
}

void nb_cpu_attention_backward(nb_stream *s, nb_tensor dq, nb_tensor dk, nb_tensor dv,
                               nb_tensor d_o, nb_tensor o, nb_tensor log_sums, nb_tensor q,
                               nb_tensor k, nb_tensor v, const nb_attention *attention)
{
    attention_job job = job_for(s, o, log_sums, q, k, v, attention);
    job.dq = dq, job.dk = dk, job.dv = dv, job.d_o = d_o;
    job.dq_sums = dq, job.dk_sums = dk, job.dv_sums = dv;
    int64_t turns = turn_floats(q.rows, attention->head_count);
    job.turns = memset(nb_shared_scratch(s, turns), 0, (size_t)turns * sizeof *job.turns);
    if (dq.dtype != NB_F32) {
        int64_t stride =
            sum_stride(attention->head_count, attention->kv_head_count, attention->head_size);
        nb_tensor sums = {nb_shared_scratch(s, turns + q.rows * stride) + turns, NB_F32, q.rows,
                          dq.cols + dk.cols + dv.cols, stride};
        job.dq_sums = nb_tensor_cols(sums, 0, dq.cols);
        job.dk_sums = nb_tensor_cols(sums, dq.cols, dk.cols);
        job.dv_sums = nb_tensor_cols(sums, dq.cols + dk.cols, dv.cols);
    }
    job.band_keys = band_keys_for(&job);
    int64_t band_count = piece_count(&job, (piece_size){1, job.band_keys});
    nb_parallel_for(s->device->thread_count, band_count * attention->kv_head_count, backward_task,
                    &job);
}
