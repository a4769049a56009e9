/* Tiled attention with an online softmax.
 *
 * The queries that share a key/value head are numbered token by token, and taken COLUMNS at a time.
 * A tile of scores has a key to each row and one of those queries to each column. So the softmax
 * runs down the columns with no sum across a vector, and keys and values need no transposing. Keys
 * are cut into tiles from the example's start, so a result does not depend on the packing. */
#include <float.h>
#include <math.h>

#include "base/parallel.h"
#include "kernels/cpu/operations.h"
#include "kernels/cpu/product.h"

enum {
    COLUMNS = NB_QUERY_COLUMNS,
    TILE_KEYS = 96,
    TASK_KEYS = 2 * TILE_KEYS, /* keys whose dk and dv are one task, when backward is split */
};

typedef struct {
    const nb_stream *stream;
    const nb_routines *routines;
    const nb_attention *attention;
    int64_t group_size; /* query heads to a key/value head */
    float scale;        /* of the softmax */
    nb_tensor o, log_sums, q, k, v;
    nb_tensor dq, dk, dv, d_o;
    nb_tensor dk_sums, dv_sums; /* fp32: dk and dv themselves, or else scratch memory */
} attention_job;

/* One key/value head of one example. Queries, tokens and keys count from the example's start. */
typedef struct {
    const attention_job *job;
    int64_t first_row, length, kv_head;
} sequence;

/* Up to COLUMNS queries of a sequence. */
typedef struct {
    int64_t count;
    int64_t rows[COLUMNS], heads[COLUMNS];
    int32_t oldest[COLUMNS], newest[COLUMNS]; /* the keys that each sees */
} query_block;

/* A thread's scratch. Names that end in _t are transposed: [d, COLUMNS]. */
typedef struct {
    nb_tensor q, d_o;             /* [COLUMNS, d] */
    nb_tensor q_t, d_o_t, sums_t; /* sums_t gathers o or dq */
    nb_tensor p, dp, dp_words;    /* [TILE_KEYS, COLUMNS] */
    nb_tensor key_words;          /* [TILE_KEYS, d]: a tile of k or v */
} workspace;

/* -- Scratch -- */

static int64_t key_sum_stride(int64_t kv_head_count, int64_t head_size)
{
    return nb_scratch_stride(2 * kv_head_count * head_size);
}

nb_scratch_need nb_attention_need(const nb_routines *routines, const nb_kernel_limits *limits)
{
    int64_t d = NB_ROUND_UP((int64_t)limits->head_size, NB_MAX_LANES);
    int64_t key_sums =
        limits->token_count * key_sum_stride(limits->kv_head_count, limits->head_size);
    return (nb_scratch_need){.per_thread = 5 * d * COLUMNS + TILE_KEYS * (3 * (int64_t)COLUMNS + d),
                             .shared = routines->dtype == NB_F32 ? 0 : key_sums};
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
    return w;
}

static void clear(nb_tensor t)
{
    memset(t.data, 0, (size_t)(t.rows * t.stride) * sizeof(float));
}

/* -- Tiles -- */

static query_block query_block_at(const sequence *seq, int64_t first_query)
{
    const nb_attention *attention = seq->job->attention;
    int64_t group = seq->job->group_size, token = first_query / group, head = first_query % group;
    query_block block = {.count = NB_MIN(seq->length * group - first_query, COLUMNS)};
    for (int64_t c = 0; c < block.count; c++) {
        block.rows[c] = seq->first_row + token;
        block.heads[c] = seq->kv_head * group + head;
        block.newest[c] = attention->cached_count + (int32_t)token;
        block.oldest[c] =
            attention->window ? NB_MAX(block.newest[c] - attention->window + 1, 0) : 0;
        if (++head == group)
            head = 0, token++;
    }
    return block;
}

/* Where the block's keys start. It is on a step of the product, so that a key is summed in the same
 * group in every block. */
