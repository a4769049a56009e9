/* The one matrix product, which serves the base weights, the experts, LoRA and the head.
 *
 * A task owns a block of the output. It packs a slice of the right operand, dequantizing as it
 * goes, and runs the micro-kernel down its rows. How a sum is cut into slices, and
 * which of those are added in one go, depends on the terms alone. So the blocks can follow the
 * thread count without changing a bit, and no row depends on another. */
#pragma once

#include "kernels/cpu/operands.h"
#include "kernels/cpu/stream.h"

enum { NB_MAX_PRODUCTS = 64 };
_Static_assert(NB_MAX_TERMS >= 2 * NB_MAX_LINEAR_PARTS, "a base weight and a LoRA for each part");

/* left[rows, depth] right[depth, cols], under a mask that the first term may not have. */
typedef struct {
    nb_left left;
    nb_right right;
    int64_t depth;
    nb_mask mask;
} nb_term;

/* out = addend + bias + the sum of the terms, summed in fp32 and rounded once. */
typedef struct {
    nb_tensor out;
    nb_tensor addend;      /* absent, out itself or another matrix */
    const nb_weight *bias; /* [*, cols], or NULL */
    int64_t bias_row;
    nb_tensor out_transposed; /* absent, or where to store out^T as well; both in fp32 */
    nb_term terms[NB_MAX_TERMS];
    int term_count;
    /* Few rows, as LoRA's rank gives: the right operand is used too little to be worth keeping in
     * the second-level cache, so it is packed in slices that suit the first. Unless it is
     * transposed: its rows would then be read in pieces too short to stream from memory. */
    bool skinny;
    float scale; /* of a skinny product's result, which is fp32 */
} nb_product;

nb_scratch_need nb_product_need(const nb_routines *routines);
/* Computes independent products, spreading them all over the stream's threads at once. Put the
 * largest last: its final blocks are cut finer to even out the threads. */
void nb_multiply(const nb_stream *s, const nb_product *products, int count);
