/* Turns a row into tokens, and decides which of them are trained. */
#pragma once

#include "text/data/labeller.h"
#include "text/data/shape.h"

bool nb_row_needs_tokenizer(const nb_row *row);

/* Fills an empty `out` with the whole row, uncut. The caller frees its encoding even on failure. */
bool nb_label_row(const nb_labeller *labeller, nb_labelled *out, const nb_row *row, nb_error *err);
