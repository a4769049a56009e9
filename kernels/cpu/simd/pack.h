/* Decoding weights, dropout and transposing: how a right operand becomes panels. */
#pragma once

#include "kernels/cpu/simd/tile.h"
#include "kernels/dropout.h"

/* Whole vectors within a block are looked up; the definition does the values between them. */
INLINE void decode_nf4(float *out, const nb_weight *w, int64_t first, int64_t count)
{
    const uint8_t *pairs = w->values;
    for (int64_t i = first, end = first + count; i < end;) {
        int64_t block = (int64_t)((uint64_t)i / NB_NF4_BLOCK_VALUES);
        int64_t run = NB_MIN((block + 1) * NB_NF4_BLOCK_VALUES, end) - i;
        float scale = nb_nf4_block_scale(w, block);
        if (run == NB_NF4_BLOCK_VALUES) {
            UNROLLED
            for (int64_t j = 0; j < NB_NF4_BLOCK_VALUES; j += LANES)
                store(out + j, load_nf4(pairs + (i >> 1) + j / 2) * scale);
        } else if (run >= LANES && i % 2 == 0) {
            run = LANES;
            store(out, load_nf4(pairs + i / 2) * scale);
        } else {
            run = i % 2 ? 1 : run;
            nb_weight_decode(out, w, i, run);
        }
        i += run;
        out += run;
    }
}

static void decode(float *out, const nb_weight *w, int64_t first, int64_t count)
{
    const uint16_t *halves = w->values;
    int64_t i = 0;
    if (w->format == NB_WEIGHT_NF4) {
        decode_nf4(out, w, first, count);
        return;
    }
    for (; w->format == NB_WEIGHT_BF16 && i + LANES <= count; i += LANES)
        store(out + i, load_bf16(halves + first + i));
    for (; w->format == NB_WEIGHT_F16 && i + LANES <= count; i += LANES)
        store(out + i, load_f16(halves + first + i));
    if (i < count)
        nb_weight_decode(out + i, w, first + i, count - i);
}

/* What dropout multiplies LANES features by: nb_dropout_keeps, a vector at a time. */
INLINE vec mask_factors(nb_mask mask, uint64_t row_key, int64_t first_feature)
{
    uvec z = (uint32_t)row_key + (uint32_t)first_feature * 0x9e3779b9U +
             (uvec)lane_numbers() * 0x9e3779b9U;
    z = (z ^ (z >> 16)) * 0x85ebca6bU + (uint32_t)(row_key >> 32);
    z = (z ^ (z >> 13)) * 0xc2b2ae35U;
    return choose((z ^ (z >> 16)) >= mask.threshold, splat(mask.kept_scale), splat(0));
}

/* y = x under the mask, or y += it. */
INLINE void apply_mask(float *y, bool add, const float *x, int64_t count, nb_mask mask,
                       int64_t token, int64_t first_feature)
{
    uint64_t row_key = nb_dropout_row_key(mask.token_keys[token], mask.site);
    for (int64_t i = 0; i < count; i += LANES) {
        vec kept = load_up_to(x + i, count - i) * mask_factors(mask, row_key, first_feature + i);
        store_up_to(y + i, add ? load_up_to(y + i, count - i) + kept : kept, count - i);
    }
}

static void add_masked(float *y, const float *x, int64_t count, const nb_mask *mask, int64_t token,
                       int64_t first_feature)
{
    apply_mask(y, true, x, count, *mask, token, first_feature);
}

/* Transposes in[rows, cols], both at most LANES, into `cols` rows of out_count values. Values past
 * `rows` are zero. */
INLINE void transpose_corner(float *out, int64_t out_stride, int64_t out_count, const float *in,
                             int64_t in_stride, int64_t rows, int64_t cols, float scale)
{
    vec square[LANES];
    UNROLLED
    for (int i = 0; i < LANES; i++)
        square[i] = i < rows ? load_up_to(in + i * in_stride, cols) * scale : splat(0);
    transpose_square(square);
    UNROLLED
    for (int i = 0; i < LANES; i++)
        if (i < cols)
            store_up_to(out + i * out_stride, square[i], out_count);
}

