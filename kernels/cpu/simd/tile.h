/* The micro-kernel: a tile of TILE_ROWS x TILE_VECTORS sums that stays in registers. */
#pragma once

#include "kernels/cpu/simd/vector.h"

enum { PANEL_COLS = TILE_VECTORS * LANES };
_Static_assert(TILE_ROWS == 6 && TILE_VECTORS <= 4, "multiply() lists the tile shapes");

/* In each of the next four functions, `rows` and `vectors` are constants once it is inlined. The
 * loops over them then unroll, and the tile becomes registers. */
typedef vec tile[TILE_ROWS][TILE_VECTORS];

/* Sets the sums to the bias, and asks for the memory that finish_tile will need. */
INLINE void start_tile(tile sums, const nb_block *block, int64_t row, int64_t col, int rows,
                       int vectors)
{
    const float *c = block->c + row * block->c_stride + col;
    UNROLLED
    for (int64_t j = 0; j < vectors; j++) {
        vec bias = block->bias ? load(block->bias + col + j * LANES) : splat(0);
        UNROLLED
        for (int i = 0; i < rows; i++) {
            sums[i][j] = bias;
            if (j * LANES % LINE_FLOATS == 0)
                __builtin_prefetch(c + i * block->c_stride + j * LANES, 1);
        }
    }
    if (block->addend && block->addend != block->c)
        for (int64_t i = row; i < row + rows; i++)
            for (int64_t j = 0; j < (int64_t)vectors * LANES; j += LINE_FLOATS)
                __builtin_prefetch(block->addend + i * block->addend_stride + col + j);
}

/* sums += a column of a times a row of b. */
INLINE void add_outer_product(tile sums, const float *a, int64_t row_stride, const float *b,
                              int rows, int vectors)
{
    vec b_row[TILE_VECTORS];
    UNROLLED
    for (int64_t j = 0; j < vectors; j++)
        b_row[j] = load(b + j * LANES);
    UNROLLED
    for (int i = 0; i < rows; i++) {
        vec a_value = splat(a[i * row_stride]);
        UNROLLED
        for (int j = 0; j < vectors; j++)
            sums[i][j] = multiply_add(a_value, b_row[j], sums[i][j]);
    }
}

INLINE void finish_tile(tile sums, const nb_block *block, int64_t row, int64_t col, int rows,
                        int vectors)
{
    const int64_t c_stride = block->c_stride, addend_stride = block->addend_stride;
    const int64_t last_count = block->cols - col - (int64_t)(vectors - 1) * LANES;
    const float *addend = block->addend ? block->addend + row * addend_stride + col : NULL;
    float *c = block->c + row * c_stride + col;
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

INLINE void multiply_tile(const nb_block *block, int64_t row, int64_t col, int rows, int vectors)
{
    const int64_t row_stride = block->a.row_stride, depth_stride = block->a.depth_stride;
    const int64_t b_stride = block->b_stride;
    const float *a = block->a.data + row * row_stride;
    const float *b = block->b + col / PANEL_COLS * block->panel_stride;
    tile sums;
    start_tile(sums, block, row, col, rows, vectors);
    for (int64_t left = block->depth; left > 0; left -= LINE_FLOATS) {
        /* a is not packed, so the next tile's rows are fetched while this one's are used. */
        UNROLLED
        for (int i = 0; i < rows; i++)
            prefetch(a, (TILE_ROWS + i) * row_stride * FLOAT_BYTES);
        for (int64_t k = NB_MIN(left, LINE_FLOATS); k > 0; k--, a += depth_stride, b += b_stride)
            add_outer_product(sums, a, row_stride, b, rows, vectors);
    }
    finish_tile(sums, block, row, col, rows, vectors);
}

INLINE void multiply_strip(const nb_block *block, int64_t row, int rows)
{
    for (int64_t col = 0; col < block->cols; col += PANEL_COLS) {
        int64_t vectors = NB_CEIL_DIV(block->cols - col, LANES);
        if (vectors >= TILE_VECTORS)
            multiply_tile(block, row, col, rows, TILE_VECTORS);
        else if (vectors == 1)
            multiply_tile(block, row, col, rows, 1);
        else if (vectors == 2)
            multiply_tile(block, row, col, rows, 2);
        else if (TILE_VECTORS > 3)
            multiply_tile(block, row, col, rows, 3);
    }
}

static void multiply(const nb_block *block)
{
    int64_t row = 0;
    for (; block->rows - row >= TILE_ROWS; row += TILE_ROWS)
        multiply_strip(block, row, TILE_ROWS);
    if ((block->rows - row) & 4) {
        multiply_strip(block, row, 4);
        row += 4;
    }
    if ((block->rows - row) & 2) {
        multiply_strip(block, row, 2);
        row += 2;
    }
    if (row < block->rows)
        multiply_strip(block, row, 1);
}

/* As many independent chains of multiply-adds as a tile has, and no loads. */
static double burn(void)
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
            chains[i] = multiply_add(chains[i], half, half);
    }
    for (int i = 0; i < CHAINS; i++)
        opaque += sum_lanes(chains[i]);
    return 2.0 * LANES * CHAINS * ROUNDS;
}
