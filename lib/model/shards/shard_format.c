#include "model/shards/shard_format.h"

#include <string.h>

#include "model/formats/nf4.h"

/* Returns where the array starts. */
static size_t reserve(size_t *end, size_t size_bytes)
{
    size_t start = *end;
    *end += NB_ROUND_UP(size_bytes, NB_SHARD_ALIGNMENT);
    return start;
}

size_t nb_weight_record_block_count(const nb_weight_record *record)
{
    size_t rows = record->rows, cols = record->cols;
    if (record->format == NB_WEIGHT_NF4)
        return NB_CEIL_DIV(rows * cols, (size_t)nb_weight_record_block_values(record));
    if (record->format == NB_WEIGHT_MXFP4)
        return rows * cols / NB_MXFP4_BLOCK_VALUES;
    return NB_CEIL_DIV(rows, (size_t)record->block.rows) *
           NB_CEIL_DIV(cols, (size_t)record->block.cols);
}

size_t nb_weight_record_value_bytes(const nb_weight_record *record)
{
    size_t count = (size_t)record->rows * record->cols;
    return NB_CEIL_DIV(count * (size_t)nb_weight_bits(record->format), 8);
}

static nb_weight_offsets lay_out_weight(size_t *end, const nb_weight_record *record)
{
    nb_weight_offsets at = {.values = reserve(end, nb_weight_record_value_bytes(record))};
    if (!nb_is_quantized(record->format))
        return at;
    size_t block_count = nb_weight_record_block_count(record);
    if (record->format == NB_WEIGHT_MXFP4) {
        at.scale_codes = reserve(end, block_count);
        return at;
    }
    if (!record->is_double_quantized) {
        at.scales = reserve(end, block_count * sizeof(float));
        return at;
    }
    at.scale_codes = reserve(end, block_count);
    at.scale_levels = reserve(end, NB_NF4_SCALE_LEVEL_COUNT * sizeof(float));
    at.group_scales = reserve(end, NB_CEIL_DIV(block_count, NB_NF4_GROUP_BLOCKS) * sizeof(float));
    at.scale_offset = reserve(end, sizeof(float));
    return at;
}

size_t nb_shard_lay_out(nb_weight_offsets *offsets, const nb_weight_record *records,
                        int weight_count)
{
    size_t end = 0;
    reserve(&end, sizeof(nb_shard_header) + (size_t)weight_count * sizeof *records);
    for (int i = 0; i < weight_count; i++)
        offsets[i] = lay_out_weight(&end, &records[i]);
    return end;
}

nb_weight nb_weight_record_view(const nb_weight_record *record, const nb_weight_offsets *at,
                                const uint8_t *bytes, const uint8_t *placed)
{
    nb_weight weight = {.format = record->format,
                        .rows = record->rows,
                        .cols = record->cols,
                        .values = placed + at->values,
                        .scales = at->scales ? (const float *)(placed + at->scales) : NULL,
                        .scale_codes = at->scale_codes ? placed + at->scale_codes : NULL,
                        .block = record->block,
                        .has_short_blocks = nb_weight_record_has_short_blocks(record)};
    if (record->is_double_quantized) {
        weight.scale_levels = (const float *)(placed + at->scale_levels);
        weight.group_scales = (const float *)(placed + at->group_scales);
        memcpy(&weight.scale_offset, bytes + at->scale_offset, sizeof(float));
    }
    return weight;
}
