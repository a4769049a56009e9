/* How a right operand becomes panels of floats, or for four-bit codes also of bf16 pairs. */
#pragma once

#include "kernels/cpu/simd/decode.h"
#include "kernels/cpu/simd/mask.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/tile.h"
#include "kernels/cpu/simd/transpose.h"

/* Stored rows are too short and far apart for the processor to foresee. */
enum { PREFETCH_ROWS = 8 };

/* The part of an operand that is packed, as it is stored, and where it goes. */
typedef struct {
    float *panels;
    int64_t first_row, rows, first_col, cols;
} patch;

/* Where [k, col] goes in panels of this depth. */
INLINE float *in_panels(float *panels, int64_t depth, int64_t k, int64_t col)
{
    return panels + (col / PANEL_COLS * depth + k) * PANEL_COLS + col % PANEL_COLS;
}

/* -- Any operand -- */

static bool is_stored_as_floats(const nb_right *right)
{
    return !right->weight && right->values.dtype == NB_F32 && !right->mask.token_keys;
}

/* out[count] = part of a stored row of an operand that needs decoding or masking. */
INLINE void expand_row(float *out, const nb_right *right, int64_t row, int64_t col, int64_t count)
{
    if (right->weight) {
        decode(out, right->weight, row * right->weight->cols + col, count);
        return;
    }
    const void *stored = nb_tensor_at(right->values, row, col);
    if (right->values.dtype == NB_BF16) {
        widen(out, stored, count);
        stored = out;
    }
    if (right->mask.token_keys)
        apply_mask(out, false, stored, count, right->mask, row, col);
}

INLINE void prefetch_row(const nb_right *right, int64_t row, int64_t col, int64_t count)
{
    const nb_weight *w = right->weight;
    int64_t bits = w ? nb_weight_bits(w->format) : 8 * (int64_t)nb_dtype_size(right->values.dtype);
    int64_t first = row * (w ? w->cols : right->values.stride) + col;
    for (int64_t at = first * bits; at < (first + count) * bits; at += (int64_t)LINE_BYTES * 8)
        prefetch(w ? w->values : right->values.data, at >> 3);
}

static void pack_straight(patch p, const nb_right *right)
{
    _Alignas(vec) float expanded[NB_MAX_BLOCK_COLS];
    for (int64_t k = 0; k < p.rows; k++) {
        prefetch_row(right, p.first_row + k + PREFETCH_ROWS, p.first_col, p.cols);
        const float *row = expanded;
        if (is_stored_as_floats(right))
            row = nb_tensor_at(right->values, p.first_row + k, p.first_col);
        else
            expand_row(expanded, right, p.first_row + k, p.first_col, p.cols);
        for (int64_t col = 0; col < p.cols; col += PANEL_COLS) {
            float *out = p.panels + col * p.rows + k * PANEL_COLS;
            UNROLLED
            for (int64_t j = 0; j < PANEL_COLS; j += LANES)
                if (col + j < p.cols)
                    store(out + j, load_up_to(row + col + j, p.cols - col - j));
        }
    }
}

/* Packs at most LANES stored rows as a column of vectors. */
static void pack_band(patch p, const nb_right *right)
{
    if (is_stored_as_floats(right)) {
        transpose_band(p.panels, PANEL_COLS, LANES,
                       nb_tensor_at(right->values, p.first_row, p.first_col), right->values.stride,
                       p.rows, p.cols);
        return;
    }
    enum { RUN = 3 * NB_NF4_BLOCK_VALUES }; /* few enough values to stay in the first-level cache */
    _Alignas(vec) float expanded[LANES * RUN];
    for (int64_t k = 0; k < p.cols; k += RUN) {
        int64_t run = NB_MIN(p.cols - k, RUN);
        for (int64_t i = 0; i < p.rows; i++) {
            prefetch_row(right, p.first_row + i + LANES, p.first_col + k, run);
            expand_row(expanded + i * RUN, right, p.first_row + i, p.first_col + k, run);
        }
        transpose_band(p.panels + k * PANEL_COLS, PANEL_COLS, LANES, expanded, RUN, p.rows, run);
    }
}

/* -- A weight in bf16, as most heads are -- */

static bool has_whole_squares_of_pairs(patch band, const nb_weight *w)
{
    return w && w->format == NB_WEIGHT_BF16 && band.rows == LANES && band.cols % VECTOR_HALVES == 0;
}

