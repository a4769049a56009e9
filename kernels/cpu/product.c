#include "kernels/cpu/product.h"

#include "base/parallel.h"

enum {
    /* Slices and blocks start at multiples of this, and so on whole NF4 blocks and panels. */
    GRAIN = NB_NF4_BLOCK_VALUES,
    /* Room in the packing buffer for LoRA's terms to join the last slice of the base weight, and so
     * be added while the sums are still in registers. It bears on the bits. */
    SPARE_WORDS = 64,
    SKINNY_WORDS = 64,
    /* Each block packs its own columns, so one with few strips spends much of its time packing. */
    MIN_BLOCK_STRIPS = 16,
    MAX_BLOCK_ROWS = 1024,
    BLOCKS_PER_THREAD = 2,
    /* The last block of each thread is cut into this many tasks, so that all finish together. */
    TAIL_PIECES = 8,
    MIN_PIECE_STRIPS = 8,
};

/* The part of the output that one task owns. */
typedef struct {
    const nb_routines *routines;
    const nb_product *product;
    int64_t first_row, rows, first_col, cols;
    const float *bias;     /* [cols], or NULL */
    nb_tensor out, addend; /* its part of each */
    nb_tensor sums;        /* fp32: `out`, or else scratch memory of that shape */
} block;

/* Part of a term's depth, and its packed right operand. */
typedef struct {
    const nb_term *term;
    int64_t depth, first_word, word_count;
    const float *panels;
} slice;

/* -- One block -- */

static bool starts_the_sum(const block *b, const slice *part)
{
    return part->term == b->product->terms && part->first_word == 0;
}

/* A slice's factors for the block's rows from `row` on. */
static nb_factors factors_of(const block *b, const slice *part, int64_t row)
{
    int64_t panel_cols = b->routines->blocking.panel_cols;
    nb_left left = part->term->left;
    left.data += (b->first_row + row) * left.row_bytes + part->first_word * left.word_bytes;
    return (nb_factors){part->depth, left, part->panels, panel_cols, panel_cols * part->word_count};
}

static bool is_masked(const slice *part)
{
    return part->term->mask.token_keys != NULL;
}

/* c = addend + the slices' products, for c.rows of the block. */
static void multiply_slices(const block *b, const slice *parts, int count, int64_t row, nb_tensor c,
                            nb_tensor addend)
{
    nb_factors terms[NB_MAX_TERMS];
    for (int i = 0; i < count; i++)
        terms[i] = factors_of(b, &parts[i], row);
    b->routines->multiply(&(nb_block){.c = c,
                                      .addend = addend,
                                      .bias = starts_the_sum(b, parts) ? b->bias : NULL,
                                      .terms = terms,
                                      .term_count = count});
}

static void add_masked_slice(const block *b, const slice *part, int64_t row, nb_tensor sums)
{
    _Alignas(64) float values[NB_MAX_TILE_ROWS * NB_MAX_BLOCK_COLS];
    nb_tensor unmasked = {values, NB_F32, sums.rows, b->cols, NB_ROUND_UP(b->cols, NB_MAX_LANES)};
    multiply_slices(b, part, 1, row, unmasked, (nb_tensor){0});
    for (int64_t i = 0; i < sums.rows; i++)
        b->routines->add_masked(nb_row(sums, i), nb_row(unmasked, i), b->cols, &part->term->mask,
                                b->first_row + row + i, b->first_col);
}

/* Adds a group of slices to some rows of the block. Those between two masks are summed in
 * the micro-kernel's registers. */
static void multiply_rows(const block *b, const slice *group, int slice_count, bool is_last,
                          int64_t row, int64_t rows)
{
    bool is_first = starts_the_sum(b, group), rounds = is_last && b->out.dtype != NB_F32;
    /* Sums that no other group needs can all use the same few lines of the cache. */
    nb_tensor sums = nb_tensor_rows(b->sums, is_first && rounds ? 0 : row, rows);
    nb_tensor out = nb_tensor_rows(b->out, row, rows), addend = is_first ? b->addend : sums;
    if (is_first && addend.data)
        addend = nb_tensor_rows(addend, row, rows);
    for (int first = 0, end = 1; first < slice_count; first = end++, addend = sums) {
        if (is_masked(&group[first])) {
            add_masked_slice(b, &group[first], row, sums);
            continue;
        }
        while (end < slice_count && !is_masked(&group[end]))
            end++;
        multiply_slices(b, &group[first], end - first, row,
                        is_last && end == slice_count ? out : sums, addend);
    }
    for (int64_t i = 0; rounds && is_masked(&group[slice_count - 1]) && i < rows; i++)
        nb_store_row(b->routines, out, i, nb_row(sums, i));
}

