/* An input is a prequantized model: its config.json, the types and shapes of its tensors, and the
 * quantization state of an NF4 weight. Offsets and values are supplied, so that a tensor can change
 * its shape and the file stays sound. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "model/config_reader.h"
#include "model/formats/nf4.h"
#include "model/shards/pack/packer.h"
#include "model/shards/pack/prequantized.h"
#include "support/fuzz.h"

#define LAYER "model.layers.0."
#define UP LAYER "mlp.up_proj.weight"
#define STATE_SUFFIX ".quant_state.bitsandbytes__nf4"
#define STATE UP STATE_SUFFIX

enum { MAX_TENSOR_BYTES = 1 << 14 };

/* 0 for a tensor that is too large to supply. */
static size_t size_of(const char *dtype, const json_t *shape)
{
    size_t size_bytes = strstr(dtype, "32") ? 4 : strstr(dtype, "16") ? 2 : 1;
    for (size_t i = 0; i < json_array_size(shape); i++) {
        json_int_t size = json_integer_value(json_array_get(shape, i));
        if (size < 0 || size > MAX_TENSOR_BYTES || (size_bytes *= (size_t)size) > MAX_TENSOR_BYTES)
            return 0;
    }
    return size_bytes;
}

/* `form` is a type and then the sizes. Returns the tensor's entry in the header. */
static json_t *add_tensor(nb_buffer *data, const char *name, json_t *form, nb_fuzz_bytes state)
{
    const char *dtype = json_string_value(json_array_get(form, 0));
    dtype = dtype ? dtype : "BF16";
    json_t *shape = json_array();
    for (size_t i = 1; i < json_array_size(form); i++)
        json_array_append(shape, json_array_get(form, i));
    size_t start = data->size, size_bytes = size_of(dtype, shape);

    if (strstr(name, STATE_SUFFIX) && json_array_size(shape) == 0) {
        json_array_append_new(shape, json_integer((json_int_t)state.size));
        nb_buffer_append(data, state.data, state.size);
    } else if (strstr(name, ".quant_map") && size_bytes == sizeof nb_nf4_levels) {
        nb_buffer_append(data, nb_nf4_levels, size_bytes);
    } else { /* finite in every type */
        uint8_t *bytes = nb_buffer_extend(data, size_bytes);
        for (size_t i = 0; i < size_bytes; i++)
            bytes[i] = (uint8_t)(i * 37 & 0xbf);
    }
    return json_pack("{ss so s[II]}", "dtype", dtype, "shape", shape, "data_offsets",
                     (json_int_t)start, (json_int_t)data->size);
}

static void write_weights(nb_fuzz_bytes listing, nb_fuzz_bytes state)
{
    json_t *forms = json_loadb((const char *)listing.data, listing.size, 0, NULL), *form;
    json_t *header = json_object();
    nb_buffer data = {0};
    const char *name;
    json_object_foreach (forms, name, form)
        json_object_set_new(header, name, add_tensor(&data, name, form, state));
    char *text = json_dumps(header, JSON_COMPACT);
    NB_ASSERT(text);
    nb_fuzz_write_safetensors(NB_WEIGHTS_FILE, (nb_fuzz_bytes){(uint8_t *)text, strlen(text)},
                              (nb_fuzz_bytes){(uint8_t *)data.data, data.size});
    free(text);
    nb_buffer_free(&data);
    json_decref(header);
    json_decref(forms);
}

static int64_t count_values(const nb_stored_tensor *tensor)
{
    int64_t count = 1;
    for (int i = 0; i < tensor->shape.dim_count; i++)
        count *= tensor->shape.dims[i];
    return count;
}

/* A shard pads its arrays, so ASan would miss a tensor that is a little too long or too short. */
static void check_sizes(const nb_weight_plan *plan)
{
    const nb_stored_scales *scales = &plan->scales;
    NB_ASSERT(plan->tensor->size_bytes == nb_weight_record_value_bytes(&plan->record));
    int64_t value_count = (int64_t)plan->slot.rows * plan->slot.cols;
    int64_t block_count = (int64_t)nb_weight_record_block_count(&plan->record);
    if (plan->source_format == NB_WEIGHT_NF4)
        block_count = NB_CEIL_DIV(value_count, scales->block_values);
    /* In a stack, a block of FP8 may become several. */
    bool is_split =
        plan->source_format == NB_WEIGHT_FP8 && scales->block_rows > plan->record.block.rows;
    NB_ASSERT(is_split ? count_values(scales->blocks) <= block_count
                       : count_values(scales->blocks) == block_count);
    if (scales->group_blocks)
        NB_ASSERT(count_values(scales->groups) == NB_CEIL_DIV(block_count, scales->group_blocks) &&
                  count_values(scales->levels) == NB_NF4_SCALE_LEVEL_COUNT);
}