/* It transposes the values two to a word, before it widens them, which is half the shuffles. */
static void pack_halves_band(patch p, const nb_weight *w)
{
    const int64_t stride = w->cols;
    const uint16_t *from = (const uint16_t *)w->values + p.first_row * stride + p.first_col;
    for (int64_t k = 0; k < p.cols; k += VECTOR_HALVES) {
        vec square[LANES];
        UNROLLED
        for (int64_t i = 0; i < LANES; i++) {
            square[i] = (vec)load_halves_up_to(from + i * stride + k, VECTOR_HALVES);
            prefetch(from, ((i + LANES) * stride + k) * HALF_BYTES);
        }
        transpose_square(square);
        UNROLLED
        for (int64_t i = 0; i < LANES; i++) {
            store(p.panels + (k + 2 * i) * PANEL_COLS, pick(square[i], LOWER_HALVES));
            store(p.panels + (k + 2 * i + 1) * PANEL_COLS, pick(square[i], UPPER_HALVES));
        }
    }
}

/* -- NF4 and MXFP4 whose rows are whole blocks, as in every real model. A block here is NF4's,
 * which holds two of MXFP4's. `format` and the panels' `dtype` are constants once inlined. The
 * weight is passed by value, so that the compiler knows that no store changes it. -- */

static bool has_whole_blocks(const nb_right *right)
{
    const nb_weight *w = right->weight;
    return w && nb_weight_bits(w->format) == 4 && !w->has_short_blocks &&
           w->cols % NB_NF4_BLOCK_VALUES == 0;
}

/* Of value i of the block. */
INLINE float scale_in_block(const nb_weight *w, nb_weight_format format, int64_t block, int64_t i)
{
    return format == NB_WEIGHT_NF4 ? nb_nf4_block_scale(w, block)
                                   : nb_mxfp4_block_scale(w, 2 * block + i / NB_MXFP4_BLOCK_VALUES);
}

/* Also asks for the block that is `ahead` blocks further on. */
INLINE void decode_block(vec values[NB_NF4_BLOCK_VALUES / LANES], const nb_weight *w,
                         nb_weight_format format, int64_t block, int64_t ahead)
{
    const uint8_t *pairs = (const uint8_t *)w->values + block * BLOCK_BYTES;
    prefetch(pairs, ahead * BLOCK_BYTES);
    UNROLLED
    for (int64_t j = 0; j < NB_NF4_BLOCK_VALUES / LANES; j += 4)
        look_up_run(values + j, pairs + j * LANES / 2, format);
    UNROLLED
    for (int64_t j = 0; j < NB_NF4_BLOCK_VALUES / LANES; j++)
        values[j] *= scale_in_block(w, format, block, j * LANES);
}

INLINE void prefetch_scale(const nb_weight *w, nb_weight_format format, int64_t block)
{
    if (w->scales)
        prefetch(w->scales, block * FLOAT_BYTES);
    else
        prefetch(w->scale_codes, format == NB_WEIGHT_NF4 ? block : 2 * block);
}

/* In bf16 the rows are an even number. */
INLINE void pack_codes_straight_as(patch p, nb_weight w, nb_weight_format format, nb_dtype dtype)
{
    enum { VECTORS = NB_NF4_BLOCK_VALUES / LANES };
    const int64_t word_depth = dtype == NB_BF16 ? 2 : 1, words = p.rows / word_depth;
    const int64_t row_blocks = w.cols / NB_NF4_BLOCK_VALUES;
    const int64_t ahead = PREFETCH_ROWS * word_depth * row_blocks;
    for (int64_t word = 0; word < words; word++) {
        int64_t row = p.first_row + word * word_depth;
        int64_t block = row * row_blocks + p.first_col / NB_NF4_BLOCK_VALUES;
        for (int64_t i = 0; i < word_depth; i++)
            prefetch_scale(&w, format, block + i * row_blocks + ahead);
        for (int64_t col = 0; col < p.cols; col += NB_NF4_BLOCK_VALUES, block++) {
            vec values[VECTORS], next[VECTORS];
            decode_block(values, &w, format, block, ahead);
            if (dtype == NB_BF16)
                decode_block(next, &w, format, block + row_blocks, ahead);
            UNROLLED
            for (int64_t j = 0; j < VECTORS; j++)
                store(in_panels(p.panels + col * words, words, word, j * LANES),
                      dtype == NB_BF16 ? round_to_pairs(values[j], next[j]) : values[j]);
        }
    }
}

