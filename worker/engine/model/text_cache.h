/* What a device remembers of the texts that it continues, and where. Each text has a number below
 * the workload's text_count, and a region of each layer's cached tensors. */
#pragma once

#include "engine/model/workload.h"

/* Some tokens of a text whose earlier ones the device has seen. */
typedef struct {
    int32_t text;
    int32_t first, count;
    int32_t length; /* of the whole text so far, which under LongRoPE decides its angles */
} nb_text_piece;

enum { NB_NO_TEXT = -1 };

/* Text `to` starts as the first `length` tokens of another, or from NB_NO_TEXT as empty. */
typedef struct {
    int32_t to, from, length;
} nb_text_copy;

/* -- Keys and values, which lie in order. Under a window they slide to the front now and then. --
 */

/* The position in a region's first row, once its text has this length. */
int32_t nb_first_cached_position(int32_t window, int32_t length);
/* The rows of a region. */
int32_t nb_key_capacity(const nb_workload *workload, int32_t window);

/* Whether the cache of a text of one length also serves as that of its beginning. */
bool nb_can_rewind(const nb_model_config *config, int32_t from_length, int32_t to_length);

/* -- The latest inputs of a recurrent operation, which lie in a ring -- */

/* A pass repeats the `reach` tokens before a piece, and more back to a multiple of `period`. */
typedef struct {
    int32_t reach, period;
} nb_history_shape;

static const nb_history_shape nb_convolution_history = {NB_MAX_CONVOLUTION_TAPS - 1, 1};

static inline nb_history_shape nb_delta_history(int32_t state_period)
{
    return (nb_history_shape){0, state_period};
}

static inline int32_t nb_ring_rows(nb_history_shape shape)
{
    return shape.reach + shape.period;
}

/* The most rows that a pass has with its repeated tokens, in a history of either shape. */
int64_t nb_most_joined_rows(const nb_workload *workload, int32_t state_period);

/* How a pass's rows are joined to those that it repeats, with a limb for each piece. Each tensor is
 * one row of int32. */
typedef struct {
    nb_forest forest;
    nb_tensor positions;                /* of each joined row, within its limb */
    nb_tensor own_rows;                 /* the joined row of each of the pass's */
    nb_tensor loaded_rows, loaded_from; /* joined rows, and theirs in the rings */
    nb_tensor stored_rows, stored_from; /* rows of the rings, and theirs in the pass */
} nb_history;

/* The texts of a pass, whose rows are those of one piece after another. Tensors are int32. */
typedef struct {
    const nb_text_piece *pieces; /* on the host */
    int32_t piece_count;
    nb_tensor numbers; /* [1, pieces]: each one's text */
    nb_tensor limbs;   /* [pieces, NB_LIMB_WORDS]: each one's limb, as if it were alone */
    /* For each kind of layer that has attention, a range for each row of the pass. */
    nb_key_ranges ranges[NB_MAX_LAYER_KINDS];
    nb_history convolution, delta; /* only for a model that has the delta rule */
} nb_texts;

bool nb_has_delta_rule(const nb_model_config *config);
/* The most that those tensors hold together. */
int64_t nb_most_text_indices(const nb_workload *workload, int32_t state_period);
/* Fills `texts` with views of `room`, and indices[*count] with what must be uploaded there. The
 * caller frees them. Borrows the pieces. */
int32_t *nb_lay_out_texts(nb_texts *texts, int64_t *count, nb_tensor room,
                          const nb_workload *workload, int32_t state_period,
                          const nb_text_piece *pieces, int32_t piece_count);