/* Alone in its allocation, where ASan sees a stray access sooner than in a shard. */
static bool decode_weight(const nb_weight_plan *plan, nb_error *err)
{
    for (int32_t i = 0; i < plan->part_count && nb_is_quantized(plan->source_format); i++)
        check_sizes(&plan->parts[i]);
    if (!plan->parts && nb_is_quantized(plan->source_format))
        check_sizes(plan);
    nb_weight weight;
    void *memory = nb_pack_weight(&weight, plan, 1, err);
    if (!memory)
        return false;
    float *values = nb_alloc((size_t)(weight.rows * weight.cols), sizeof *values);
    nb_weight_decode(values, &weight, 0, weight.rows * weight.cols);
    free(values);
    free(memory);
    return true;
}

/* A worker accepts whatever a server packs. */
static bool check_shard(const nb_model_plan *plan, const nb_model_config *config, int32_t index,
                        nb_error *err)
{
    static nb_model_weights weights;
    const nb_shard_plan *own = &plan->shards[index];
    for (int i = 0; i < own->weight_count; i++)
        if (nb_is_quantized(own->weights[i].record.format) && !decode_weight(&own->weights[i], err))
            return false;
    nb_shard shard;
    if (!nb_pack_shard(&shard, plan, index, 1, err))
        return false;
    bool is_sound = nb_shard_view(&weights, config, index, &shard, shard.data, err);
    NB_ASSERT(is_sound && shard.size_bytes == own->size_bytes);
    free((void *)shard.data);
    return true;
}

bool nb_fuzz_try(nb_fuzz_bytes input, nb_error *err)
{
    nb_fuzz_bytes text = nb_fuzz_take_part(&input), listing = nb_fuzz_take_part(&input);
    nb_model_config config;
    if (!nb_model_config_parse(&config, (const char *)text.data, text.size, "config.json", err))
        return false;
    write_weights(listing, input);
    nb_model_plan *plan = nb_model_plan_open(nb_fuzz_folder(), &config, NB_QUANT_NONE, err);
    bool ok = plan != NULL;
    for (int32_t i = 0; ok && i < plan->shard_count; i++)
        ok = check_shard(plan, &config, i, err);
    for (size_t i = 0; ok && i < plan->other_count; i++) { /* as an export reads them */
        nb_weight_plan other;
        ok = nb_plan_other_prequantized(&other, plan->others[i], plan->checkpoint, &config, err) &&
             (!nb_is_quantized(other.source_format) || decode_weight(&other, err));
    }
    nb_model_plan_free(plan);
    return ok;
}

/* A model of one layer, with `tensors` for its up_proj, which is [27, 10]. */
static void seed(const char *quantization, const char *tensors, const char *state)
{
    char *text = nb_format(
        "{'model_type': 'llama', 'vocab_size': 3, 'hidden_size': 10, 'intermediate_size': 27,"
        " 'num_hidden_layers': 1, 'num_attention_heads': 1, 'tie_word_embeddings': true,"
        " 'quantization_config': {%s}}" NB_FUZZ_SEPARATOR
        "{'model.embed_tokens.weight': ['BF16', 3, 10], 'model.norm.weight': ['F32', 10],"
        " '" LAYER "input_layernorm.weight': ['F16', 10],"
        " '" LAYER "post_attention_layernorm.weight': ['BF16', 10],"
        " '" LAYER "self_attn.q_proj.weight': ['BF16', 10, 10],"
        " '" LAYER "self_attn.k_proj.weight': ['BF16', 10, 10],"
        " '" LAYER "self_attn.v_proj.weight': ['BF16', 10, 10],"
        " '" LAYER "self_attn.o_proj.weight': ['BF16', 10, 10],"
        " '" LAYER "mlp.gate_proj.weight': ['BF16', 27, 10],"
        " '" LAYER "mlp.down_proj.weight': ['BF16', 10, 27], %s}" NB_FUZZ_SEPARATOR "%s",
        quantization, tensors, state);
    nb_fuzz_seed_text(text);
    free(text);
}