/* The same for any number of columns. */
static void transpose_band(float *out, int64_t out_stride, int64_t out_count, const float *in,
                           int64_t in_stride, int64_t rows, int64_t cols, float scale)
{
    int64_t j = 0;
    for (; rows == LANES && j + LANES <= cols; j += LANES)
        transpose_corner(out + j * out_stride, out_stride, LANES, in + j, in_stride, LANES, LANES,
                         scale);
    for (; j < cols; j += LANES)
        transpose_corner(out + j * out_stride, out_stride, out_count, in + j, in_stride, rows,
                         NB_MIN(cols - j, LANES), scale);
}

static void transpose(float *out, int64_t out_stride, const float *in, int64_t in_stride,
                      int64_t rows, int64_t cols)
{
    for (int64_t i = 0; i < rows; i += LANES) {
        int64_t band = NB_MIN(rows - i, LANES);
        transpose_band(out + i, out_stride, band, in + i * in_stride, in_stride, band, cols, 1);
    }
}

static bool is_stored_as_floats(const nb_right *right)
{
    return !right->weight && !right->mask.token_keys;
}

/* out[count] = part of a stored row of an operand that needs decoding or masking. */
INLINE void expand_row(float *out, const nb_right *right, int64_t row, int64_t col, int64_t count)
{
    if (right->weight)
        decode(out, right->weight, (right->first_row + row) * right->weight->cols + col, count);
    else
        apply_mask(out, false, nb_tensor_at(right->values, row, col), count, right->mask, row, col);
}

static void pack_straight(float *panels, const nb_right *right, float scale, int64_t first_k,
                          int64_t depth, int64_t first_col, int64_t cols)
{
    _Alignas(vec) float expanded[NB_MAX_BLOCK_COLS];
    for (int64_t k = 0; k < depth; k++) {
        const float *row = expanded;
        if (is_stored_as_floats(right))
            row = nb_tensor_at(right->values, first_k + k, first_col);
        else
            expand_row(expanded, right, first_k + k, first_col, cols);
        for (int64_t col = 0; col < cols; col += PANEL_COLS) {
            float *out = panels + col * depth + k * PANEL_COLS;
            UNROLLED
            for (int64_t j = 0; j < PANEL_COLS; j += LANES)
                if (col + j < cols)
                    store(out + j, load_up_to(row + col + j, cols - col - j) * scale);
        }
    }
}

static void pack_transposed(float *panels, const nb_right *right, float scale, int64_t first_k,
                            int64_t depth, int64_t first_col, int64_t cols)
{
    enum { RUN = 3 * NB_NF4_BLOCK_VALUES }; /* few enough values to stay in the first-level cache */
    _Alignas(vec) float expanded[LANES][RUN];
    for (int64_t col = 0; col < cols; col += LANES) {
        float *out = panels + col / PANEL_COLS * PANEL_COLS * depth + col % PANEL_COLS;
        int64_t row = first_col + col, rows = NB_MIN(cols - col, LANES);
        if (is_stored_as_floats(right)) {
            transpose_band(out, PANEL_COLS, LANES, nb_tensor_at(right->values, row, first_k),
                           right->values.stride, rows, depth, scale);
            continue;
        }
        for (int64_t k = 0; k < depth; k += RUN) {
            int64_t run = NB_MIN(depth - k, RUN);
            for (int64_t i = 0; i < rows; i++)
                expand_row(expanded[i], right, row + i, first_k + k, run);
            transpose_band(out + k * PANEL_COLS, PANEL_COLS, LANES, (float *)expanded, RUN, rows,
                           run, scale);
        }
    }
}

static void pack(float *panels, const nb_right *right, int64_t first_k, int64_t depth,
                 int64_t first_col, int64_t cols)
{
    float scale = right->weight ? 1 : right->scale;
    if (right->transposed)
        pack_transposed(panels, right, scale, first_k, depth, first_col, cols);
    else
        pack_straight(panels, right, scale, first_k, depth, first_col, cols);
}
