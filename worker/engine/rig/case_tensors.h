/* What the cases share: their sizes, and the making and recording of their tensors. Where an
 * operation has a backward pass, its tensors are called x, y, dy and dx. */
#pragma once

#include "engine/rig/cases.h"

int64_t nb_case_row_width(const nb_case *c);
int64_t nb_case_output_count(const nb_case *c); /* over a linear's parts */

/* "x", at the case's amplitude. */
nb_tensor nb_case_input(nb_rig *rig, const nb_case *c, int64_t rows, int64_t cols);
/* Repeats a tensor with a row or a value for each token, if the case repeats its tokens. */
nb_tensor nb_case_per_token(nb_rig *rig, const nb_case *c, nb_tensor t);
/* A random row for each token. */
nb_tensor nb_case_rows(nb_rig *rig, const nb_case *c, const char *name, int64_t cols);
nb_dropout nb_case_dropout(nb_rig *rig, const nb_case *c);
/* Calls the case's `prepare`, if it has one. */
void nb_case_prepare(nb_rig *rig, const nb_case *c);

static inline nb_accuracy nb_case_chain_accuracy(const nb_case *c)
{
    return c->allows_three_roundings ? NB_ROUNDED_THRICE : NB_ROUNDED_INSIDE;
}

/* For an output with a row or a value for each token. */
void nb_case_record_rows(nb_rig *rig, const nb_case *c, const char *name, nb_tensor output,
                         nb_accuracy accuracy);
/* A kernel that works in place is given a copy, so that the original can still be read. */
void nb_start_as_copy(nb_rig *rig, nb_tensor y, nb_tensor x);