#define TEXT "model.language_model."
#define TOWER "model.visual.fc.weight"

/* A Qwen3.5 of one layer, with `tensors` for its up_proj and its vision tower. */
static void seed_multimodal(const char *quantization, const char *tensors, const char *state)
{
    char *text = nb_format(
        "{'model_type': 'qwen3_5', 'tie_word_embeddings': true, 'quantization_config': {%s},"
        " 'text_config': {'vocab_size': 3, 'hidden_size': 10, 'intermediate_size': 27,"
        " 'num_hidden_layers': 1, 'linear_num_key_heads': 1, 'linear_num_value_heads': 2,"
        " 'linear_key_head_dim': 2, 'linear_value_head_dim': 3}}" NB_FUZZ_SEPARATOR "{'" TEXT
        "embed_tokens.weight': ['BF16', 3, 10], '" TEXT "norm.weight': ['F16', 10],"
        " '" TEXT "layers.0.input_layernorm.weight': ['BF16', 10],"
        " '" TEXT "layers.0.post_attention_layernorm.weight': ['F32', 10],"
        " '" TEXT "layers.0.linear_attn.norm.weight': ['F32', 3],"
        " '" TEXT "layers.0.linear_attn.A_log': ['F32', 2],"
        " '" TEXT "layers.0.linear_attn.dt_bias': ['BF16', 2],"
        " '" TEXT "layers.0.linear_attn.conv1d.weight': ['BF16', 10, 1, 4],"
        " '" TEXT "layers.0.linear_attn.in_proj_qkv.weight': ['BF16', 10, 10],"
        " '" TEXT "layers.0.linear_attn.in_proj_z.weight': ['BF16', 6, 10],"
        " '" TEXT "layers.0.linear_attn.in_proj_b.weight': ['BF16', 2, 10],"
        " '" TEXT "layers.0.linear_attn.in_proj_a.weight': ['BF16', 2, 10],"
        " '" TEXT "layers.0.linear_attn.out_proj.weight': ['BF16', 10, 6],"
        " '" TEXT "layers.0.mlp.gate_proj.weight': ['BF16', 27, 10],"
        " '" TEXT
        "layers.0.mlp.down_proj.weight': ['BF16', 10, 27], 'mtp.norm.weight': ['BF16', 10],"
        " %s}" NB_FUZZ_SEPARATOR "%s",
        quantization, tensors, state);
    nb_fuzz_seed_text(text);
    free(text);
}

#define EXPERTS LAYER "mlp.experts."

/* A model of one layer with a single expert of width 32, with `tensors` for what routes and for the
 * expert. */
static void seed_experts(const char *family, const char *quantization, const char *tensors,
                         const char *state)
{
    char *text = nb_format(
        "{'model_type': '%s', 'vocab_size': 3, 'hidden_size': 32, 'intermediate_size': 32,"
        " 'num_hidden_layers': 1, 'num_attention_heads': 1, 'num_key_value_heads': 1, 'head_dim': "
        "2,"
        " 'attention_bias': false, 'num_local_experts': 1, 'num_experts_per_tok': 1,"
        " 'tie_word_embeddings': true, 'quantization_config': {%s}}" NB_FUZZ_SEPARATOR
        "{'model.embed_tokens.weight': ['BF16', 3, 32], 'model.norm.weight': ['BF16', 32],"
        " '" LAYER "input_layernorm.weight': ['BF16', 32],"
        " '" LAYER "post_attention_layernorm.weight': ['BF16', 32],"
        " '" LAYER "self_attn.q_proj.weight': ['BF16', 2, 32],"
        " '" LAYER "self_attn.k_proj.weight': ['BF16', 2, 32],"
        " '" LAYER "self_attn.v_proj.weight': ['BF16', 2, 32],"
        " '" LAYER "self_attn.o_proj.weight': ['BF16', 32, 2], %s}" NB_FUZZ_SEPARATOR "%s",
        family, quantization, tensors, state);
    nb_fuzz_seed_text(text);
    free(text);
}

#define NF4 "'load_in_4bit': true, 'bnb_4bit_quant_type': 'nf4'"
#define NF4_CODES "'" UP "': ['U8', 135, 1], '" STATE "': ['U8'], '" UP ".quant_map': ['F32', 16], "
#define NF4_STATE "{'quant_type': 'nf4', 'shape': [27, 10], "
#define FP8_CODES "'" UP "': ['F8_E4M3', 27, 10], "

