/* Finds and checks the tensors that scale a prequantized weight. */
#include "model/shards/pack/prequantized.h"

#include <float.h>
#include <stdio.h>
#include <string.h>

#include "model/config/fields.h"
#include "model/formats/floats.h"
#include "model/formats/nf4.h"
#include "model/shards/pack/records.h"

#define REMEDY "; download or export the model again"
#define OTHER_MODEL "; use the 16-bit model, or one in bitsandbytes' NF4 or in FP8 E4M3"

enum { MAX_STATE_BYTES = 4096, MAX_BLOCK_SIZE = 4096, MAX_MATRIX_SIZE = 1 << 22 };

/* A weight, and the checkpoint in which the names of its scales start with its own. */
typedef struct {
    nb_weight_plan *weight;
    nb_tensor_files *checkpoint;
} stored_weight;

static const nb_stored_tensor *take(stored_weight stored, const char *suffix)
{
    char name[sizeof stored.weight->slot.name + 64];
    snprintf(name, sizeof name, "%s%s", stored.weight->tensor->name, suffix);
    return nb_tensor_files_take(stored.checkpoint, name);
}

static bool fail_for_lack_of(stored_weight stored, const char *suffix, nb_error *err)
{
    const nb_stored_tensor *codes = stored.weight->tensor;
    return nb_fail(err, "%s holds %s quantized, but the weights lack %s%s" REMEDY,
                   codes->file->path, codes->name, codes->name, suffix);
}

static bool has_type(const nb_stored_tensor *tensor, const char *dtype)
{
    return strcmp(tensor->dtype, dtype) == 0;
}

/* -- Planning NF4 -- */

#define NF4_STATE ".quant_state.bitsandbytes__nf4"

static const nb_stored_tensor *take_vector(stored_weight stored, const char *suffix,
                                           const char *dtype, int64_t count, nb_error *err)
{
    const nb_stored_tensor *tensor = take(stored, suffix);
    nb_shape shape = {1, {count}};
    if (!tensor)
        fail_for_lack_of(stored, suffix, err);
    else if (!has_type(tensor, dtype) || !nb_shape_equal(&tensor->shape, &shape))
        nb_fail(err, "%s holds %s as %s %s, but its weight needs %s %s" REMEDY, tensor->file->path,
                tensor->name, tensor->dtype, nb_shape_format(&tensor->shape).text, dtype,
                nb_shape_format(&shape).text);
    else
        return tensor;
    return NULL;
}

static bool parse_state(nb_weight_plan *weight, json_t *state, nb_error *err)
{
    nb_stored_scales *scales = &weight->scales;
    const char *type = nb_json_text(state, "quant_type");
    if (!type || strcmp(type, "nf4") != 0)
        return nb_fail(err, "quant_type is not nf4" OTHER_MODEL);
    json_int_t rows, cols;
    if (json_unpack(state, "{s:[II!]}", "shape", &rows, &cols) != 0 || rows != weight->slot.rows ||
        cols != weight->slot.cols)
        return nb_fail(err,
                       "shape is not [%u, %u]; check that config.json and the weights belong to "
                       "the same model",
                       weight->slot.rows, weight->slot.cols);
    if (!nb_field_require(state, "blocksize", err) ||
        !nb_field_integer(&scales->block_values, state, "blocksize", 1, MAX_BLOCK_SIZE, err))
        return false;
    if (scales->block_values % NB_NF4_BLOCK_VALUES != 0 &&
        scales->block_values != NB_NF4_SHORT_BLOCK_VALUES)
        return nb_fail(err,
                       "blocksize %d is not supported; use a model with %d or a multiple of %d",
                       scales->block_values, NB_NF4_SHORT_BLOCK_VALUES, NB_NF4_BLOCK_VALUES);
    if (!nb_json_get(state, "nested_blocksize"))
        return true;
    double offset = 0;
    bool ok = nb_field_integer(&scales->group_blocks, state, "nested_blocksize", 1, MAX_BLOCK_SIZE,
                               err) &&
              nb_field_require(state, "nested_offset", err) &&
              nb_field_number(&offset, state, "nested_offset", -FLT_MAX, FLT_MAX, err);
    scales->offset = (float)offset;
    return ok;
}

