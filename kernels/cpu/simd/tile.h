/* The micro-kernel: a tile of TILE_ROWS x TILE_VECTORS sums that stays in registers. */
#pragma once

#include "kernels/cpu/simd/finish.h"

#ifdef HAS_BF16_DOT
enum { DOT_IS_NATIVE = true };
#else
enum { DOT_IS_NATIVE = false };
#endif

enum {
    PANEL_COLS = TILE_VECTORS * LANES,
    /* With only 16 registers, a whole tile leaves none for taking words apart. */
    BF16_TILE_ROWS = TILE_VECTORS == 2 ? 4 : TILE_ROWS,
    /* Independent sums that keep the multipliers busy, although each waits for its last step. */
    BUSY_CHAINS = 8,
    PANEL_LEAD_BYTES = 16 * PANEL_COLS * FLOAT_BYTES,
};
_Static_assert(TILE_ROWS == 6 && TILE_VECTORS <= 4, "multiply() lists the tile shapes");

/* In the functions that take them, `dtype`, `rows` and `vectors` are constants once they are
 * inlined. The loops over them then unroll, and the tile becomes registers. */
typedef vec tile[TILE_ROWS][TILE_VECTORS];

/* Asks for a tile's part of c or the addend, whose dtype is given again. */
INLINE void prefetch_tile(const nb_tensor *t, nb_dtype dtype, int64_t row, int64_t col, int rows,
                          int vectors, bool is_output)
{
    const int64_t size = (int64_t)nb_dtype_size(dtype), row_bytes = t->stride * size;
    const char *first = (const char *)t->data + row * row_bytes + col * size;
    UNROLLED
    for (int i = 0; i < rows; i++)
        for (int64_t at = 0; at < size * vectors * LANES; at += LINE_BYTES)
            if (is_output)
                prefetch_to_write(first, i * row_bytes + at);
            else
                prefetch_near(first, i * row_bytes + at);
}

/* Sets the sums to the bias, and asks for the memory that finish_tile will need. */
INLINE void start_tile(tile sums, const nb_block *block, int64_t row, int64_t col, nb_dtype dtype,
                       int rows, int vectors)
{
    UNROLLED
    for (int64_t j = 0; j < vectors; j++) {
        vec bias = block->bias ? load(block->bias + col + j * LANES) : splat(0);
        UNROLLED
        for (int i = 0; i < rows; i++)
            sums[i][j] = bias;
    }
    const nb_tensor *c = &block->c, *addend = &block->addend;
    prefetch_tile(c, dtype == NB_F32 ? NB_F32 : c->dtype, row, col, rows, vectors, true);
    if (addend->data && addend->data != c->data)
        prefetch_tile(addend, dtype == NB_F32 ? NB_F32 : addend->dtype, row, col, rows, vectors,
                      false);
}

/* What a step multiplies: each word as it is, or one of its two bf16 values. */
typedef enum { FLOATS, PAIRS, UPPER_HALVES, LOWER_HALVES } factors;

INLINE vec pick(vec words, factors which)
{
    if (which == UPPER_HALVES)
        return (vec)((uvec)words & UPPER_HALF);
    return which == LOWER_HALVES ? (vec)((uvec)words << 16) : words;
}

INLINE vec multiply_factors(vec a, vec b, vec c, factors which)
{
#ifdef HAS_BF16_DOT
    if (which == PAIRS)
        return dot_pairs(a, b, c);
#endif
    (void)which;
    return multiply_add(a, b, c);
}

/* A column of a's words, of which only the first `size` bytes exist, and a row of b's. */
typedef struct {
    const char *a;
    int64_t row_bytes;
    size_t size;
    const float *b;
} step;

INLINE step first_step(const nb_factors *term, int64_t row, int64_t col)
{
    return (step){term->a.data + row * term->a.row_bytes, term->a.row_bytes, FLOAT_BYTES,
                  term->b + col / PANEL_COLS * term->panel_stride};
}

INLINE void add_outer_product(tile sums, step at, factors which, int rows, int vectors)
{
    vec b_row[TILE_VECTORS];
    UNROLLED
    for (int64_t j = 0; j < vectors; j++)
        b_row[j] = pick(load(at.b + j * LANES), which);
    UNROLLED
    for (int i = 0; i < rows; i++) {
        float word = 0;
        memcpy(&word, at.a + i * at.row_bytes, at.size);
        vec a_value = pick(splat(word), which);
        UNROLLED
        for (int j = 0; j < vectors; j++)
            sums[i][j] = multiply_factors(a_value, b_row[j], sums[i][j], which);
    }
}

