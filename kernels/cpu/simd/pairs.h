/* How a right operand becomes panels of bf16 pairs. */
#pragma once

#include "kernels/cpu/simd/pack.h"

/* Words from rows k and k + 1, from `col` on. t's dtype is given again as a constant. */
INLINE vec load_pairs(nb_tensor t, nb_dtype dtype, int64_t k, int64_t col)
{
    t.dtype = dtype;
    vec low = load_either(t, k, col, t.cols - col);
    vec high = k + 1 < t.rows ? load_either(t, k + 1, col, t.cols - col) : splat(0);
    return dtype == NB_F32 ? round_to_pairs(low, high) : (vec)((uvec)low >> 16 | (uvec)high);
}

/* words[count] = the pairs of two rows, for a count of whole vectors. */
INLINE void pair_two_rows(float *words, nb_tensor t, nb_dtype dtype, int64_t k, int64_t col,
                          int64_t count)
{
    nb_tensor square = {(char *)t.data + (k * t.stride + col) * (int64_t)nb_dtype_size(dtype),
                        dtype, 2, LANES, t.stride};
    for (int64_t j = 0; j < count; j += LANES) {
        store(words + j, load_pairs(square, dtype, 0, 0));
        square.data = nb_tensor_at(square, 0, LANES);
    }
}

INLINE void pair_rows_of(float *words, int64_t stride, nb_tensor t, nb_dtype dtype)
{
    for (int64_t k = 0; k < t.rows; k += 2, words += stride) {
        int64_t col = k + 1 < t.rows ? t.cols / LANES * LANES : 0;
        pair_two_rows(words, t, dtype, k, 0, col);
        for (; col < t.cols; col += LANES)
            store_up_to(words + col, load_pairs(t, dtype, k, col), t.cols - col);
    }
}

static void pair_rows(float *words, int64_t stride, nb_tensor t)
{
    if (t.dtype == NB_F32)
        pair_rows_of(words, stride, t, NB_F32);
    else
        pair_rows_of(words, stride, t, NB_BF16);
}

/* -- Operands that are bf16 already, and need only be moved -- */

/* The operand as it is stored, or an absent tensor if it needs arithmetic. */
static nb_tensor stored_halves(const nb_right *right)
{
    const nb_weight *w = right->weight;
    if (w && w->format == NB_WEIGHT_BF16)
        return nb_tensor_rows(nb_matrix((void *)w->values, NB_BF16, w->rows, w->cols),
                              right->first_row, w->rows - right->first_row);
    bool is_plain = !w && !right->mask.token_keys;
    return is_plain && right->values.dtype == NB_BF16 ? right->values : (nb_tensor){0};
}

/* For t[depth, cols]. */
static void interleave_halves(float *panels, nb_tensor t)
{
    const int64_t words = NB_CEIL_DIV(t.rows, 2), row_bytes = t.stride * HALF_BYTES;
    for (int64_t k = 0; k < t.rows; k += 2) {
        int64_t ahead = k + 2 * (int64_t)PREFETCH_ROWS;
        for (int64_t at = 0; at < t.cols * HALF_BYTES; at += LINE_BYTES) {
            prefetch(t.data, ahead * row_bytes + at);
            prefetch(t.data, (ahead + 1) * row_bytes + at);
        }
        for (int64_t col = 0; col < t.cols; col += PANEL_COLS) {
            float *out = panels + col * words + k / 2 * PANEL_COLS;
            if (k + 1 < t.rows && col + PANEL_COLS <= t.cols)
                pair_two_rows(out, t, NB_BF16, k, col, PANEL_COLS);
            else
                for (int64_t j = 0; j < NB_MIN(t.cols - col, PANEL_COLS); j += LANES)
                    store(out + j, load_pairs(t, NB_BF16, k, col + j));
        }
    }
}

/* Transposes the words of from[rows, count], at most a square of them. */
INLINE void transpose_words(float *out, const uint16_t *from, int64_t stride, int64_t rows,
                            int64_t count)
{
    vec square[LANES];
    UNROLLED
    for (int64_t i = 0; i < LANES; i++) {
        square[i] = i < rows ? (vec)load_halves_up_to(from + i * stride, count) : splat(0);
        prefetch(from, (i + LANES) * stride * HALF_BYTES);
    }
    transpose_square(square);
    UNROLLED
    for (int64_t w = 0; w < LANES; w++)
        if (2 * w < count)
            store(out + w * PANEL_COLS, square[w]);
}

/* For t[cols, depth], whose rows are words as they lie. */
static void transpose_halves(float *panels, nb_tensor t)
{
    enum { RUN = VECTOR_HALVES };
    for (int64_t col = 0; col < t.rows; col += LANES) {
        float *out = in_panels(panels, NB_CEIL_DIV(t.cols, 2), 0, col);
        const uint16_t *from = nb_tensor_at(t, col, 0);
        int64_t k = 0;
        for (; t.rows - col >= LANES && k + RUN <= t.cols; k += RUN)
            transpose_words(out + k / 2 * PANEL_COLS, from + k, t.stride, LANES, RUN);
        for (; k < t.cols; k += RUN)
            transpose_words(out + k / 2 * PANEL_COLS, from + k, t.stride, t.rows - col, t.cols - k);
    }
}

/* -- Any operand -- */

/* Packs floats, few enough at a time to stay in the first-level cache, and rounds them. */
static void pack_and_round(float *panels, const nb_right *right, int64_t first_k, int64_t depth,
                           int64_t first_col, int64_t cols)
{
    enum { RUN = NB_NF4_BLOCK_VALUES };
    _Alignas(vec) float floats[RUN * NB_MAX_BLOCK_COLS];
    for (int64_t k = 0; k < depth; k += RUN) {
        int64_t run = NB_MIN(depth - k, RUN);
        pack_floats(floats, right, first_k + k, run, first_col, cols);
        for (int64_t col = 0; col < cols; col += PANEL_COLS) {
            int64_t width = NB_MIN(NB_ROUND_UP(cols - col, LANES), PANEL_COLS);
            nb_tensor panel = {floats + col * run, NB_F32, run, width, PANEL_COLS};
            pair_rows(in_panels(panels, NB_CEIL_DIV(depth, 2), k / 2, col), PANEL_COLS, panel);
        }
    }
}

static void pack_pairs(float *panels, const nb_right *right, int64_t first_k, int64_t depth,
                       int64_t first_col, int64_t cols)
{
    nb_tensor t = stored_halves(right);
    if (has_whole_blocks(right) && !right->transposed && depth % 2 == 0)
        pack_codes_straight((patch){panels, right->first_row + first_k, depth, first_col, cols},
                            right->weight, NB_BF16);
    else if (has_whole_blocks(right) && right->transposed && cols % LANES == 0)
        for (int64_t col = 0; col < cols; col += LANES)
            pack_codes_band((patch){in_panels(panels, depth / 2, 0, col),
                                    right->first_row + first_col + col, LANES, first_k, depth},
                            right->weight, NB_BF16);
    else if (!t.data)
        pack_and_round(panels, right, first_k, depth, first_col, cols);
    else if (right->transposed)
        transpose_halves(panels,
                         nb_tensor_cols(nb_tensor_rows(t, first_col, cols), first_k, depth));
    else
        interleave_halves(panels,
                          nb_tensor_cols(nb_tensor_rows(t, first_k, depth), first_col, cols));
}