INLINE void pack_codes_straight(patch p, const nb_weight *w, nb_dtype dtype)
{
    if (w->format == NB_WEIGHT_NF4)
        pack_codes_straight_as(p, *w, NB_WEIGHT_NF4, dtype);
    else
        pack_codes_straight_as(p, *w, NB_WEIGHT_MXFP4, dtype);
}

/* Packs one block from each of LANES rows. It transposes the codes, eight to a word, rather than
 * their values, which is an eighth of the shuffles. */
INLINE void pack_blocks(float *out, const nb_weight *w, nb_weight_format format,
                        int64_t first_block, int64_t row_blocks, nb_dtype dtype)
{
    enum { BLOCK_WORDS = NB_NF4_BLOCK_VALUES / WORD_CODES };
    const float *words = w->values; /* moved as floats, never computed with */
    float scales[2][LANES];         /* of each half of the blocks */
    for (int i = 0; i < LANES; i++) {
        int64_t block = first_block + i * row_blocks;
        scales[0][i] = scale_in_block(w, format, block, 0);
        scales[1][i] = scale_in_block(w, format, block, NB_MXFP4_BLOCK_VALUES);
    }
    for (int first_word = 0; first_word < BLOCK_WORDS; first_word += LANES) {
        vec square[LANES];
        UNROLLED
        for (int i = 0; i < LANES; i++) {
            const float *from = words + (first_block + i * row_blocks) * BLOCK_WORDS + first_word;
            square[i] = load_up_to(from, BLOCK_WORDS);
            prefetch(from, LANES * row_blocks * BLOCK_BYTES);
        }
        transpose_square(square);
        UNROLLED
        for (int word = 0; word < NB_MIN((int)LANES, (int)BLOCK_WORDS); word++) {
            bool has_second_scale =
                format == NB_WEIGHT_MXFP4 && first_word + word >= BLOCK_WORDS / 2;
            vec scale = load(scales[has_second_scale]), levels[WORD_CODES];
            look_up_words(levels, (uvec)square[word], format);
            UNROLLED
            for (uint32_t code = 0; code < WORD_CODES; code += 2) {
                vec low = levels[code] * scale, high = levels[code + 1] * scale;
                if (dtype == NB_F32) {
                    store(out, low);
                    out += PANEL_COLS;
                }
                store(out, dtype == NB_F32 ? high : round_to_pairs(low, high));
                out += PANEL_COLS;
            }
        }
    }
}

INLINE void pack_codes_band_as(patch p, nb_weight w, nb_weight_format format, nb_dtype dtype)
{
    const int64_t row_blocks = w.cols / NB_NF4_BLOCK_VALUES;
    int64_t block = p.first_row * row_blocks + p.first_col / NB_NF4_BLOCK_VALUES;
    for (int64_t k = 0; k < p.cols; k += NB_NF4_BLOCK_VALUES)
        pack_blocks(p.panels + (dtype == NB_BF16 ? k / 2 : k) * PANEL_COLS, &w, format, block++,
                    row_blocks, dtype);
}

INLINE void pack_codes_band(patch p, const nb_weight *w, nb_dtype dtype)
{
    if (w->format == NB_WEIGHT_NF4)
        pack_codes_band_as(p, *w, NB_WEIGHT_NF4, dtype);
    else
        pack_codes_band_as(p, *w, NB_WEIGHT_MXFP4, dtype);
}

static void pack_floats(float *panels, const nb_right *right, int64_t first_k, int64_t depth,
                        int64_t first_col, int64_t cols)
{
    const nb_weight *w = right->weight;
    bool whole_blocks = has_whole_blocks(right);
    if (!right->transposed) {
        patch all = {panels, right->first_row + first_k, depth, first_col, cols};
        if (whole_blocks)
            pack_codes_straight(all, w, NB_F32);
        else
            pack_straight(all, right);
        return;
    }
    for (int64_t col = 0; col < cols; col += LANES) {
        patch band = {in_panels(panels, depth, 0, col), right->first_row + first_col + col,
                      NB_MIN(cols - col, LANES), first_k, depth};
        if (whole_blocks && band.rows == LANES)
            pack_codes_band(band, w, NB_F32);
        else if (has_whole_squares_of_pairs(band, w))
            pack_halves_band(band, w);
        else
            pack_band(band, right);
    }
}