static void multiply_group(const block *b, const slice *group, int slice_count, bool is_last)
{
    NB_ASSERT(slice_count > 0);
    /* Around a mask the sums are stored and loaded again, so it goes a strip at a time. */
    int64_t step = b->rows;
    for (int i = 0; i < slice_count; i++)
        if (is_masked(&group[i]))
            step = b->routines->blocking.tile_rows;
    for (int64_t row = 0; row < b->rows; row += step)
        multiply_rows(b, group, slice_count, is_last, row, NB_MIN(step, b->rows - row));
}

/* The size of each of the fewest even pieces of `total` that are at most `most`, in whole grains.
 */
static int64_t even_piece(int64_t total, int64_t most)
{
    return NB_ROUND_UP(NB_CEIL_DIV(total, NB_CEIL_DIV(total, most)), GRAIN);
}

/* Packs a slice, and any first slices of later terms that fit beside it, and multiplies by them. */
static void multiply_block(const block *b, float *buffer)
{
    const nb_blocking *blocking = &b->routines->blocking;
    bool in_first_level = b->product->skinny && !b->product->terms[0].right.transposed;
    int64_t most_words = in_first_level ? SKINNY_WORDS : blocking->slice_words;
    int64_t word_depth = nb_word_depth(b->routines);
    int64_t padded_cols = NB_ROUND_UP(b->cols, blocking->panel_cols), packed_words = 0;
    slice group[NB_MAX_TERMS];
    int slice_count = 0;
    for (int t = 0; t < b->product->term_count; t++) {
        const nb_term *term = &b->product->terms[t];
        int64_t step = even_piece(term->depth, most_words * word_depth);
        for (int64_t k = 0; k < term->depth; k += step) {
            int64_t depth = NB_MIN(step, term->depth - k), words = NB_CEIL_DIV(depth, word_depth);
            if (k > 0 || packed_words + words > most_words + SPARE_WORDS) {
                multiply_group(b, group, slice_count, false);
                packed_words = slice_count = 0;
            }
            float *panels = buffer + packed_words * padded_cols;
            b->routines->pack(panels, &term->right, k, depth, b->first_col, b->cols);
            group[slice_count++] = (slice){term, depth, k / word_depth, words, panels};
            packed_words += words;
        }
    }
    multiply_group(b, group, slice_count, true);
}

static int64_t packing_floats(const nb_blocking *blocking)
{
    return (blocking->slice_words + SPARE_WORDS) * blocking->block_cols;
}

static nb_tensor part_of(nb_tensor t, const block *b)
{
    return t.data ? nb_tensor_cols(nb_tensor_rows(t, b->first_row, b->rows), b->first_col, b->cols)
                  : t;
}

static void compute_block(block b, float *scratch)
{
    float bias[NB_MAX_BLOCK_COLS];
    if (b.product->bias) {
        memset(bias, 0, sizeof bias);
        b.routines->decode(bias, b.product->bias,
                           b.product->bias_row * b.product->bias->cols + b.first_col, b.cols);
        b.bias = bias;
    }
    b.addend = part_of(b.product->addend, &b);
    b.sums = b.out = part_of(b.product->out, &b);
    if (b.out.dtype != NB_F32)
        b.sums = (nb_tensor){scratch + packing_floats(&b.routines->blocking), NB_F32, b.rows,
                             b.cols, b.routines->blocking.block_cols};
    multiply_block(&b, scratch);
    for (int64_t row = 0; b.product->skinny && b.product->scale != 1 && row < b.rows; row++)
        b.routines->scale(nb_row(b.out, row), nb_row(b.out, row), b.product->scale, b.cols);

    nb_tensor copy = b.product->out_transposed;
    if (copy.data)
        b.routines->transpose(nb_row(copy, b.first_col) + b.first_row, copy.stride, b.out.data,
                              b.out.stride, b.rows, b.cols);
}

/* -- Tasks -- */

/* How one product's output is cut into blocks. */
typedef struct {
    int64_t block_rows, block_cols;
    int64_t col_block_count, block_count;
} grid;

typedef struct {
    const nb_stream *stream;
    const nb_product *products;
    grid grids[NB_MAX_PRODUCTS];
    int64_t whole_count; /* blocks that are one task each; those after them are cut into pieces */
} product_job;

static block block_at(const product_job *job, int64_t index)
{
    const nb_product *product = job->products;
    const grid *g = job->grids;
    for (; index >= g->block_count; g++, product++)
        index -= g->block_count;
    block b = {.routines = nb_routines_of(job->stream), .product = product};
    b.first_row = index / g->col_block_count * g->block_rows;
    b.first_col = index % g->col_block_count * g->block_cols;
    b.rows = NB_MIN(g->block_rows, product->out.rows - b.first_row);
    b.cols = NB_MIN(g->block_cols, product->out.cols - b.first_col);
    return b;
}