INLINE void add_step(tile sums, step at, nb_dtype dtype, int rows, int vectors)
{
    if (dtype == NB_F32 || DOT_IS_NATIVE) {
        add_outer_product(sums, at, dtype == NB_F32 ? FLOATS : PAIRS, rows, vectors);
        return;
    }
    /* The twin of dot_pairs, in the order that Intel defines for VDPBF16PS. The barrier
     * makes the compiler load the words again, where keeping them would push sums out to memory. */
    add_outer_product(sums, at, UPPER_HALVES, rows, vectors);
    __asm__ volatile("" ::: "memory");
    add_outer_product(sums, at, LOWER_HALVES, rows, vectors);
}

/* Where each vector is a whole cache line, the steps take b faster than the processor foresees. */
INLINE void prefetch_panel(const float *b, int vectors)
{
    if ((int)LANES < (int)LINE_FLOATS)
        return;
    UNROLLED
    for (int64_t j = 0; j < vectors; j++)
        prefetch_near(b, PANEL_LEAD_BYTES + j * LINE_BYTES);
}

/* For when c or the addend is bf16. */
INLINE void finish_tile_in_memory(tile sums, const nb_block *block, int64_t row, int64_t col,
                                  int rows, int vectors)
{
    _Alignas(vec) float stored[TILE_ROWS * PANEL_COLS];
    UNROLLED
    for (int64_t i = 0; i < rows; i++) {
        UNROLLED
        for (int64_t j = 0; j < vectors; j++)
            store(stored + i * PANEL_COLS + j * LANES, sums[i][j]);
    }
    finish_sums(tile_of(block->c, row, col, rows, PANEL_COLS),
                tile_of(block->addend, row, col, rows, PANEL_COLS), NULL, stored, PANEL_COLS);
}

INLINE void finish_tile(tile sums, const nb_block *block, int64_t row, int64_t col, nb_dtype dtype,
                        int rows, int vectors)
{
    if (dtype != NB_F32 && (block->c.dtype != NB_F32 || block->addend.dtype != NB_F32)) {
        finish_tile_in_memory(sums, block, row, col, rows, vectors);
        return;
    }
    const int64_t c_stride = block->c.stride, addend_stride = block->addend.stride;
    const int64_t last_count = block->c.cols - col - (int64_t)(vectors - 1) * LANES;
    const float *addend = block->addend.data ? nb_tensor_at(block->addend, row, col) : NULL;
    float *c = nb_tensor_at(block->c, row, col);
    UNROLLED
    for (int i = 0; i < rows; i++) {
        UNROLLED
        for (int64_t j = 0; j < vectors; j++) {
            int64_t count = j == vectors - 1 ? last_count : LANES;
            if (addend)
                sums[i][j] += load_up_to(addend + i * addend_stride + j * LANES, count);
            store_up_to(c + i * c_stride + j * LANES, sums[i][j], count);
        }
    }
}

INLINE void add_term(tile sums, const nb_factors *term, int64_t row, int64_t col, nb_dtype dtype,
                     int rows, int vectors)
{
    const int64_t word_bytes = term->a.word_bytes, b_stride = term->b_stride;
    step at = first_step(term, row, col);
    /* a is not packed, so the next strip's rows are fetched while this one's are used. Each tile of
     * the strip asks for a share, since prefetches hold the buffers through which b arrives. */
    const int share = NB_CEIL_DIV(rows * PANEL_COLS, BLOCK_COLS);
    const int64_t first_ahead = rows + col / PANEL_COLS * share % rows;
    for (int64_t left = term->depth >> (dtype == NB_BF16); left > 0; left -= LINE_FLOATS) {
        UNROLLED
        for (int i = 0; i < share; i++)
            prefetch(at.a, (first_ahead + i) * at.row_bytes);
        for (int64_t k = NB_MIN(left, LINE_FLOATS); k > 0;
             k--, at.a += word_bytes, at.b += b_stride) {
            prefetch_panel(at.b, vectors);
            add_step(sums, at, dtype, rows, vectors);
        }
    }
    if (dtype == NB_BF16 && term->depth % 2) {
        at.size = sizeof(uint16_t);
        add_step(sums, at, dtype, rows, vectors);
    }
}

INLINE void multiply_tile(const nb_block *block, int64_t row, int64_t col, nb_dtype dtype, int rows,
                          int vectors)
{
    tile sums;
    start_tile(sums, block, row, col, dtype, rows, vectors);
    for (int t = 0; t < block->term_count; t++)
        add_term(sums, &block->terms[t], row, col, dtype, rows, vectors);
    finish_tile(sums, block, row, col, dtype, rows, vectors);
}