/* The caller releases it. */
static json_t *load_state(const nb_stored_tensor *tensor, nb_error *err)
{
    char text[MAX_STATE_BYTES];
    if (tensor->size_bytes > sizeof text) {
        nb_fail(err, "%s in %s is too long to be a quantization state" REMEDY, tensor->name,
                tensor->file->path);
        return NULL;
    }
    if (!nb_stored_tensor_read(text, tensor, 0, tensor->size_bytes, err))
        return NULL;
    json_t *state = nb_json_parse(text, tensor->size_bytes, 0, tensor->name, err);
    if (!state)
        nb_fail_at(err, "%s", tensor->file->path);
    return state;
}

static bool read_state(nb_weight_plan *weight, const nb_stored_tensor *tensor, nb_error *err)
{
    json_t *state = load_state(tensor, err);
    bool ok = state && (parse_state(weight, state, err) ||
                        nb_fail_at(err, "%s: %s", tensor->file->path, tensor->name));
    json_decref(state);
    return ok;
}

static bool check_levels(stored_weight stored, nb_error *err)
{
    float levels[NB_COUNT(nb_nf4_levels)];
    const nb_stored_tensor *map = take_vector(stored, ".quant_map", "F32", NB_COUNT(levels), err);
    if (!map || !nb_stored_tensor_read(levels, map, 0, sizeof levels, err))
        return false;
    for (size_t i = 0; i < NB_COUNT(levels); i++)
        if (levels[i] != nb_nf4_levels[i])
            return nb_fail(err, "%s in %s holds other levels than those of NF4" OTHER_MODEL,
                           map->name, map->file->path);
    return true;
}

static bool take_nf4_scales(stored_weight stored, nb_error *err)
{
    nb_stored_scales *scales = &stored.weight->scales;
    int64_t block_count = NB_CEIL_DIV(nb_planned_value_count(stored.weight), scales->block_values);
    bool is_nested = scales->group_blocks > 0;
    scales->blocks = take_vector(stored, ".absmax", is_nested ? "U8" : "F32", block_count, err);
    if (!scales->blocks || !is_nested)
        return scales->blocks != NULL;
    scales->levels = take_vector(stored, ".nested_quant_map", "F32", NB_NF4_SCALE_LEVEL_COUNT, err);
    if (scales->levels)
        scales->groups = take_vector(stored, ".nested_absmax", "F32",
                                     NB_CEIL_DIV(block_count, scales->group_blocks), err);
    return scales->groups != NULL;
}

static bool plan_nf4(stored_weight stored, nb_error *err)
{
    nb_weight_plan *weight = stored.weight;
    const nb_stored_tensor *codes = weight->tensor, *state = take(stored, NF4_STATE);
    if (!state)
        return fail_for_lack_of(stored, NF4_STATE, err);
    if (!read_state(weight, state, err) || !check_levels(stored, err) ||
        !take_nf4_scales(stored, err))
        return false;
    /* Kernels know nested scales of one size. Others are decoded, which is exact. */
    weight->record =
        nb_nf4_record(&weight->slot, weight->scales.block_values == NB_NF4_BLOCK_VALUES &&
                                         weight->scales.group_blocks == NB_NF4_GROUP_BLOCKS);
    if (weight->scales.block_values == NB_NF4_SHORT_BLOCK_VALUES)
        weight->record.block.cols = NB_NF4_SHORT_BLOCK_VALUES;
    size_t size_bytes = nb_weight_record_value_bytes(&weight->record);
    return codes->size_bytes == size_bytes ||
           nb_fail(err, "%s holds %zu bytes of %s, but its NF4 codes take %zu" REMEDY,
                   codes->file->path, codes->size_bytes, codes->name, size_bytes);
}

/* -- Planning FP8 -- */

