/* Turns a preference pair into two examples, or under NB_OBJECTIVE_SFT into one. */
#pragma once

#include "text/data/labeller.h"

/* Fills an empty `out`. The caller frees its encoding even on failure. */
bool nb_label_pair(const nb_labeller *labeller, nb_labelled *out, const nb_row *row, nb_error *err);
