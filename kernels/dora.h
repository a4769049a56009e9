/* A linear that may have DoRA, as PEFT computes it. For each adapted part, with d = dropout(x):
 *
 *     z = d W^T + lora_scale (d A^T) B^T
 *     y = bias + scales * z + (x - d) W^T
 *
 * Without DoRA, these are the table's `linear` and `linear_backward`. With it, u has room for z
 * after the ranks, then the linear's spare columns, and the backward pass leaves it undefined. */
#pragma once

#include "kernels/kernels.h"

bool nb_has_dora(const nb_linear *linear);
/* The columns of u, for ranks of this width in all. */
int64_t nb_dora_kept_cols(int64_t rank_count, int64_t output_count);

void nb_linear_forward(const nb_kernels *op, nb_stream *s, nb_tensor y, nb_tensor u, nb_tensor x,
                       nb_tensor residual, const nb_linear *linear, const nb_dropout *dropout);
/* Also overwrites each part's dora.gradient. */
void nb_linear_backward(const nb_kernels *op, nb_stream *s, nb_tensor dx, nb_tensor dy, nb_tensor x,
                        nb_tensor u, const nb_linear *linear, const nb_dropout *dropout);

typedef struct {
    nb_tensor products; /* fp32 [r, the widest O] */
    nb_tensor gram;     /* [r, r rounded up to a multiple of 8] */
} nb_dora_room;

/* Brings the part's dora.scales and dora.inverse_norms up to date with its adapter. */
void nb_dora_refresh(const nb_kernels *op, nb_stream *s, const nb_linear_part *part,
                     float lora_scale, const nb_dora_room *room);
