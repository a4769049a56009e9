/* The text model's linear modules as bitsandbytes stores them, and every other weight as it is.
 * That includes routed experts, for which transformers has no such form. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/parallel.h"
#include "model/export/dense.h"
#include "model/export/exporter.h"
#include "model/formats/nf4.h"

enum {
    PART_COUNT = 6,
    /* The state is JSON, padded with spaces: a file's header gives its size before the offset in it
     * is known. A multiple of 8 also keeps the tensors after it aligned. */
    STATE_BYTES = 256,
    PIECE_VALUES = 64 * NB_NF4_BLOCK_VALUES,
};

/* The tensors that stand for one weight. They point into the struct and into the weight. */
typedef struct {
    nb_tensor_to_write tensors[PART_COUNT];
    char names[PART_COUNT][NB_TENSOR_NAME_BYTES + 64];
    char state[STATE_BYTES];
} nf4_parts;

static void format_state(char state[STATE_BYTES], const nb_weight *w, nb_weight_format float_format)
{
    json_t *object =
        json_pack("{ss si ss s[II] si ss sf}", "quant_type", "nf4", "blocksize",
                  NB_NF4_BLOCK_VALUES, "dtype", nb_torch_dtype(float_format), "shape",
                  (json_int_t)w->rows, (json_int_t)w->cols, "nested_blocksize", NB_NF4_GROUP_BLOCKS,
                  "nested_dtype", "float32", "nested_offset", (double)w->scale_offset);
    memset(state, ' ', STATE_BYTES);
    size_t size_bytes = json_dumpb(object, state, STATE_BYTES, 0);
    NB_ASSERT(size_bytes > 0 && size_bytes <= STATE_BYTES);
    json_decref(object);
}

/* To declare the parts, the weight needs only its shape. */
static void list_parts(nf4_parts *parts, const nb_slot *slot, const nb_weight *w,
                       nb_weight_format float_format)
{
    int64_t value_count = w->rows * w->cols;
    int64_t block_count = NB_CEIL_DIV(value_count, NB_NF4_BLOCK_VALUES);
    int64_t group_count = NB_CEIL_DIV(block_count, NB_NF4_GROUP_BLOCKS);
    const nb_tensor_to_write suffixed[PART_COUNT] = {
        {".quant_map", "F32", nb_vector_shape(NB_COUNT(nb_nf4_levels)), nb_nf4_levels},
        {".nested_quant_map", "F32", nb_vector_shape(NB_NF4_SCALE_LEVEL_COUNT), w->scale_levels},
        {".nested_absmax", "F32", nb_vector_shape(group_count), w->group_scales},
        {".quant_state.bitsandbytes__nf4", "U8", nb_vector_shape(STATE_BYTES), parts->state},
        {".absmax", "U8", nb_vector_shape(block_count), w->scale_codes},
        {"", "U8", nb_matrix_shape(NB_CEIL_DIV(value_count, 2), 1), w->values}};
    for (int i = 0; i < PART_COUNT; i++) {
        snprintf(parts->names[i], sizeof parts->names[i], "%s%s", slot->name, suffixed[i].name);
        parts->tensors[i] = suffixed[i];
        parts->tensors[i].name = parts->names[i];
    }
    format_state(parts->state, w, float_format);
}

static void declare_weight(nb_exporter *exporter, const nb_slot *slot, void *context)
{
    (void)context;
    nf4_parts parts;
    list_parts(&parts, slot, &(nb_weight){.rows = slot->rows, .cols = slot->cols},
               nb_exporter_float_format(exporter));
    nb_weight_files_declare(exporter->files, parts.tensors, PART_COUNT);
}

static bool write_nf4(nb_exporter *exporter, const nb_slot *slot, const nb_weight *weight,
                      nb_error *err)
{
    nf4_parts parts;
    list_parts(&parts, slot, weight, nb_exporter_float_format(exporter));
    for (const nb_tensor_to_write *t = parts.tensors; t < parts.tensors + PART_COUNT; t++)
        if (!nb_weight_files_write(exporter->files, t->data, nb_size_to_write(t), err))
            return false;
    return true;
}

typedef struct {
    const nb_weight *weight;
    uint8_t *codes;
    float *scales;
} requantization;

static void requantize_piece(void *context, int64_t piece, int thread)
{
    (void)thread;
    const requantization *job = context;
    int64_t first = piece * PIECE_VALUES;
    int64_t count = NB_MIN(PIECE_VALUES, job->weight->rows * job->weight->cols - first);
    float values[PIECE_VALUES];
    nb_weight_decode(values, job->weight, first, count);
    nb_nf4_quantize_values(job->codes + first / 2, job->scales + first / NB_NF4_BLOCK_VALUES,
                           values, count);
}

/* For the weights of an FP8 checkpoint, which the packer leaves as they are. */
static bool requantize(nb_exporter *exporter, const nb_slot *slot, const nb_weight *source,
                       nb_error *err)
{
    int64_t value_count = source->rows * source->cols;
    int64_t block_count = NB_CEIL_DIV(value_count, NB_NF4_BLOCK_VALUES);
    size_t float_count = (size_t)(block_count + NB_CEIL_DIV(block_count, NB_NF4_GROUP_BLOCKS));
    size_t code_bytes = (size_t)(block_count + NB_CEIL_DIV(value_count, 2));
    float *scales = nb_try_alloc(float_count * sizeof(float) + code_bytes, 1, "a weight", err);
    if (!scales)
        return false;
    float levels[NB_NF4_SCALE_LEVEL_COUNT], *group_scales = scales + block_count;
    uint8_t *scale_codes = (uint8_t *)(scales + float_count), *codes = scale_codes + block_count;

    int thread_count = exporter->options.thread_count;
    nb_parallel_for(thread_count, NB_CEIL_DIV(value_count, PIECE_VALUES), requantize_piece,
                    &(requantization){source, codes, scales});
    nb_weight weight = {.format = NB_WEIGHT_NF4,
                        .rows = source->rows,
                        .cols = source->cols,
                        .values = codes,
                        .scale_codes = scale_codes,
                        .scale_levels = levels,
                        .group_scales = group_scales,
                        .scale_offset = nb_nf4_quantize_scales(scale_codes, levels, group_scales,
                                                               scales, block_count, thread_count)};
    bool ok = write_nf4(exporter, slot, &weight, err);
    free(scales);
    return ok;
}

