/* Which stored tensor goes where, and in which format. Everything that headers alone can show to be
 * wrong is refused here, before time is spent on any weight. */
#pragma once

#include "model/formats/tensor_files.h"
#include "model/shards/pack/records.h"

/* The tensors that scale a prequantized weight. */
typedef struct {
    const nb_stored_tensor *blocks; /* a scale, or a scale's code, for each block */
    int32_t block_values;           /* NF4 */
    int32_t block_rows;             /* FP8 */

    /* Double-quantized NF4 only. */
    const nb_stored_tensor *levels, *groups;
    int32_t group_blocks;
    float offset;
} nb_stored_scales;

typedef struct nb_weight_plan {
    nb_slot slot;                   /* with the name that the checkpoint has for it */
    const nb_stored_tensor *tensor; /* the first, if there are parts; NULL for random values */
    nb_weight_format source_format;
    nb_stored_scales scales; /* if that is quantized */
    nb_weight_record record; /* what it becomes */

    /* The separate tensors of a stack, all alike, in the order of its rows; or NULL. */
    struct nb_weight_plan *parts;
    int32_t part_count;
    /* The values of a router that is stored quantized, or NULL. Its source then counts as F32. */
    float *decoded;
} nb_weight_plan;

typedef struct {
    int weight_count;
    nb_weight_plan weights[NB_MAX_SHARD_WEIGHTS];
    size_t size_bytes;
} nb_shard_plan;

/* Owns its shards with all that their weights have, and the open files that they point into. A tied
 * head is left out. */
typedef struct {
    int32_t shard_count;
    nb_shard_plan *shards;
    nb_tensor_files *checkpoint;
    const char *prefix; /* static: of the text model's tensors */
    /* The tensors that training passes over, in the order of their names. */
    const nb_stored_tensor **others;
    size_t other_count;
} nb_model_plan;

nb_model_plan *nb_model_plan_open(const char *folder, const nb_model_config *config, nb_quant quant,
                                  nb_error *err);
/* Of random bf16 values, packed as config.json and `quant` say. */
nb_model_plan *nb_model_plan_random(const nb_model_config *config, nb_quant quant);
void nb_model_plan_free(nb_model_plan *plan); /* accepts NULL */

/* Of the shards from `first` on. */
size_t nb_model_plan_bytes(const nb_model_plan *plan, int32_t first);
/* As nb_shard_lay_out. Both arrays hold NB_MAX_SHARD_WEIGHTS. */
size_t nb_shard_plan_lay_out(nb_weight_record *records, nb_weight_offsets *offsets,
                             const nb_shard_plan *plan);

static inline int64_t nb_planned_value_count(const nb_weight_plan *weight)
{
    return (int64_t)weight->slot.rows * weight->slot.cols;
}
