/* Reads the codes and scales that prequantized_plan.c has found. */
#include "model/shards/pack/prequantized.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "model/formats/floats.h"
#include "model/formats/fp8.h"
#include "model/formats/nf4.h"
#include "model/shards/pack/stored_reader.h"

static bool read_whole(void *out, const nb_stored_tensor *tensor, nb_error *err)
{
    return nb_stored_tensor_read(out, tensor, 0, tensor->size_bytes, err);
}

/* All of a tensor of F32, BF16 or F16. */
static bool read_floats(float *out, const nb_stored_tensor *tensor, nb_error *err)
{
    nb_weight_format format;
    return nb_float_format_of(&format, tensor, err) &&
           nb_read_finite(out, tensor, format, 0,
                          (int64_t)(tensor->size_bytes / nb_float_size(format)), err);
}

/* Sets the first of `out` to the scales of the stored blocks. */
static bool decode_nested_scales(float *out, const nb_stored_scales *scales, nb_error *err)
{
    size_t block_count = scales->blocks->size_bytes;
    float levels[NB_NF4_SCALE_LEVEL_COUNT];
    uint8_t *codes = nb_try_alloc(block_count, 1, "a weight's scales", err);
    float *groups = nb_try_alloc(scales->groups->size_bytes, 1, "a weight's scales", err);
    bool ok = codes && groups && read_whole(codes, scales->blocks, err) &&
              read_floats(levels, scales->levels, err) && read_floats(groups, scales->groups, err);
    for (size_t i = 0; ok && i < block_count; i++)
        out[i] = levels[codes[i]] * groups[i / (size_t)scales->group_blocks] + scales->offset;
    free(groups);
    free(codes);
    return ok;
}

static bool copy_nf4_scales(uint8_t *bytes, const nb_weight_offsets *at,
                            const nb_weight_plan *weight, nb_error *err)
{
    const nb_stored_scales *stored = &weight->scales;
    if (weight->record.is_double_quantized) {
        *(float *)(bytes + at->scale_offset) = stored->offset;
        return read_whole(bytes + at->scale_codes, stored->blocks, err) &&
               read_floats((float *)(bytes + at->scale_levels), stored->levels, err) &&
               read_floats((float *)(bytes + at->group_scales), stored->groups, err);
    }
    float *scales = (float *)(bytes + at->scales);
    if (!(stored->groups ? decode_nested_scales(scales, stored, err)
                         : read_floats(scales, stored->blocks, err)))
        return false;
    /* A longer block is several of ours with one scale. Backwards, so as to work in place. */
    size_t repeat_count =
        (size_t)(stored->block_values / nb_weight_record_block_values(&weight->record));
    for (size_t i = nb_weight_record_block_count(&weight->record); repeat_count > 1 && i-- > 0;)
        scales[i] = scales[i / repeat_count];
    return true;
}

static bool copy_fp8_scales(float *scales, const nb_weight_plan *weight, nb_error *err)
{
    if (!read_floats(scales, weight->scales.blocks, err))
        return false;
    /* In a stack, a stored block may be several of ours. Backwards, so as to work in place. */
    const nb_slot *slot = &weight->slot;
    int64_t run_rows = nb_slot_is_stack(slot) ? nb_expert_outputs(slot) : slot->rows;
    int64_t block_rows = weight->scales.block_rows;
    int64_t row_scales = NB_CEIL_DIV((int64_t)slot->cols, weight->record.block.cols);
    for (int64_t i = NB_CEIL_DIV((int64_t)slot->rows, weight->record.block.rows); i-- > 0;) {
        int64_t row = i * weight->record.block.rows;
        int64_t stored =
            row / run_rows * NB_CEIL_DIV(run_rows, block_rows) + row % run_rows / block_rows;
        memmove(scales + i * row_scales, scales + stored * row_scales,
                (size_t)row_scales * sizeof *scales);
    }
    return true;
}

static bool copy_mxfp4_scales(uint8_t *exponents, const nb_weight_plan *weight, nb_error *err)
{
    enum { LARGEST_EXPONENT = 252 }; /* with which the largest level is finite in fp32 */
    const nb_stored_tensor *stored = weight->scales.blocks;
    nb_stored_reader reader = {.plan = weight, .tensor = stored};
    bool ok = nb_stored_reader_read(exponents, &reader, 0, stored->size_bytes, err);
    nb_stored_reader_close(&reader);
    uint8_t largest = 0;
    for (size_t i = 0, count = stored->size_bytes; i < count; i++)
        largest = NB_MAX(largest, exponents[i]);
    return ok && (largest <= LARGEST_EXPONENT || nb_fail_not_finite(stored, err));
}

static bool copy_scales(uint8_t *bytes, const nb_weight_offsets *at, const nb_weight_plan *weight,
                        nb_error *err)
{
    if (weight->source_format == NB_WEIGHT_MXFP4)
        return copy_mxfp4_scales(bytes + at->scale_codes, weight, err);
    if (weight->source_format == NB_WEIGHT_FP8)
        return copy_fp8_scales((float *)(bytes + at->scales), weight, err);
    return copy_nf4_scales(bytes, at, weight, err);
}

bool nb_copy_prequantized_scales(uint8_t *bytes, const nb_weight_offsets *at,
                                 const nb_weight_plan *weight, nb_error *err)
{
    if (!weight->parts)
        return copy_scales(bytes, at, weight, err);
    nb_weight_offsets part_at = {.scales = at->scales};
    for (int32_t i = 0; i < weight->part_count; i++) {
        if (!copy_scales(bytes, &part_at, &weight->parts[i], err))
            return false;
        part_at.scales += nb_weight_record_block_count(&weight->parts[i].record) * sizeof(float);
    }
    return true;
}

bool nb_check_codes(const uint8_t *codes, const nb_weight_plan *weight, int64_t first,
                    int64_t count, nb_error *err)
{
    if (weight->source_format != NB_WEIGHT_FP8 || !nb_fp8_has_nan(codes, count))
        return true;
    int64_t i = 0;
    while (!nb_fp8_has_nan(codes + i, 1))
        i++;
    return nb_fail_not_finite(nb_tensor_of_value(weight, first + i), err);
}

float *nb_decode_prequantized(const nb_weight_plan *weight, nb_error *err)
{
    int64_t count = nb_planned_value_count(weight);
    nb_weight_offsets at;
    size_t size_bytes = nb_shard_lay_out(&at, &weight->record, 1);
    uint8_t *bytes = nb_try_alloc(size_bytes, 1, weight->slot.name, err);
    bool ok = bytes && read_whole(bytes + at.values, weight->tensor, err) &&
              nb_check_codes(bytes + at.values, weight, 0, count, err) &&
              copy_scales(bytes, &at, weight, err);
    float *values = ok ? nb_try_alloc((size_t)count, sizeof *values, weight->slot.name, err) : NULL;
    if (values) {
        nb_weight view = nb_weight_record_view(&weight->record, &at, bytes, bytes);
        nb_weight_decode(values, &view, 0, count);
    }
    free(bytes);
    return values;
}