static bool write_weight(nb_exporter *exporter, const nb_slot *slot, const nb_weight *weight,
                         void *context, nb_error *err)
{
    (void)context;
    return weight->format == NB_WEIGHT_NF4 ? write_nf4(exporter, slot, weight, err)
                                           : requantize(exporter, slot, weight, err);
}

static json_t *describe_quantization(const nb_model_config *config, nb_weight_format format)
{
    json_t *options = json_pack("{ss sb sb ss sb ss ss}", "quant_method", "bitsandbytes",
                                "load_in_4bit", true, "load_in_8bit", false, "bnb_4bit_quant_type",
                                "nf4", "bnb_4bit_use_double_quant", true, "bnb_4bit_quant_storage",
                                "uint8", "bnb_4bit_compute_dtype", nb_torch_dtype(format));
    const nb_checkpoint_layout *layout = &config->layout;
    const nb_experts_kind *experts = nb_find_experts(config);
    nb_mlp_beside beside = experts ? experts->beside : NB_NO_MLP;
    if (!layout->other_parts && beside == NB_NO_MLP)
        return options;
    /* A list replaces the usual exception for the head. transformers matches a name from the start
     * of a module's path, which has "model." or not by the class. */
    json_t *skipped = json_pack("[s]", "lm_head");
    if (beside != NB_NO_MLP) /* of what routes, only these are an nn.Linear */
        json_array_append_new(
            skipped, json_string(beside == NB_GATED_MLP ? "shared_expert_gate" : "router.proj"));
    for (const char *const *part = layout->other_parts; part && *part; part++) {
        json_array_append_new(skipped, json_string(*part));
        json_array_append_new(skipped, json_sprintf("model.%s", *part));
    }
    json_object_set_new(options, "llm_int8_skip_modules", skipped);
    return options;
}

static bool write_model(nb_exporter *exporter, nb_error *err)
{
    nb_weight_writer writer = {
        .leaves_experts = true, .declare = declare_weight, .write = write_weight};
    if (!nb_exporter_write_weights(exporter, &writer, err))
        return false;

    nb_weight_format format = nb_exporter_float_format(exporter);
    nb_exporter_set_option(exporter, "compression_config", NULL);
    nb_exporter_set_option(exporter, "quantization_config",
                           describe_quantization(&exporter->config, format));
    char *summary =
        nb_format("The linear weights of every layer%s in the double-quantized NF4 of "
                  "bitsandbytes, written by `nibble quantize`.",
                  nb_find_experts(&exporter->config) ? ", but for the routed experts," : "");
    bool ok = nb_exporter_finish(exporter, format,
                                 (nb_card){.kind = NB_CARD_QUANTIZED, .summary = summary}, err);
    free(summary);
    return ok;
}

static bool check_source(const nb_exporter *exporter, nb_error *err)
{
    nb_weight_format stored = exporter->config.stored.linear_format;
    if (stored == NB_WEIGHT_NF4)
        return nb_fail(err, "%s is an NF4 checkpoint already; use it as it is",
                       exporter->options.model);
    if (nb_find_experts(&exporter->config)) {
        if (stored == NB_WEIGHT_FP8 || exporter->config.stored.has_mxfp4_experts)
            return nb_fail(err,
                           "%s has its experts in %s, and transformers loads none in NF4, so the "
                           "result would be larger; use the model as it is",
                           exporter->options.model, stored == NB_WEIGHT_FP8 ? "FP8" : "MXFP4");
        nb_warn("transformers loads no routed experts in NF4, so they stay as they are and the "
                "result is hardly smaller; training packs them all the same");
    }
    if (stored == NB_WEIGHT_FP8)
        nb_warn("%s is in FP8, so its weights are rounded a second time; a 16-bit copy is better",
                exporter->options.model);
    nb_training_record record;
    nb_error ignored;
    if (nb_training_record_read(&record, nb_model_source_folder(exporter->source), &ignored) &&
        nb_training_record_is_on_quantized(&record))
        nb_warn(
            "%s was merged onto quantized weights, and rounding undoes much of such a finetune; "
            "serve the adapter beside the quantized base instead",
            exporter->options.model);
    nb_training_record_free(&record);
    return true;
}

/* A little more than the result. */
static size_t expected_bytes(const nb_model_config *config)
{
    nb_weight_format format = config->stored.float_format;
    nb_model_config result = *config;
    result.stored = (nb_stored_formats){
        .float_format = format, .linear_format = NB_WEIGHT_NF4, .is_double_quantized = true};
    return nb_expected_download_bytes(&result);
}

bool nb_export_nf4(const nb_export_options *options, nb_error *err)
{
    nb_exporter exporter;
    bool ok =
        nb_exporter_open(&exporter, options, err) && check_source(&exporter, err) &&
        nb_exporter_stage(&exporter, err) &&
        nb_exporter_open_base(&exporter, NB_QUANT_NF4, expected_bytes(&exporter.config), err) &&
        write_model(&exporter, err);
    nb_exporter_close(&exporter);
    return ok;
}