static nb_shape grid_of(const nb_weight_record *record)
{
    return nb_matrix_shape(NB_CEIL_DIV((int64_t)record->rows, record->block.rows),
                           NB_CEIL_DIV((int64_t)record->cols, record->block.cols));
}

/* A grid of scales does not tell the size of its blocks, since those at the edges may be short. So
 * that comes from config.json, while scales by channel or tensor speak for themselves. */
static bool choose_block(nb_weight_plan *weight, nb_fp8_block stated, nb_error *err)
{
    const nb_stored_tensor *scales = weight->scales.blocks;
    nb_shape shape = scales->shape;
    nb_slot matrix = weight->slot;
    bool is_stack = nb_slot_is_stack(&weight->slot), has_grids = true;
    if (is_stack) { /* each expert has a grid of its own */
        matrix.rows = (uint32_t)nb_expert_outputs(&weight->slot);
        has_grids = shape.dim_count > 0 && shape.dims[0] == weight->slot.expert_count;
        shape.dim_count -= has_grids;
        memmove(shape.dims, shape.dims + 1, sizeof shape.dims - sizeof *shape.dims);
    }
    if (shape.dim_count < 2)
        shape = nb_matrix_shape(shape.dim_count ? shape.dims[0] : 1, 1);
    const nb_fp8_block blocks[] = {stated, {.rows = 1}, {0}};
    for (size_t i = 0; has_grids && i < NB_COUNT(blocks); i++) {
        nb_weight_record record = nb_fp8_record(&matrix, blocks[i]);
        nb_shape grid = grid_of(&record);
        if (nb_shape_equal(&shape, &grid)) {
            weight->scales.block_rows = record.block.rows;
            weight->record =
                is_stack ? nb_fp8_stack_record(&weight->slot, matrix.rows, record.block) : record;
            return true;
        }
    }
    nb_weight_record expected = nb_fp8_record(&matrix, stated);
    nb_shape grid = grid_of(&expected);
    return nb_fail(err,
                   "%s holds %s as %s, but config.json needs %s%s; check the block size in its "
                   "quantization_config",
                   scales->file->path, scales->name, nb_shape_format(&scales->shape).text,
                   nb_shape_format(&grid).text, is_stack ? " for each expert" : "");
}

static bool check_shape(const nb_stored_tensor *tensor, nb_shape shape, nb_error *err)
{
    return nb_shape_equal(&tensor->shape, &shape) ||
           nb_fail(err,
                   "%s holds %s as %s, but config.json needs %s; check that the two belong to "
                   "the same model",
                   tensor->file->path, tensor->name, nb_shape_format(&tensor->shape).text,
                   nb_shape_format(&shape).text);
}

static bool plan_fp8(stored_weight stored, nb_fp8_block block, nb_error *err)
{
    nb_weight_plan *weight = stored.weight;
    if (!check_shape(weight->tensor, weight->slot.shape, err))
        return false;
    /* Either multiplies the codes. */
    const nb_stored_tensor *scales = take(stored, "_scale_inv");
    weight->scales.blocks = scales = scales ? scales : take(stored, "_scale");
    if (!scales)
        return fail_for_lack_of(stored, "_scale or its _scale_inv", err);
    nb_weight_format format;
    return nb_float_format_of(&format, scales, err) && choose_block(weight, block, err);
}

bool nb_scales_activations(const char *tensor_name)
{
    static const char *const names[] = {".input_scale",
                                        ".input_scale_ub",
                                        ".input_zero_point",
                                        ".activation_scale",
                                        ".output_scale",
                                        ".q_scale",
                                        ".k_scale",
                                        ".v_scale",
                                        ".kv_scale",
                                        ".prob_scale",
                                        ".gate_up_proj_activation_scale",
                                        ".down_proj_activation_scale"};
    const char *last_part = strrchr(tensor_name, '.');
    for (size_t i = 0; last_part && i < NB_COUNT(names); i++)
        if (strcmp(last_part, names[i]) == 0)
            return true;
    return false;
}

/* -- Planning MXFP4 -- */

