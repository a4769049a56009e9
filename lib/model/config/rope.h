/* Rotary position embeddings: their settings in config.json, and the table of angles. */
#pragma once

#include "base/json.h"
#include "model/config/config.h"

/* Reads a whole config.json. `theta` holds where that gives none. */
bool nb_rope_parse(nb_rope_config *rope, const json_t *root, double theta, int32_t max_positions,
                   nb_error *err);

/* The rows of a table for examples of up to this length. */
int64_t nb_rope_row_count(const nb_rope_config *rope, int32_t longest_example);
/* The row of position 0, in an example of this length. LongRoPE turns a long example by other
 * angles than a short one, so its table has both. */
int32_t nb_rope_first_row(const nb_rope_config *rope, int32_t example_length);
/* Fills table[nb_rope_row_count, size]: for each position, size / 2 cosines and then as many sines,
 * rounded as transformers rounds them in fp32. */
void nb_rope_table(float *table, const nb_rope_config *rope, int32_t longest_example);

/* What a query is multiplied by: 1 + query_growth ln(1 + floor(position / original_positions)). */
float nb_query_scale(const nb_rope_config *rope, int32_t position);
