/* The order in which the experts take their tokens.
 *
 * Each choice of each token is a row. The rows of a window of tokens are sorted by expert, stably,
 * and then cut into waves. The sizes of both are constants, since they bear on the order in which
 * an adapter's gradient is summed. */
#pragma once

#include "kernels/cpu/product.h"

enum {
    NB_WINDOW_TOKENS = 4096,
    NB_WAVE_ROWS = 2048,
    NB_WAVE_GROUPS = NB_MAX_PRODUCTS,
};

/* Rows of a wave that have the same expert. */
typedef struct {
    int64_t expert, first_row, rows;
    int64_t first_pair; /* where its rows start, if every group's are paired into words */
} nb_group;

/* Its tokens and rows count from its own first. */
typedef struct {
    int64_t first_token, token_count;
    int32_t *ends;    /* [E]: of each expert's rows */
    int32_t *sources; /* for each row: t k + j, for choice j of token t */
    int32_t *places;  /* [token_count, k]: each token's rows, ascending */
} nb_window;

typedef struct {
    nb_tensor choices;
    int64_t expert_count;
    nb_window window;
    int64_t start, rows; /* among the window's rows */
    int group_count;
    nb_group groups[NB_WAVE_GROUPS]; /* the smallest first */
} nb_wave;

/* The int32 values that the waves need as room. */
int64_t nb_wave_index_count(nb_expert_sizes sizes, int64_t token_count);
/* An empty wave, which comes before the first. */
nb_wave nb_waves_begin(int32_t *room, nb_tensor choices, nb_expert_sizes sizes);
/* Turns the wave into the next one. Returns false after the last. */
bool nb_wave_advance(nb_wave *wave);

/* An element of a routing's tensors. */
typedef struct {
    int64_t token, column;
} nb_choice;

/* For a row of the wave. */
static inline nb_choice nb_choice_of(const nb_wave *wave, int64_t row)
{
    int32_t source = wave->window.sources[wave->start + row], k = (int32_t)wave->choices.cols;
    return (nb_choice){wave->window.first_token + source / k, source % k};
}

static inline int32_t nb_chosen_expert(const nb_wave *wave, nb_choice choice)
{
    return *(const int32_t *)nb_tensor_at(wave->choices, choice.token, choice.column);
}

/* The wave's part of t[T k, *], which has the rows of all waves. */
static inline nb_tensor nb_rows_of_wave(nb_tensor t, const nb_wave *wave)
{
    return nb_tensor_rows(t, wave->window.first_token * wave->choices.cols + wave->start,
                          wave->rows);
}