static bool plan_mxfp4(stored_weight stored, nb_error *err)
{
    nb_weight_plan *weight = stored.weight;
    const nb_slot *slot = &weight->slot;
    const nb_stored_tensor *codes = weight->tensor;
    int stem_length = (int)(strlen(codes->name) - strlen(NB_MXFP4_CODES));
    nb_tensor_name name = nb_spell_name("%.*s" NB_MXFP4_SCALES, stem_length, codes->name);
    const nb_stored_tensor *scales = nb_tensor_files_take(stored.checkpoint, name.text);
    if (!scales)
        return nb_fail(err, "%s holds %s, but the weights lack %s" REMEDY, codes->file->path,
                       codes->name, name.text);
    if (!has_type(codes, "U8") || !has_type(scales, "U8"))
        return nb_fail(err, "%s and its scales are %s and %s, but MXFP4 is stored as U8" REMEDY,
                       codes->name, codes->dtype, scales->dtype);
    weight->scales.blocks = scales;
    weight->record = nb_mxfp4_record(slot);
    int64_t count = slot->expert_count, outputs = nb_expert_outputs(slot);
    int64_t row_blocks = slot->cols / NB_MXFP4_BLOCK_VALUES;
    return check_shape(codes,
                       (nb_shape){4, {count, outputs, row_blocks, NB_MXFP4_BLOCK_VALUES / 2}},
                       err) &&
           check_shape(scales, (nb_shape){3, {count, outputs, row_blocks}}, err);
}

/* -- Planning any of them -- */

/* NB_WEIGHT_ABSENT for a tensor that is not quantized, or not in a way that nibble knows. */
static nb_weight_format quantized_format(stored_weight stored)
{
    const char *last_word = strrchr(stored.weight->tensor->name, '_');
    if (nb_slot_is_stack(&stored.weight->slot) && last_word &&
        strcmp(last_word, NB_MXFP4_CODES) == 0)
        return NB_WEIGHT_MXFP4;
    if (has_type(stored.weight->tensor, "F8_E4M3"))
        return NB_WEIGHT_FP8;
    /* Not by the type: quant_storage labels the same bytes as any. */
    const nb_shape *shape = &stored.weight->tensor->shape;
    bool is_column = shape->dim_count == 2 && shape->dims[1] == 1 && stored.weight->slot.cols > 1;
    return is_column || take(stored, NF4_STATE) ? NB_WEIGHT_NF4 : NB_WEIGHT_ABSENT;
}

bool nb_plan_prequantized(nb_weight_plan *weight, nb_tensor_files *checkpoint,
                          const nb_model_config *config, nb_error *err)
{
    stored_weight stored = {weight, checkpoint};
    const char *path = weight->tensor->file->path, *name = weight->tensor->name;
    if (take(stored, ".quant_state.bitsandbytes__fp4"))
        return nb_fail(err, "%s holds %s in FP4, which is not supported" OTHER_MODEL, path, name);
    nb_weight_format format = quantized_format(stored);
    if (format == NB_WEIGHT_ABSENT)
        return true;
    const char *format_name = nb_weight_format_name(format);
    if (!nb_slot_may_be_quantized(&weight->slot) && !nb_slot_routes(&weight->slot))
        return nb_fail(err,
                       "%s holds %s in %s, but only linear modules may be quantized; use a model "
                       "that leaves it in 16 bits",
                       path, name, format_name);
    if (weight->slot.is_transposed && format != NB_WEIGHT_MXFP4)
        return nb_fail(err,
                       "%s holds %s in %s, which is not supported for transposed experts; use the "
                       "model in MXFP4 or in 16 bits",
                       path, name, format_name);
    bool is_stated = format == NB_WEIGHT_MXFP4 ? config->stored.has_mxfp4_experts
                                               : format == config->stored.linear_format;
    if (!is_stated)
        return nb_fail(
            err,
            "%s holds %s as %s %s, the form of %s, but config.json has no "
            "quantization_config for that; use the config.json that came with the weights",
            path, name, weight->tensor->dtype, nb_shape_format(&weight->tensor->shape).text,
            format_name);
    weight->source_format = format;
    if (format == NB_WEIGHT_MXFP4)
        return plan_mxfp4(stored, err);
    return format == NB_WEIGHT_NF4 ? plan_nf4(stored, err)
                                   : plan_fp8(stored, config->stored.block, err);
}

