/* The picture on a model card: the training loss and the held-out loss, step by step. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/buffer.h"

/* Appends an SVG that needs no script, font file or style sheet. A curve is an object with a loss
 * for each step, as in {"10": 1.5}, or NULL. False, with nothing drawn, without a training loss. */
bool nb_loss_plot_draw(nb_buffer *svg, const json_t *training, const json_t *held_out);