/* How many panels so few rows take at once, each in rows of the tile. */
INLINE int panels_for(int rows)
{
    return BUSY_CHAINS / (rows * TILE_VECTORS);
}

INLINE void add_step_across(tile sums, step at, int64_t panel_stride, nb_dtype dtype, int rows)
{
    UNROLLED
    for (int64_t p = 0; p < panels_for(rows); p++, at.b += panel_stride)
        add_step(sums + p * rows, at, dtype, rows, TILE_VECTORS);
}

INLINE void multiply_across(const nb_block *block, int64_t row, int64_t col, nb_dtype dtype,
                            int rows)
{
    tile sums;
    UNROLLED
    for (int64_t p = 0; p < panels_for(rows); p++)
        start_tile(sums + p * rows, block, row, col + p * PANEL_COLS, dtype, rows, TILE_VECTORS);
    for (const nb_factors *term = block->terms; term < block->terms + block->term_count; term++) {
        step at = first_step(term, row, col);
        for (int64_t left = term->depth >> (dtype == NB_BF16); left > 0; left--) {
            add_step_across(sums, at, term->panel_stride, dtype, rows);
            at.a += term->a.word_bytes, at.b += term->b_stride;
        }
        if (dtype == NB_BF16 && term->depth % 2) {
            at.size = sizeof(uint16_t);
            add_step_across(sums, at, term->panel_stride, dtype, rows);
        }
    }
    UNROLLED
    for (int64_t p = 0; p < panels_for(rows); p++)
        finish_tile(sums + p * rows, block, row, col + p * PANEL_COLS, dtype, rows, TILE_VECTORS);
}

INLINE void multiply_strip(const nb_block *block, int64_t row, nb_dtype dtype, int rows)
{
    const int64_t across_cols = (int64_t)panels_for(rows) * PANEL_COLS;
    int64_t col = 0;
    for (; panels_for(rows) > 1 && col + across_cols <= block->c.cols; col += across_cols)
        multiply_across(block, row, col, dtype, rows);
    for (; col < block->c.cols; col += PANEL_COLS) {
        int64_t vectors = NB_CEIL_DIV(block->c.cols - col, LANES);
        if (vectors >= TILE_VECTORS)
            multiply_tile(block, row, col, dtype, rows, TILE_VECTORS);
        else if (vectors == 1)
            multiply_tile(block, row, col, dtype, rows, 1);
        else if (vectors == 2)
            multiply_tile(block, row, col, dtype, rows, 2);
        else if (TILE_VECTORS > 3)
            multiply_tile(block, row, col, dtype, rows, 3);
    }
}

INLINE void multiply(const nb_block *block, nb_dtype dtype)
{
    const bool takes_six = dtype == NB_F32 || BF16_TILE_ROWS == 6;
    int64_t row = 0;
    /* Eight last rows go as four and four, as a strip of two takes nearly as long as one of four.
     */
    for (; takes_six && block->c.rows - row >= 6 && block->c.rows - row != 8; row += 6)
        multiply_strip(block, row, dtype, 6);
    if (takes_six && block->c.rows - row == 5) {
        multiply_strip(block, row, dtype, 5);
        return;
    }
    for (; block->c.rows - row >= 4; row += 4)
        multiply_strip(block, row, dtype, 4);
    if ((block->c.rows - row) & 2) {
        multiply_strip(block, row, dtype, 2);
        row += 2;
    }
    if (row < block->c.rows)
        multiply_strip(block, row, dtype, 1);
}

static inline void multiply_floats(const nb_block *block)
{
    multiply(block, NB_F32);
}

static inline void multiply_pairs(const nb_block *block)
{
    multiply(block, NB_BF16);
}

/* As many independent chains of multiplications as a tile has, and no loads. */
static inline double burn(void)
{
    enum { CHAINS = TILE_ROWS * TILE_VECTORS, ROUNDS = 1 << 18 };
    volatile float opaque = 0.5F;
    const vec half = splat(opaque);
    vec chains[CHAINS];
    for (int i = 0; i < CHAINS; i++)
        chains[i] = splat((float)i);
    for (int round = 0; round < ROUNDS; round++) {
        UNROLLED
        for (int i = 0; i < CHAINS; i++)
            chains[i] = DOT_IS_NATIVE ? multiply_factors(half, half, chains[i], PAIRS)
                                      : multiply_add(chains[i], half, half);
    }
    for (int i = 0; i < CHAINS; i++)
        opaque += sum_lanes(chains[i]);
    return (DOT_IS_NATIVE ? 4.0 : 2.0) * LANES * CHAINS * ROUNDS;
}