/* Each part has nested scales of its own, so NF4 is held with plain ones, which is exact. */
bool nb_plan_prequantized_stack(nb_weight_plan *stack, nb_error *err)
{
    const nb_weight_plan *first = stack->parts;
    if (stack->source_format == NB_WEIGHT_FP8) {
        stack->record = nb_fp8_stack_record(&stack->slot, first->slot.rows, first->record.block);
    } else {
        stack->record = nb_nf4_record(&stack->slot, false);
        stack->record.block = first->record.block;
        if (nb_planned_value_count(first) % nb_weight_record_block_values(&stack->record) != 0)
            return nb_fail(err,
                           "%s ends within a block of NF4, which is not supported for experts; "
                           "use the 16-bit model",
                           first->tensor->name);
    }
    for (int32_t i = 0; i < stack->part_count; i++) {
        stack->parts[i].record.is_double_quantized = false;
        stack->parts[i].record.block = stack->record.block;
    }
    return true;
}

/* The shape that NF4 codes stand for; zeros if their state has none. */
static bool read_nf4_shape(nb_shape *shape, const nb_stored_tensor *tensor, nb_error *err)
{
    json_t *state = load_state(tensor, err);
    if (!state)
        return false;
    json_int_t rows, cols;
    bool is_matrix = json_unpack(state, "{s:[II!]}", "shape", &rows, &cols) == 0;
    *shape = is_matrix ? nb_matrix_shape(rows, cols) : (nb_shape){0};
    json_decref(state);
    return true;
}

/* False unless the shape is that of a matrix, or of a stack of experts with a matrix each. */
static bool shape_linear_slot(nb_slot *slot, nb_shape shape)
{
    bool is_stack = shape.dim_count == 3;
    if (shape.dim_count != 2 && !is_stack)
        return false;
    for (int i = 0; i < shape.dim_count; i++)
        if (shape.dims[i] < 1 || shape.dims[i] > MAX_MATRIX_SIZE)
            return false;
    int64_t rows = is_stack ? shape.dims[0] * shape.dims[1] : shape.dims[0];
    *slot = (nb_slot){.role = NB_ROLE_LINEAR,
                      .shape = shape,
                      .rows = (uint32_t)rows,
                      .cols = (uint32_t)shape.dims[shape.dim_count - 1],
                      .expert_count = is_stack ? (int32_t)shape.dims[0] : 0};
    return rows <= MAX_MATRIX_SIZE;
}

bool nb_plan_other_prequantized(nb_weight_plan *weight, const nb_stored_tensor *tensor,
                                nb_tensor_files *checkpoint, const nb_model_config *config,
                                nb_error *err)
{
    *weight = (nb_weight_plan){.tensor = tensor};
    const nb_stored_tensor *state = take((stored_weight){weight, checkpoint}, NF4_STATE);
    if (!state && !has_type(tensor, "F8_E4M3"))
        return true;
    nb_shape shape = tensor->shape;
    if (state && !read_nf4_shape(&shape, state, err))
        return false;
    if (!shape_linear_slot(&weight->slot, shape) ||
        strlen(tensor->name) >= sizeof weight->slot.name)
        return nb_fail(err, "%s holds %.200s quantized, but it is no linear module's weight" REMEDY,
                       tensor->file->path, tensor->name);
    memcpy(weight->slot.name, tensor->name, strlen(tensor->name));
    return nb_plan_prequantized(weight, checkpoint, config, err);
}

bool nb_scales_weight(const nb_stored_tensor *tensor, const nb_stored_tensor *codes)
{
    size_t length = strlen(codes->name);
    return strncmp(tensor->name, codes->name, length) == 0 &&
           (tensor->name[length] == '.' ||
            strncmp(tensor->name + length, "_scale", strlen("_scale")) == 0);
}
