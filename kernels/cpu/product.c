#include "kernels/cpu/product.h"

#include "base/parallel.h"

enum {
    /* Room in the packing buffer for LoRA's terms to join the last slice of the base weight, and so
     * be added while the output is still in the first-level cache. */
    SPARE_DEPTH = 64,
    MAX_GROUP_SLICES = 1 + NB_MAX_TERMS,
    MAX_TILE_ROWS = 8,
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
    _Alignas(64) float unmasked[MAX_TILE_ROWS * NB_MAX_BLOCK_COLS];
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

/* The size of the fewest even pieces of `total` that are at most `most`, a multiple of `unit`. */
static int64_t even_piece(int64_t total, int64_t most, int64_t unit)
{
    return NB_ROUND_UP(NB_CEIL_DIV(total, NB_CEIL_DIV(total, most)), unit);
}

static nb_blocking blocking_for(const nb_routines *routines, const nb_product *product)
{
    nb_blocking blocking = routines->blocking;
    if (product->skinny) {
        bool transposed = product->terms[0].right.transposed;
        blocking.slice_depth = transposed ? 128 : 32;
        blocking.block_cols = transposed ? 64 : 512;
    }
    return blocking;
}

/* Packs as many slices as fit in the buffer, multiplies by them, and goes on with the next. */
static void multiply_block(const block *b, float *buffer)
{
    nb_blocking blocking = blocking_for(b->routines, b->product);
    int64_t padded_cols = NB_ROUND_UP(b->cols, blocking.panel_cols), packed_depth = 0;
    slice group[MAX_GROUP_SLICES];
    int slice_count = 0;
    for (int t = 0; t < b->product->term_count; t++) {
        const nb_term *term = &b->product->terms[t];
        int64_t step = even_piece(term->depth, blocking.slice_depth,
                                  NB_MIN(blocking.slice_depth, NB_NF4_BLOCK_VALUES));
        for (int64_t k = 0; k < term->depth; k += step) {
            int64_t depth = NB_MIN(step, term->depth - k);
            if (k > 0 || packed_depth + depth > blocking.slice_depth + SPARE_DEPTH) {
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
} product_job;

static void run_block(void *context, int64_t index, int thread)
{
    const product_job *job = context;
    const nb_product *product = job->products;
    const grid *g = job->grids;
    for (; index >= g->block_count; g++, product++)
        index -= g->block_count;

    block b = {.routines = nb_routines_of(job->stream), .product = product};
    b.first_row = index / g->col_block_count * g->block_rows;
    b.first_col = index % g->col_block_count * g->block_cols;
    b.rows = NB_MIN(g->block_rows, product->out.rows - b.first_row);
    b.cols = NB_MIN(g->block_cols, product->out.cols - b.first_col);

    float bias[NB_MAX_BLOCK_COLS + NB_MAX_LANES];
    if (product->bias) {
        b.routines->decode(bias, product->bias, b.first_col, b.cols);
        memset(bias + b.cols, 0, NB_MAX_LANES * sizeof *bias);
        b.bias = bias;
    }
    multiply_block(&b, nb_thread_scratch(job->stream, thread));

    nb_tensor out = product->out, copy = product->out_transposed;
    if (copy.data)
        b.routines->transpose(nb_row(copy, b.first_col) + b.first_row, copy.stride,
                              nb_row(out, b.first_row) + b.first_col, out.stride, b.rows, b.cols);
}

static int64_t total_depth(const nb_product *product)
{
    int64_t depth = 0;
    for (int t = 0; t < product->term_count; t++)
        depth += product->terms[t].depth;
    return depth;
}

/* Blocks of at most `most_outputs` if that can be had. Each block packs its own columns, so
 * splitting rows repeats work, and splitting columns makes the left operand's loads count for more.
 */
static grid cut_into_blocks(const nb_product *product, nb_blocking blocking, int64_t most_outputs)
{
    int64_t rows = product->out.rows, cols = product->out.cols;
    grid g = {.block_cols = even_piece(cols, blocking.block_cols, blocking.panel_cols)};
    int64_t most_rows = NB_MIN(NB_MAX(most_outputs / g.block_cols, 96), 1024);
    int64_t row_blocks = 1;
    while (NB_CEIL_DIV(rows, row_blocks) > most_rows)
        row_blocks *= 2;
    g.block_rows = NB_ROUND_UP(NB_CEIL_DIV(rows, row_blocks), blocking.tile_rows);
    int64_t most_cols = most_outputs / NB_CEIL_DIV(rows, row_blocks);
    if (most_cols < g.block_cols)
        g.block_cols =
            even_piece(cols, NB_ROUND_UP(most_cols + 1, blocking.panel_cols), blocking.panel_cols);
    g.col_block_count = NB_CEIL_DIV(cols, g.block_cols);
    g.block_count = g.col_block_count * NB_CEIL_DIV(rows, g.block_rows);
    return g;
}

void nb_multiply(const nb_stream *s, const nb_product *products, int count)
{
    NB_ASSERT(count <= NB_MAX_PRODUCTS);
    int64_t threads = s->device->thread_count, work = 0, task_count = 0;
    for (int p = 0; p < count; p++)
        work += products[p].out.rows * products[p].out.cols * total_depth(&products[p]);
    int64_t task_work = threads == 1 ? work : work / (threads * 4);

    product_job job = {.stream = s, .products = products};
    for (int p = 0; p < count; p++) {
        const nb_product *product = &products[p];
        job.grids[p] = cut_into_blocks(product, blocking_for(nb_routines_of(s), product),
                                       task_work / total_depth(product));
        task_count += job.grids[p].block_count;
    }
    nb_parallel_for((int)threads, task_count, run_block, &job);
}

nb_scratch_need nb_product_need(const nb_routines *routines)
{
    (void)routines;
    return (nb_scratch_need){.per_thread = 1 << 19};
}
