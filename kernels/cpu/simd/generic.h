/* Every routine, written once against vector.h. An instruction set's file includes this after it
 * has defined LANES, TILE_ROWS and TILE_VECTORS. */
#pragma once

#include "kernels/cpu/simd/pack.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/softmax.h"
#include "kernels/cpu/simd/tile.h"

/* All of an nb_routines initializer but the cache block sizes. */
#define GENERIC_ROUTINES                                                              \
    .blocking.tile_rows = TILE_ROWS, .blocking.panel_cols = PANEL_COLS, .burn = burn, \
    .multiply = multiply, .pack = pack, .transpose = transpose, .decode = decode,     \
    .add_masked = add_masked, .scale = scale_row, .dot = dot, .norm = norm,           \
    .norm_backward = norm_backward, .rotate = rotate, .swiglu = swiglu,               \
    .swiglu_backward = swiglu_backward, .accumulate = accumulate, .max = row_max,     \
    .exponentiate = exponentiate, .softmax_step = softmax_step,                       \
    .softmax_backward = softmax_backward