/* Each piece of rows would pack the same weights again, which few rows cannot repay. Only
 * transposed operands can be packed from any panel on. */
static bool is_cut_by_columns(const block *b)
{
    bool is_so = b->rows < 2 * b->routines->blocking.tile_rows * MIN_PIECE_STRIPS;
    for (int t = 0; t < b->product->term_count; t++)
        is_so &= b->product->terms[t].right.transposed;
    return is_so;
}

/* A small block has fewer pieces, and the others are empty. */
static block piece_of(block b, int64_t piece)
{
    const nb_blocking *blocking = &b.routines->blocking;
    if (is_cut_by_columns(&b)) {
        /* A lone row takes several panels at once. */
        int64_t cols = NB_ROUND_UP(NB_CEIL_DIV(b.cols, TAIL_PIECES),
                                   b.rows == 1 ? GRAIN : 2 * blocking->panel_cols);
        b.first_col += piece * cols;
        b.cols = NB_MIN(cols, b.cols - piece * cols);
        return b;
    }
    int64_t rows =
        NB_MAX(NB_CEIL_DIV(b.rows, TAIL_PIECES * blocking->tile_rows), MIN_PIECE_STRIPS) *
        blocking->tile_rows;
    b.first_row += piece * rows;
    b.rows = NB_MIN(rows, b.rows - piece * rows);
    return b;
}

static void run_task(void *context, int64_t index, int thread)
{
    const product_job *job = context;
    int64_t piece = index - job->whole_count;
    block b = piece < 0 ? block_at(job, index)
                        : piece_of(block_at(job, job->whole_count + piece / TAIL_PIECES),
                                   piece % TAIL_PIECES);
    if (b.rows > 0 && b.cols > 0)
        compute_block(b, nb_thread_scratch(job->stream, thread));
}

static int64_t total_depth(const nb_product *product)
{
    int64_t depth = product->terms[0].depth;
    for (int t = 1; t < product->term_count; t++)
        depth += product->terms[t].depth;
    return depth;
}

/* Blocks of about most_outputs or fewer: first by cutting rows, and then columns. */
static grid cut_into_blocks(nb_tensor out, const nb_blocking *blocking, int64_t most_outputs)
{
    int64_t most_rows =
        NB_MIN(NB_MAX(most_outputs / blocking->block_cols, MIN_BLOCK_STRIPS * blocking->tile_rows),
               MAX_BLOCK_ROWS);
    int64_t row_block_count = NB_CEIL_DIV(out.rows, most_rows);
    int64_t rows = NB_CEIL_DIV(out.rows, row_block_count);
    int64_t most_cols = NB_MIN(NB_ROUND_UP(most_outputs / rows + 1, GRAIN), blocking->block_cols);

    grid g = {.block_rows = NB_ROUND_UP(rows, blocking->tile_rows),
              .block_cols = even_piece(out.cols, most_cols)};
    g.col_block_count = NB_CEIL_DIV(out.cols, g.block_cols);
    g.block_count = g.col_block_count * NB_CEIL_DIV(out.rows, g.block_rows);
    return g;
}

void nb_multiply(const nb_stream *s, const nb_product *products, int count)
{
    NB_ASSERT(count <= NB_MAX_PRODUCTS);
    int64_t threads = s->device->thread_count, work = 0, block_count = 0;
    for (int p = 0; p < count; p++)
        work += products[p].out.rows * products[p].out.cols * total_depth(&products[p]);
    if (work == 0)
        return;

    product_job job = {.stream = s, .products = products};
    int64_t block_work = work / (threads * BLOCKS_PER_THREAD);
    for (int p = 0; p < count; p++) {
        job.grids[p] = cut_into_blocks(products[p].out, &nb_routines_of(s)->blocking,
                                       block_work / total_depth(&products[p]));
        block_count += job.grids[p].block_count;
    }
    int64_t tail_count = threads > 1 ? NB_MIN(threads, block_count) : 0;
    job.whole_count = block_count - tail_count;
    nb_parallel_for((int)threads, job.whole_count + tail_count * TAIL_PIECES, run_task, &job);
}

nb_scratch_need nb_product_need(const nb_routines *routines)
{
    const nb_blocking *blocking = &routines->blocking;
    NB_ASSERT(blocking->tile_rows <= NB_MAX_TILE_ROWS && blocking->block_cols <= NB_MAX_BLOCK_COLS);
    NB_ASSERT(blocking->slice_words + SPARE_WORDS <= NB_MAX_BLOCK_WORDS);
    int64_t sum_rows =
        routines->dtype == NB_F32 ? 0 : NB_ROUND_UP(MAX_BLOCK_ROWS, blocking->tile_rows);
    return (nb_scratch_need){.per_thread =
                                 packing_floats(blocking) + sum_rows * blocking->block_cols};
}
