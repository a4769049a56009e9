/* Rotary position embeddings: their settings in config.json, and the table of angles. */
#pragma once

#include "base/json.h"
#include "model/config/config.h"

/* Whether a family's attention honours partial_rotary_factor. */
typedef enum { NB_WHOLE_HEADS, NB_PART_OF_HEADS } nb_rope_reach;

typedef struct {
    int32_t head_size, max_positions;
    nb_rope_reach reach;
} nb_rope_use;

/* Lends a config's rope_scaling, as transformers 4 calls it, or else its rope_parameters. */
json_t *nb_rope_settings(const json_t *root);
/* Reads the RoPE of a model that has one. */
bool nb_rope_parse(nb_rope_config *rope, const json_t *root, nb_rope_use use, nb_error *err);
/* Reads the settings that a config has for one type of layer. */
bool nb_rope_parse_of_type(nb_rope_config *rope, const json_t *root, json_t *settings,
                           nb_rope_use use, nb_error *err);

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