#define TEXT_UP TEXT "layers.0.mlp.up_proj.weight"
#define WHOLE_NF4(name)                                                   \
    "'" name "': ['U8', 135, 1], '" name STATE_SUFFIX "': ['U8'], '" name \
    ".quant_map': ['F32', 16], '" name ".absmax': ['F32', 5]"
#define WHOLE_FP8(name) "'" name "': ['F8_E4M3', 27, 10], '" name "_scale_inv': ['BF16']"

#define EXPERT_NF4(name)                                                  \
    "'" name "': ['U8', 512, 1], '" name STATE_SUFFIX "': ['U8'], '" name \
    ".quant_map': ['F32', 16], '" name ".absmax': ['F32', 16], "
#define FP8_TENSOR(name, shape, scales) \
    "'" name "': ['F8_E4M3', " shape "], '" name "_scale_inv': ['F32', " scales "], "
#define ROUTER "'" LAYER "block_sparse_moe.gate.weight': ['BF16', 1, 32]"

void nb_fuzz_set_up(void)
{
    seed_experts("mixtral", NF4,
                 EXPERT_NF4(EXPERTS "0.w1.weight")
                     EXPERT_NF4(EXPERTS "0.w3.weight") "'" EXPERTS
                                                       "0.w2.weight': ['F16', 32, 32], " ROUTER,
                 "{'quant_type': 'nf4', 'shape': [32, 32], 'blocksize': 64}");
    seed_experts("mixtral", "'quant_method': 'fp8', 'weight_block_size': [12, 20]",
                 FP8_TENSOR(EXPERTS "gate_up_proj", "1, 64, 32", "1, 6, 2")
                     FP8_TENSOR(EXPERTS "0.w2.weight", "32, 32", "3, 2")
                         FP8_TENSOR(LAYER "mlp.gate.weight", "1, 32",
                                    "1, 2") "'lm_head.weight': ['BF16', 3, 32]",
                 "");
    seed_experts("gpt_oss", "'quant_method': 'mxfp4'",
                 "'" EXPERTS "gate_up_proj_blocks': ['U8', 1, 64, 1, 16],"
                 " '" EXPERTS "gate_up_proj_scales': ['U8', 1, 64, 1],"
                 " '" EXPERTS "gate_up_proj_bias': ['BF16', 1, 64],"
                 " '" EXPERTS "down_proj': ['F32', 1, 32, 32],"
                 " '" EXPERTS "down_proj_bias': ['BF16', 1, 32],"
                 " '" LAYER "mlp.router.weight': ['BF16', 1, 32],"
                 " '" LAYER "mlp.router.bias': ['BF16', 1], '" LAYER
                 "self_attn.sinks': ['BF16', 1]",
                 "");
    seed_multimodal(NF4, WHOLE_NF4(TEXT_UP) ", " WHOLE_NF4(TOWER), NF4_STATE "'blocksize': 64}");
    seed_multimodal("'quant_method': 'fp8'", WHOLE_FP8(TEXT_UP) ", " WHOLE_FP8(TOWER), "");
    seed(NF4, NF4_CODES "'" UP ".absmax': ['F32', 5]", NF4_STATE "'blocksize': 64}");
    seed(NF4,
         NF4_CODES "'" UP ".absmax': ['U8', 5], '" UP ".nested_absmax': ['F32', 1],"
                   " '" UP ".nested_quant_map': ['F32', 256]",
         NF4_STATE "'blocksize': 64, 'nested_blocksize': 256, 'nested_offset': 0.5}");
    seed(NF4,
         NF4_CODES "'" UP ".absmax': ['U8', 3], '" UP ".nested_absmax': ['F32', 2],"
                   " '" UP ".nested_quant_map': ['F32', 256]",
         NF4_STATE "'blocksize': 128, 'nested_blocksize': 2, 'nested_offset': 0.5}");
    seed("'quant_method': 'fp8', 'weight_block_size': [8, 4]",
         FP8_CODES "'" UP "_scale_inv': ['BF16', 4, 3]", "");
    seed("'quant_method': 'fbgemm_fp8'",
         FP8_CODES "'" UP "_scale': ['F32', 27, 1], 'lm_head.weight': ['F8_E4M3', 3, 10],"
                   " 'lm_head.weight_scale': ['F16'], 'lm_head.input_scale': ['F32', 1]",
         "");
}