static int64_t first_key_of(const attention_job *job, const query_block *block)
{
    return block->oldest[0] - block->oldest[0] % job->routines->blocking.step_depth;
}

static int64_t end_key_of(const query_block *block)
{
    return block->newest[block->count - 1] + 1;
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

/* rows = the block's queries in t, and columns = the words of their transpose. Both are padded with
 * zeros, since products read whole vectors. */
static void load_queries(const attention_job *job, nb_tensor rows, nb_tensor columns, nb_tensor t,
                         const query_block *block)
{
    prefetch_queries(job, t, block);
    if (rows.cols < rows.stride)
        clear(rows);
    if (block->count < COLUMNS)
        clear(columns);
    for (int64_t c = 0; c < block->count; c++)
        nb_load_row(job->routines, nb_row(rows, c), query_in(job, t, block, c), 0);
    job->routines->transpose(columns.data, columns.stride, rows.data, rows.stride, block->count,
                             rows.cols);
    nb_words_of(job->routines, columns, columns);
}

/* The block's queries in t = w->sums_t^T, each times its scale if there are any. Spoils w->q. */
static void store_queries(const attention_job *job, nb_tensor t, const workspace *w,
                          const float *scales, const query_block *block)
{
    for (int64_t c = 0; c < block->count; c++)
        job->routines->prefetch_output(query_in(job, t, block, c));
    job->routines->transpose(w->q.data, w->q.stride, w->sums_t.data, COLUMNS, w->q.cols,
                             block->count);
    for (int64_t c = 0; c < block->count; c++) {
        if (scales)
            job->routines->scale(nb_row(w->q, c), nb_row(w->q, c), scales[c], w->q.cols);
        nb_store_row(job->routines, query_in(job, t, block, c), 0, nb_row(w->q, c));
    }
}

/* [count, d]: some of a sequence's keys in k, v or one of their gradients. */
static nb_tensor keys_in(const sequence *seq, nb_tensor t, int64_t first_key, int64_t count)
{
    int64_t d = seq->job->attention->head_size;
    return nb_tensor_cols(nb_tensor_rows(t, seq->first_row + first_key, count), seq->kv_head * d,
                          d);
}

/* The tile of scores from first_key to the next multiple of TILE_KEYS, or to end_key. */
static nb_scores tile_at(const attention_job *job, const workspace *w, const query_block *block,
                         int64_t first_key, int64_t end_key)
{
    int64_t end = NB_MIN((first_key / TILE_KEYS + 1) * TILE_KEYS, end_key);
    return (nb_scores){
        .values = w->p.data,
        .key_count = end - first_key,
        .column_count = block->count,
        .first_key = (int32_t)first_key,
        .scale = job->scale,
        .oldest = block->oldest,
        .newest = block->newest,
        .all_seen = first_key >= block->oldest[block->count - 1] && end - 1 <= block->newest[0],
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

/* w->sums_t += keys^T weights, for a tile of k or v and one of scores, whose words go in `room`. */
static void add_weighted_keys(const attention_job *job, const workspace *w,
                              const query_block *block, nb_tensor keys, nb_tensor weights,
                              nb_tensor room)
{
    nb_tensor key_words = nb_words_of(job->routines, w->key_words, keys);
    multiply(job, in_use(w->sums_t, keys.cols, block), ADD, nb_left_transposed(key_words),
             nb_words_of(job->routines, room, weights), keys.rows);
}

/* -- Forward -- */

static void forward_block(const sequence *seq, const workspace *w, int64_t first_query)
{
    const attention_job *job = seq->job;
    int64_t d = job->attention->head_size;
    query_block block = query_block_at(seq, first_query);
    load_queries(job, w->q, w->q_t, job->q, &block);
    clear(w->sums_t);
    float maxima[COLUMNS], sums[COLUMNS] = {0};
    for (int c = 0; c < COLUMNS; c++)
        maxima[c] = -FLT_MAX; /* finite, so that a tile of which a query sees nothing adds zero */
    for (int64_t c = 0; job->attention->sinks.format && c < block.count; c++) {
        /* A sink is a first score that has no value. The backward pass finds it in log_sums. */
        nb_weight_decode(&maxima[c], &job->attention->sinks, block.heads[c], 1);
        sums[c] = 1;
    }

    for (int64_t key = first_key_of(job, &block), end = end_key_of(&block); key < end;) {
        nb_scores scores = tile_at(job, w, &block, key, end);
        int64_t count = scores.key_count;
        nb_tensor k = keys_in(seq, job->k, key, count), v = keys_in(seq, job->v, key, count);
        nb_tensor p = in_use(w->p, count, &block);
        multiply(job, p, OVERWRITE, nb_left_of(k), w->q_t, d);
        job->routines->softmax_step(&scores, maxima, sums, w->sums_t.data, d);
        add_weighted_keys(job, w, &block, v, p, p);
        key += count;
    }

    for (int64_t c = 0; c < block.count; c++) {
        nb_row(job->log_sums, block.rows[c])[block.heads[c]] = maxima[c] + logf(sums[c]);
        sums[c] = 1 / sums[c];
    }
    store_queries(job, job->o, w, sums, &block);
}

/* -- Backward -- */

typedef enum { WANT_DQ = 1, WANT_DK_DV = 2 } gradient_set;

/* What the block's queries and the keys in [first_key, end_key) give each other: dq is stored, and
 * dk and dv are added to. */
static void backward_block(const sequence *seq, const workspace *w, const query_block *block,
                           int64_t first_key, int64_t end_key, gradient_set wanted)
{
    const attention_job *job = seq->job;
    const nb_routines *routines = job->routines;
    int64_t d = job->attention->head_size;
    load_queries(job, w->q, w->q_t, job->q, block);
    load_queries(job, w->d_o, w->d_o_t, job->d_o, block);
    clear(w->sums_t);
    prefetch_queries(job, job->o, block);
    float log_sums[COLUMNS] = {0}, mean_dp[COLUMNS] = {0}, *o = w->key_words.data;
    for (int64_t c = 0; c < block->count; c++) {
        log_sums[c] = nb_row(job->log_sums, block->rows[c])[block->heads[c]];
        nb_load_row(routines, o, query_in(job, job->o, block, c), 0);
        mean_dp[c] = routines->dot(nb_row(w->d_o, c), o, d);
    }
    nb_tensor q = nb_words_of(routines, w->q, nb_tensor_rows(w->q, 0, block->count));
    nb_tensor d_o = nb_words_of(routines, w->d_o, nb_tensor_rows(w->d_o, 0, block->count));

    for (int64_t key = first_key; key < end_key;) {
        nb_scores scores = tile_at(job, w, block, key, end_key);
        int64_t count = scores.key_count;
        nb_tensor k = keys_in(seq, job->k, key, count), v = keys_in(seq, job->v, key, count);
        nb_tensor p = in_use(w->p, count, block), dp = in_use(w->dp, count, block);
        multiply(job, p, OVERWRITE, nb_left_of(k), w->q_t, d);
        multiply(job, dp, OVERWRITE, nb_left_of(v), w->d_o_t, d);
        routines->softmax_backward(&scores, dp.data, log_sums, mean_dp);
        if (wanted & WANT_DQ)
            add_weighted_keys(job, w, block, k, dp, w->dp_words);
        if (wanted & WANT_DK_DV) {
            multiply(job, keys_in(seq, job->dk_sums, key, count), ADD,
                     nb_left_of(nb_narrow_in_place(routines, dp)), q, block->count);
            multiply(job, keys_in(seq, job->dv_sums, key, count), ADD,
                     nb_left_of(nb_narrow_in_place(routines, p)), d_o, block->count);
        }
        key += count;
    }
    if (wanted & WANT_DQ)
        store_queries(job, job->dq, w, NULL, block);
}

/* Computes dk and dv of the keys in [first_key, end_key). If those are all, it can give dq too. */
static void backward_keys(const sequence *seq, const workspace *w, int64_t first_key,
                          int64_t end_key, gradient_set wanted)
{
    const attention_job *job = seq->job;
    nb_tensor dk = keys_in(seq, job->dk_sums, 0, end_key),
              dv = keys_in(seq, job->dv_sums, 0, end_key);
    for (int64_t n = first_key; n < end_key; n++) {
        memset(nb_row(dk, n), 0, (size_t)dk.cols * sizeof(float));
        memset(nb_row(dv, n), 0, (size_t)dv.cols * sizeof(float));
    }
    int64_t query = first_key * job->group_size / COLUMNS * COLUMNS;
    for (; query < seq->length * job->group_size; query += COLUMNS) {
        query_block block = query_block_at(seq, query);
        if (first_key_of(job, &block) >= end_key)
            break;
        backward_block(seq, w, &block, NB_MAX(first_key_of(job, &block), first_key),
                       NB_MIN(end_key_of(&block), end_key), wanted);
    }
    for (int64_t n = first_key; n < end_key; n++) {
        nb_store_row(job->routines, keys_in(seq, job->dk, n, 1), 0, nb_row(dk, n));
        nb_store_row(job->routines, keys_in(seq, job->dv, n, 1), 0, nb_row(dv, n));
    }
}

/* -- Tasks -- */

static int64_t example_count(const attention_job *job)
{
    return job->attention->forest.limbs.rows;
}

static int64_t start_of(const attention_job *job, int64_t index)
{
    nb_limb limb = nb_limb_at(&job->attention->forest, NB_MIN(index, example_count(job) - 1));
    return limb.first_row + (index == example_count(job) ? limb.row_count : 0);
}

static sequence sequence_at(const attention_job *job, int64_t example, int64_t kv_head)
{
    int64_t start = start_of(job, example);
    return (sequence){job, start, start_of(job, example + 1) - start, kv_head};
}

/* Each example is cut into pieces of `size` items, of which a token has `per_token`. Giving every
 * example one number to spare lets a piece be found from its number with no table. */
typedef struct {
    int64_t per_token, size;
} piece_size;

static int64_t first_piece(const attention_job *job, piece_size pieces, int64_t example)
{
    return start_of(job, example) * pieces.per_token / pieces.size + example;
}

static int64_t task_count(const attention_job *job, piece_size pieces)
{
    return first_piece(job, pieces, example_count(job)) * job->attention->kv_head_count;
}

/* Finds a task's sequence and first item. Returns false for a spare number. */
static bool find_piece(sequence *seq, int64_t *first_item, const attention_job *job,
                       piece_size pieces, int64_t task)
{
    int64_t per_head = first_piece(job, pieces, example_count(job)), piece = task % per_head;
    int64_t low = 0, high = example_count(job);
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        if (first_piece(job, pieces, middle) <= piece)
            low = middle;
        else
            high = middle;
    }
    *seq = sequence_at(job, low, task / per_head);
    *first_item = (piece - first_piece(job, pieces, low)) * pieces.size;
    return *first_item < seq->length * pieces.per_token;
}

static piece_size query_pieces(const attention_job *job)
{
    return (piece_size){job->group_size, COLUMNS};
}

static const piece_size key_pieces = {1, TASK_KEYS};

/* Late queries see the most keys, so they go first and the short tasks even out the end. */
static bool find_queries(sequence *seq, int64_t *first_query, const attention_job *job,
                         int64_t index)
{
    piece_size pieces = query_pieces(job);
    return find_piece(seq, first_query, job, pieces, task_count(job, pieces) - 1 - index);
}

static void forward_task(void *context, int64_t index, int thread)
{
    workspace w = workspace_of(context, thread);
    sequence seq;
    int64_t first_query;
    if (find_queries(&seq, &first_query, context, index))
        forward_block(&seq, &w, first_query);
}

static void whole_backward_task(void *context, int64_t index, int thread)
{
    const attention_job *job = context;
    workspace w = workspace_of(job, thread);
    sequence seq = sequence_at(job, index / job->attention->kv_head_count,
                               index % job->attention->kv_head_count);
    backward_keys(&seq, &w, 0, seq.length, WANT_DQ | WANT_DK_DV);
}

static void split_backward_task(void *context, int64_t index, int thread)
{
    const attention_job *job = context;
    workspace w = workspace_of(job, thread);
    int64_t key_tasks = task_count(job, key_pieces), first;
    sequence seq;
    if (index < key_tasks) {
        if (find_piece(&seq, &first, job, key_pieces, index))
            backward_keys(&seq, &w, first, NB_MIN(first + TASK_KEYS, seq.length), WANT_DK_DV);
    } else if (find_queries(&seq, &first, job, index - key_tasks)) {
        query_block block = query_block_at(&seq, first);
        backward_block(&seq, &w, &block, first_key_of(job, &block), end_key_of(&block), WANT_DQ);
    }
}

/* A task for each sequence makes five products a tile. Separate tasks for dq and for dk and dv make
 * seven, but are small enough to keep any number of threads busy. Both add the same tiles in the
 * same order, so the choice changes no bit. */
static bool splitting_is_faster(const attention_job *job)
{
    double total = 0, largest = 1;
    for (int64_t example = 0; example < example_count(job); example++) {
        double length = (double)sequence_at(job, example, 0).length;
        total += length * length * job->attention->kv_head_count;
        largest = NB_MAX(largest, length * length);
    }
    double share = total / job->stream->device->thread_count;
    return 7 * share < 5 * ceil(share / largest) * largest;
}

static attention_job job_for(const nb_stream *s, nb_tensor o, nb_tensor log_sums, nb_tensor q,
                             nb_tensor k, nb_tensor v, const nb_attention *attention)
{
    NB_ASSERT(attention->head_size <= s->limits.head_size);
    NB_ASSERT(TILE_KEYS % nb_routines_of(s)->blocking.step_depth == 0);
    return (attention_job){.stream = s,
                           .routines = nb_routines_of(s),
                           .attention = attention,
                           .group_size = attention->head_count / attention->kv_head_count,
                           .scale = attention->softmax_scale,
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
    nb_parallel_for(s->device->thread_count, task_count(&job, query_pieces(&job)), forward_task,
                    &job);
}

void nb_cpu_attention_backward(nb_stream *s, nb_tensor dq, nb_tensor dk, nb_tensor dv,
                               nb_tensor d_o, nb_tensor o, nb_tensor log_sums, nb_tensor q,
                               nb_tensor k, nb_tensor v, const nb_attention *attention)
{
    attention_job job = job_for(s, o, log_sums, q, k, v, attention);
    job.dq = dq, job.dk = dk, job.dv = dv, job.d_o = d_o;
    job.dk_sums = dk, job.dv_sums = dv;
    if (dk.dtype != NB_F32) {
        int64_t stride = key_sum_stride(attention->kv_head_count, attention->head_size);
        nb_tensor both = {nb_shared_scratch(s, dk.rows * stride), NB_F32, dk.rows, 2 * dk.cols,
                          stride};
        job.dk_sums = nb_tensor_cols(both, 0, dk.cols);
        job.dv_sums = nb_tensor_cols(both, dk.cols, dv.cols);
    }
    int threads = s->device->thread_count;
    if (splitting_is_faster(&job))
        nb_parallel_for(threads,
                        task_count(&job, key_pieces) + task_count(&job, query_pieces(&job)),
                        split_backward_task, &job);
    else
        nb_parallel_for(threads, example_count(&job) * attention->kv_head_count,
                        whole_backward_task, &job);
}
