/* Every routine, written once against vector.h. An instruction set's file includes this after it
 * has defined LANES, TILE_ROWS, TILE_VECTORS, SLICE_WORDS and BLOCK_COLS. */
#pragma once

#include "kernels/cpu/simd/convolve.h"
#include "kernels/cpu/simd/delta.h"
#include "kernels/cpu/simd/experts.h"
#include "kernels/cpu/simd/pack.h"
#include "kernels/cpu/simd/pairs.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/softmax.h"
#include "kernels/cpu/simd/tile.h"

#define SHARED_ROUTINES                                                                          \
    .transpose = transpose, .decode = decode, .add_masked = add_masked,                          \
    .prefetch_output = prefetch_output, .widen = widen, .narrow = narrow, .scale = scale_row,    \
    .dot = dot, .add = add_rows, .norm = norm, .norm_backward = norm_backward, .rotate = rotate, \
    .glu = glu, .glu_backward = glu_backward, .accumulate = accumulate, .max = row_max,          \
    .exponentiate = exponentiate, .soft_cap = soft_cap,                                          \
    .exponentiate_capped = exponentiate_capped, .softmax_step = softmax_step,                    \
    .softmax_backward = softmax_backward, .convolve = convolve,                                  \
    .convolve_backward = convolve_backward, .sum_taps = sum_taps, .add_scaled = add_scaled,      \
    .weigh_chunk = weigh_chunk, .weigh_chunk_backward = weigh_chunk_backward,                    \
    .expert_glu = expert_glu, .expert_glu_backward = expert_glu_backward

/* The fields of an nb_routines initializer. */
#define FP32_ROUTINES                                                                  \
    SHARED_ROUTINES, .dtype = NB_F32, .pack = pack_floats,                             \
        .blocking = {TILE_ROWS, PANEL_COLS, SLICE_WORDS, BLOCK_COLS, 1}, .burn = burn, \
        .multiply = multiply_floats
#define BF16_ROUTINES_BUT_PRODUCT \
    SHARED_ROUTINES, .dtype = NB_BF16, .pack = pack_pairs, .pair_rows = pair_rows
#define BF16_ROUTINES                                                                       \
    BF16_ROUTINES_BUT_PRODUCT,                                                              \
        .blocking = {BF16_TILE_ROWS, PANEL_COLS, SLICE_WORDS, BLOCK_COLS, 2}, .burn = burn, \
        .multiply = multiply_pairs
