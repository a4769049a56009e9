/* The micro-kernel: a tile of TILE_ROWS x TILE_VECTORS sums that stays in registers. */
#pragma once

#include "kernels/cpu/simd/vector.h"

enum { PANEL_COLS = TILE_VECTORS * LANES };
_Static_assert(TILE_ROWS == 6 && TILE_VECTORS <= 4, "multiply() lists the tile shapes");

/* Computes the block's tile at [row, col]. `rows` and `vectors` are constants in each caller, so
 * the loops over them unroll and `sums` becomes registers. */
INLINE void multiply_tile(const nb_block *block, int64_t row, int64_t col, int rows, int vectors)
{
    const int64_t row_stride = block->a.row_stride, depth_stride = block->a.depth_stride;
    const int64_t b_stride = block->b_stride, c_stride = block->c_stride;
    const float *a = block->a.data + row * row_stride;
    const float *b = block->b + col / PANEL_COLS * block->panel_stride;
    float *c = block->c + row * c_stride + col;

    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED
    for (int64_t j = 0; j < vectors; j++) {
        vec bias = block->bias ? load(block->bias + col + j * LANES) : splat(0);
        UNROLLED
        for (int i = 0; i < rows; i++) {
            sums[i][j] = bias;
            __builtin_prefetch(c + i * c_stride + j * LANES, 1);
        }
    }

    for (int64_t k = block->depth; k > 0; k--, a += depth_stride, b += b_stride) {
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

    const int64_t addend_stride = block->addend_stride;
    const int64_t last_count = block->cols - col - (int64_t)(vectors - 1) * LANES;
    const float *addend = block->addend ? block->addend + row * addend_stride + col : NULL;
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
