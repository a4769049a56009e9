#include "kernels/cpu/product.h"

#include "base/parallel.h"

enum {
    /* Slices and blocks start at multiples of this, and so on whole NF4 blocks and panels. */
    GRAIN = NB_NF4_BLOCK_VALUES,
    /* Room in the packing buffer for LoRA's terms to join the last slice of the base weight, and so
     * be added while the output is still in the first-level cache. */
    SPARE_DEPTH = 64,
    SKINNY_DEPTH = 64,
    /* Each block packs its own columns, so one with few rows spends much of its time packing. */
    MIN_BLOCK_ROWS = 96,
    MAX_BLOCK_ROWS = 1024,
    BLOCKS_PER_THREAD = 2,
    /* The last block of each thread is cut into this many tasks, so that all finish together. */
    TAIL_PIECES = 8,
    MIN_PIECE_ROWS = 48,
};

/* The part of the output that one task owns. */
typedef struct {
    const nb_routines *routines;
    const nb_product *product;
    int64_t first_row, rows, first_col, cols;
    const float *bias; /* [cols], or NULL */
} block;

/* Part of a term's depth, and its packed right operand. */
typedef struct {
    const nb_term *term;
    int64_t first_k, depth;
    const float *panels;
} slice;

/* -- One block -- */

/* Adds a slice's product to at most tile_rows of the block. */
static void multiply_strip(const block *b, const slice *part, int64_t row, int64_t rows)
{
    const nb_product *product = b->product;
    const nb_term *term = part->term;
    bool is_first = term == product->terms && part->first_k == 0;
    nb_tensor addend = is_first ? product->addend : product->out;
    nb_left left = term->left;
    left.data += row * left.row_stride + part->first_k * left.depth_stride;
    nb_block strip = {
        .rows = rows,
        .cols = b->cols,
        .depth = part->depth,
        .a = left,
        .b = part->panels,
        .b_stride = b->routines->blocking.panel_cols,
        .panel_stride = b->routines->blocking.panel_cols * part->depth,
        .bias = is_first ? b->bias : NULL,
        .addend = addend.data ? nb_row(addend, row) + b->first_col : NULL,
        .addend_stride = addend.stride,
        .c = nb_row(product->out, row) + b->first_col,
        .c_stride = product->out.stride,
    };
    if (!term->mask.token_keys) {
        b->routines->multiply(&strip);
        return;
    }
    _Alignas(64) float unmasked[NB_MAX_TILE_ROWS * NB_MAX_BLOCK_COLS];
    strip.addend = NULL;
    strip.c = unmasked;
    strip.c_stride = NB_ROUND_UP(b->cols, NB_MAX_LANES);
    b->routines->multiply(&strip);
    for (int64_t i = 0; i < rows; i++)
        b->routines->add_masked(nb_row(product->out, row + i) + b->first_col,
                                unmasked + i * strip.c_stride, b->cols, &term->mask, row + i,
                                b->first_col);
}

static void multiply_group(const block *b, const slice *group, int slice_count)
{
    int64_t end = b->first_row + b->rows, tile_rows = b->routines->blocking.tile_rows;
    for (int64_t row = b->first_row; row < end; row += tile_rows)
        for (int i = 0; i < slice_count; i++)
            multiply_strip(b, &group[i], row, NB_MIN(tile_rows, end - row));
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
    int64_t most_depth = b->product->skinny ? SKINNY_DEPTH : blocking->slice_depth;
    int64_t padded_cols = NB_ROUND_UP(b->cols, blocking->panel_cols), packed_depth = 0;
    slice group[NB_MAX_TERMS];
    int slice_count = 0;
    for (int t = 0; t < b->product->term_count; t++) {
        const nb_term *term = &b->product->terms[t];
        int64_t step = even_piece(term->depth, most_depth);
        for (int64_t k = 0; k < term->depth; k += step) {
            int64_t depth = NB_MIN(step, term->depth - k);
            if (k > 0 || packed_depth + depth > most_depth + SPARE_DEPTH) {
                multiply_group(b, group, slice_count);
                packed_depth = slice_count = 0;
            }
            float *panels = buffer + packed_depth * padded_cols;
            b->routines->pack(panels, &term->right, k, depth, b->first_col, b->cols);
            group[slice_count++] = (slice){term, k, depth, panels};
            packed_depth += depth;
        }
    }
    multiply_group(b, group, slice_count);
}

static void compute_block(block b, float *buffer)
{
    float bias[NB_MAX_BLOCK_COLS];
    if (b.product->bias) {
        memset(bias, 0, sizeof bias);
        b.routines->decode(bias, b.product->bias, b.first_col, b.cols);
        b.bias = bias;
    }
    multiply_block(&b, buffer);

    nb_tensor out = b.product->out, copy = b.product->out_transposed;
    if (copy.data)
        b.routines->transpose(nb_row(copy, b.first_col) + b.first_row, copy.stride,
                              nb_row(out, b.first_row) + b.first_col, out.stride, b.rows, b.cols);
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

/* A small block has fewer pieces, and the others have no rows. */
static block piece_of(block b, int64_t piece)
{
    int64_t rows = NB_MAX(NB_CEIL_DIV(b.rows, TAIL_PIECES), MIN_PIECE_ROWS);
    rows = NB_ROUND_UP(rows, b.routines->blocking.tile_rows);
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
    if (b.rows > 0)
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
        NB_MIN(NB_MAX(most_outputs / blocking->block_cols, MIN_BLOCK_ROWS), MAX_BLOCK_ROWS);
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
    return (nb_scratch_need){.per_thread =
                                 (blocking->slice_depth + SPARE_DEPTH) * blocking->block_cols};
}
