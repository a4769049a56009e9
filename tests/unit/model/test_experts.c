/* Stacks of experts, from each layout that checkpoints have. tests/compare/expert_layouts.py passes
 * whole models and their adapters through transformers and PEFT. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "fixtures.h"
#include "model/adapter/peft.h"
#include "model/shards/digest.h"
#include "model/shards/pack/packer.h"
#include "support/suite.h"

#define LAYER "model.layers.0."
#define GATE_UP LAYER "mlp.experts.gate_up_proj"
#define DOWN LAYER "mlp.experts.down_proj"
#define ROUTER LAYER "mlp.gate.weight"
#define NF4 ", 'quantization_config': {'load_in_4bit': true, 'bnb_4bit_quant_type': 'nf4'}"
#define FP8 ", 'quantization_config': {'quant_method': 'fp8', 'weight_block_size': [64, 24]}"
#define MXFP4 ", 'quantization_config': {'quant_method': 'mxfp4'}"

/* F is more rows than are rearranged at a time, and no multiple of FP8's 64. */
enum { E = 2, D = 64, F = 288, PART_VALUES = F * D, STACK_VALUES = E * 2 * PART_VALUES };

static nb_model_config config;
static tensor_list tensors;
static nb_packed_model *model;
static nb_layer_weights layer;
static float values[STACK_VALUES];
static nb_error err;

static void configure(const char *family, const char *options)
{
    char *text =
        nb_format("{'model_type': '%s', 'num_hidden_layers': 1, 'num_key_value_heads': 2,"
                  " 'hidden_size': %d, 'intermediate_size': %d, 'moe_intermediate_size': %d,"
                  " 'num_local_experts': %d, 'num_experts_per_tok': 1%s}",
                  family, D, F, F, E, options);
    config = tiny_config(text);
    free(text);
}

static void make_fused(const char *family, const char *options)
{
    configure(family, options);
    tensors = model_tensors(&config, "BF16");
}

/* Leaves the layer's stack of gate and up in `values`. */
static bool load(nb_quant quant)
{
    nb_packed_model_free(model);
    save_tensors(&tensors, "model.safetensors");
    model = nb_packed_model_load(".", &config, quant, 2, NULL, &err);
    if (!model)
        return false;
    nb_model_weights *weights = view_weights(model, &config);
    layer = weights->layers[0];
    free(weights);
    nb_weight_decode(values, &layer.modules[NB_EXPERTS_GATE_UP], 0, STACK_VALUES);
    return true;
}

static void assert_values(const float *expected)
{
    int wrong_count = 0;
    for (int i = 0; i < STACK_VALUES; i++)
        wrong_count += values[i] != expected[i];
    ck_assert_int_eq(wrong_count, 0);
}

static void tear_down(void)
{
    nb_packed_model_free(model);
    model = NULL;
}

static json_t *digest(void)
{
    nb_model_plan *plan = nb_model_plan_open(".", &config, NB_QUANT_NONE, &err);
    ASSERT_OK(plan, err);
    json_t *result = nb_model_digest(plan, &err);
    nb_model_plan_free(plan);
    return result;
}

/* -- Floats -- */

/* Of Qwen3-MoE. Parts 0 to 3 are the rows of gate and up, in order. */
static nb_tensor_name part_name(int part, const char *suffix)
{
    return nb_spell_name(LAYER "mlp.experts.%d.%s_proj.weight%s", part / 2,
                         part % 2 ? "up" : "gate", suffix);
}

/* With the values of the fused tensor. Returns those of the last part. */
static uint16_t *separate_gate_and_up(void)
{
    uint16_t *fused = sample_values(GATE_UP, "BF16", STACK_VALUES), *last = NULL;
    remove_tensor(&tensors, GATE_UP);
    for (size_t part = 0; part < (size_t)2 * E; part++) {
        last = set_tensor(&tensors, part_name((int)part, "").text, "BF16", nb_matrix_shape(F, D));
        memcpy(last, fused + part * PART_VALUES, PART_VALUES * sizeof *fused);
    }
    free(fused);
    return last;
}

START_TEST(separate_experts_give_the_shards_and_the_digest_of_fused_ones)
{
    make_fused("qwen3_moe", "");
    ASSERT_OK(load((nb_quant)_i), err);
    nb_packed_model *fused = model;
    json_t *fused_digest = digest();
    model = NULL;

    make_fused("qwen3_moe", "");
    separate_gate_and_up();
    ASSERT_OK(load((nb_quant)_i), err);
    json_t *separate_digest = digest();

    assert_same_shards(fused, model);
    ck_assert(fused_digest && json_equal(fused_digest, separate_digest));
    ck_assert_int_eq(layer.constants[NB_ROUTER].format, NB_WEIGHT_BF16);
    ck_assert_uint_eq(model->shards[1].size_bytes,
                      nb_expected_shard_bytes(&config, (nb_quant)_i, 1));
    json_decref(fused_digest);
    json_decref(separate_digest);
    nb_packed_model_free(fused);
}
END_TEST

START_TEST(faulty_expert_is_refused_by_its_own_name)
{
    make_fused("qwen3_moe", "");
    separate_gate_and_up()[5] = 0x7fc0;
    ASSERT_REFUSED(load(NB_QUANT_NF4), err, "NaN value in " LAYER "mlp.experts.1.up_proj.weight");

    make_fused("qwen3_moe", "");
    separate_gate_and_up();
    remove_tensor(&tensors, part_name(2, "").text);
    ASSERT_REFUSED(load(NB_QUANT_NF4), err, "lack " LAYER "mlp.experts.1.gate_proj.weight");

    make_fused("qwen3_moe", "");
    separate_gate_and_up();
    set_tensor(&tensors, part_name(1, "").text, "F16", nb_matrix_shape(F, D));
    ASSERT_REFUSED(load(NB_QUANT_NF4), err, "experts.0.up_proj.weight is stored in another type");
}
END_TEST

/* In gpt-oss, the stored output of a row of the stack. */
static int64_t interleaved(int64_t row)
{
    return row % F * 2 + row / F % 2;
}

START_TEST(gpt_oss_is_transposed_and_has_gate_and_up_taken_apart)
{
    make_fused("gpt_oss", "");
    ASSERT_OK(load(NB_QUANT_NONE), err);
    uint16_t *gate_up = sample_values(GATE_UP, "BF16", STACK_VALUES);
    uint16_t *down = sample_values(DOWN, "BF16", STACK_VALUES / 2);
    uint16_t *bias = sample_values(GATE_UP "_bias", "BF16", STACK_VALUES / D);
    const uint16_t *packed_bias = layer.biases[NB_EXPERTS_GATE_UP].values;
    const uint16_t *packed_down = layer.modules[NB_EXPERTS_DOWN].values;

    int wrong_count = 0;
    for (int64_t i = 0; i < STACK_VALUES; i++) {
        int64_t row = i / D, e = row / F / 2;
        wrong_count +=
            values[i] != nb_bf16_to_float(gate_up[(e * D + i % D) * 2 * F + interleaved(row)]);
        wrong_count += packed_bias[row] != bias[e * 2 * F + interleaved(row)];
    }
    for (int64_t i = 0; i < STACK_VALUES / 2; i++)
        wrong_count += packed_down[i] != down[(i / PART_VALUES * F + i % F) * D + i / F % D];
    ck_assert_int_eq(wrong_count, 0);
    free(gate_up);
    free(down);
    free(bias);
}
END_TEST

/* -- Prequantized -- */

/* Returns the exponents of gate and up. */
static uint8_t *make_mxfp4(const char *options)
{
    make_fused("gpt_oss", options);
    remove_tensor(&tensors, GATE_UP);
    set_tensor(&tensors, GATE_UP "_blocks", "U8", (nb_shape){4, {E, (int64_t)2 * F, D / 32, 16}});
    uint8_t *exponents =
        set_tensor(&tensors, GATE_UP "_scales", "U8", (nb_shape){3, {E, (int64_t)2 * F, D / 32}});
    for (int i = 0; i < STACK_VALUES / 32; i++)
        exponents[i] = (uint8_t)(110 + i % 23);
    return exponents;
}

START_TEST(mxfp4_keeps_its_codes_while_quant_packs_the_other_modules)
{
    static const float magnitudes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    make_mxfp4(MXFP4);
    ASSERT_OK(load(NB_QUANT_NF4), err);
    uint8_t *codes = sample_values(GATE_UP "_blocks", "U8", STACK_VALUES / 2);

    int wrong_count = 0;
    for (int64_t i = 0; i < STACK_VALUES; i++) {
        int64_t row = i / D, stored = (row / F / 2 * 2 * F + interleaved(row)) * D + i % D;
        int code = codes[stored / 2] >> stored % 2 * 4 & 15;
        float magnitude = ldexpf(magnitudes[code & 7], (int)(110 + stored / 32 % 23) - 127);
        wrong_count += values[i] != (code & 8 ? -magnitude : magnitude);
    }
    ck_assert_int_eq(wrong_count, 0);
    ck_assert_str_eq(nb_packed_model_describe(model, &config).text, "NF4, with experts in MXFP4");
    free(codes);
}
END_TEST

START_TEST(faulty_mxfp4_is_refused)
{
    make_mxfp4(MXFP4)[7] = 255;
    ASSERT_REFUSED(load(NB_QUANT_NF4), err, "NaN value in " GATE_UP "_scales");
    make_mxfp4("");
    ASSERT_REFUSED(load(NB_QUANT_NF4), err, "the form of MXFP4, but config.json has no");
    make_mxfp4(MXFP4);
    set_tensor(&tensors, GATE_UP "_scales", "U8", (nb_shape){3, {E, F, D / 32}});
    ASSERT_REFUSED(load(NB_QUANT_NF4), err, "_scales as [2, 288, 2]");
    make_mxfp4(MXFP4);
    remove_tensor(&tensors, GATE_UP "_scales");
    ASSERT_REFUSED(load(NB_QUANT_NF4), err, "lack " GATE_UP "_scales");
    make_fused("gpt_oss", MXFP4);
    ASSERT_REFUSED(load(NB_QUANT_NF4), err, "no weight in . is");
}
END_TEST

START_TEST(random_gpt_oss_has_experts_in_mxfp4_of_the_usual_size)
{
    configure("gpt_oss", MXFP4);
    model = nb_packed_model_random(&config, NB_QUANT_NF4, 2, &err);
    ASSERT_OK(model, err);
    nb_model_weights *weights = view_weights(model, &config);
    const nb_weight *stack = &weights->layers[0].modules[NB_EXPERTS_GATE_UP];
    nb_weight_decode(values, stack, 0, STACK_VALUES);
    double sum = 0;
    for (int i = 0; i < STACK_VALUES; i++)
        sum += values[i] * values[i];
    ck_assert_int_eq(stack->format, NB_WEIGHT_MXFP4);
    ck_assert_double_eq_tol(sqrt(sum / STACK_VALUES), 0.02, 0.005);
    free(weights);
}
END_TEST

static const struct {
    bool is_fused;
    nb_shape scales;
    nb_fp8_block block;
} fp8_forms[] = {{false, {2, {5, 3}}, {64, 24}},
                 {false, {0}, {F, D}},
                 {false, {2, {F, 1}}, {1, D}},
                 {true, {3, {E, 9, 3}}, {64, 24}},
                 {true, {1, {E}}, {2 * F, D}}};

START_TEST(fp8_experts_keep_their_values_with_any_scales)
{
    bool is_fused = fp8_forms[_i].is_fused;
    nb_fp8_block block = fp8_forms[_i].block;
    make_fused("qwen3_moe", FP8);
    remove_tensor(&tensors, GATE_UP);
    int64_t tensor_count = is_fused ? 1 : 2 * E, count = STACK_VALUES / tensor_count;
    float *expected = nb_alloc(STACK_VALUES, sizeof *expected);
    for (int t = 0; t < tensor_count; t++) {
        nb_tensor_name name = is_fused ? nb_spell_name(GATE_UP) : part_name(t, "");
        uint8_t *codes =
            set_tensor(&tensors, name.text, "F8_E4M3",
                       is_fused ? (nb_shape){3, {E, (int64_t)2 * F, D}} : nb_matrix_shape(F, D));
        float *scales = set_tensor(&tensors, nb_spell_name("%s_scale_inv", name.text).text, "F32",
                                   fp8_forms[_i].scales);
        for (int64_t i = 0; i < count; i++) {
            codes[i] &= 0xf7; /* no NaN */
            int64_t grid_row = i / D / block.rows;
            expected[t * count + i] =
                nb_fp8_to_float(codes[i]) *
                scales[grid_row * NB_CEIL_DIV(D, block.cols) + i % D / block.cols];
        }
    }
    ASSERT_OK(load(NB_QUANT_NF4), err);
    ck_assert_int_eq(layer.modules[NB_EXPERTS_GATE_UP].format, NB_WEIGHT_FP8);
    assert_values(expected);
    free(expected);
}
END_TEST

/* Adds a weight in double-quantized NF4, and gives its values. */
static void set_nf4(float *out, const char *name, int64_t rows, int64_t cols, float offset)
{
    int64_t count = rows * cols;
    nb_weight w = {.format = NB_WEIGHT_NF4, .rows = rows, .cols = cols, .scale_offset = offset};
#define SET(suffix, dtype, size) \
    set_tensor(&tensors, nb_spell_name("%s" suffix, name).text, dtype, nb_vector_shape(size))
    w.values = set_tensor(&tensors, name, "U8", nb_matrix_shape(count / 2, 1));
    w.scale_codes = SET(".absmax", "U8", count / 64);
    w.scale_levels = SET(".nested_quant_map", "F32", 256);
    w.group_scales = SET(".nested_absmax", "F32", NB_CEIL_DIV(count / 64, 256));
    memcpy(SET(".quant_map", "F32", 16), nb_nf4_levels, sizeof nb_nf4_levels);
    json_t *state = json_pack("{ss s[II] si si sf}", "quant_type", "nf4", "shape", (json_int_t)rows,
                              (json_int_t)cols, "blocksize", 64, "nested_blocksize", 256,
                              "nested_offset", (double)offset);
    size_t size_bytes = json_dumpb(state, NULL, 0, 0);
    json_dumpb(state, SET(".quant_state.bitsandbytes__nf4", "U8", (int64_t)size_bytes), size_bytes,
               0);
#undef SET
    json_decref(state);
    nb_weight_decode(out, &w, 0, count);
}

START_TEST(nf4_experts_and_their_router_keep_their_values)
{
    make_fused("qwen3_moe", NF4);
    remove_tensor(&tensors, GATE_UP);
    float *expected = nb_alloc(STACK_VALUES, sizeof *expected), router[E * D];
    for (int64_t part = 0; part < (int64_t)2 * E; part++)
        set_nf4(expected + part * PART_VALUES, part_name((int)part, "").text, F, D,
                (float)part / 8);
    set_nf4(router, ROUTER, E, D, 0.5F);

    ASSERT_OK(load(NB_QUANT_NONE), err);

    ck_assert_int_eq(layer.modules[NB_EXPERTS_GATE_UP].format, NB_WEIGHT_NF4);
    assert_values(expected);
    ck_assert_int_eq(layer.constants[NB_ROUTER].format, NB_WEIGHT_F32);
    ck_assert_mem_eq(layer.constants[NB_ROUTER].values, router, sizeof router);
    /* bitsandbytes cannot quantize a stack, so that is done here. */
    ck_assert_int_eq(layer.modules[NB_EXPERTS_DOWN].format, NB_WEIGHT_NF4);
    ck_assert(strstr(nb_packed_model_describe(model, &config).text, "but for the experts"));
    free(expected);
}
END_TEST

START_TEST(experts_of_a_bitsandbytes_checkpoint_are_expected_as_floats)
{
    make_fused("qwen3_moe", NF4);
    nb_slot slots[NB_MAX_SHARD_WEIGHTS];
    int count = nb_shard_slots(slots, &config, 1);
    for (const nb_slot *slot = slots; slot < slots + count; slot++)
        if (slot->role == NB_ROLE_LINEAR && !nb_slot_is_stack(slot))
            set_nf4(values, slot->name, slot->rows, slot->cols, 0);
    config.stored.is_double_quantized = true;
    size_t stored_bytes = 0;
    for (size_t i = 0; i < tensors.count; i++)
        stored_bytes += nb_size_to_write(&tensors.items[i]);

    ASSERT_OK(load(NB_QUANT_NF4), err);

    ck_assert_uint_eq(nb_expected_shard_bytes(&config, NB_QUANT_NF4, 1),
                      model->shards[1].size_bytes);
    /* Shards have headers and padding, which count in so small a model. */
    ck_assert_double_eq_tol((double)nb_expected_download_bytes(&config) / (double)stored_bytes, 1,
                            0.05);
}
END_TEST

/* -- Adapters -- */

static nb_adapter *new_adapter(nb_list targets)
{
    nb_lora lora = {.rank = 3, .alpha = 3};
    ASSERT_OK(nb_lora_set_targets(&lora, &config, targets, &err), err);
    nb_adapter *adapter = nb_adapter_zeroed(&lora, &config, &err);
    ASSERT_OK(adapter, err);
    for (int64_t i = 0; i < adapter->value_count; i++)
        adapter->values[i] = (float)i;
    return adapter;
}

START_TEST(only_an_adapter_that_names_the_experts_has_them)
{
    configure("mixtral", "");
    nb_lora lora = {.rank = 1, .dropout = 0.1};
    ASSERT_OK(nb_lora_set_targets(&lora, &config, NB_LIST("all-linear"), &err), err);
    ASSERT_OK(nb_lora_check(&lora, &config, &err), err);
    ASSERT_OK(nb_lora_set_targets(&lora, &config, NB_LIST("experts", "all-linear"), &err), err);
    char *names = nb_lora_target_names(&lora, &config);
    ck_assert_str_eq(names,
                     "q_proj, k_proj, v_proj, o_proj, experts.gate_up_proj, experts.down_proj");
    free(names);
    ASSERT_REFUSED(nb_adapter_zeroed(&lora, &config, &err), err, "set --lora-dropout to 0");
    ASSERT_REFUSED(nb_lora_set_targets(&lora, &config, NB_LIST("gate_proj"), &err), err,
                   "gate_proj only within its routed experts");
    config = tiny_config("{}");
    ASSERT_REFUSED(nb_lora_set_targets(&lora, &config, NB_LIST("experts"), &err), err,
                   "\"experts\" is not a module");
}
END_TEST

static const char *const stack_targets[] = {"experts", "experts.gate_up_proj", "experts.down_proj"};

START_TEST(adapter_on_experts_is_read_back_and_its_files_have_its_hash)
{
    configure("gpt_oss", "");
    nb_adapter *adapter = new_adapter(NB_LIST("o_proj", stack_targets[_i]));
    ASSERT_OK(nb_peft_write(".", adapter, &config, "base", NULL, &err), err);

    nb_adapter *read = nb_peft_read(".", &config, &err);
    ASSERT_OK(read, err);
    nb_hash hash;
    ASSERT_OK(nb_peft_hash(&hash, ".", &err), err);

    ck_assert(nb_module_sets_equal(&read->lora.targets, &adapter->lora.targets));
    ck_assert_mem_eq(read->values, adapter->values, (size_t)adapter->value_count * sizeof(float));
    ck_assert(nb_hash_equal(hash, nb_adapter_hash(adapter)));
    nb_adapter_free(read);
    nb_adapter_free(adapter);
}
END_TEST

START_TEST(peft_has_the_expert_fastest_and_gpt_oss_interleaved)
{
    configure("gpt_oss", "");
    nb_adapter *adapter = new_adapter(NB_LIST("experts"));
    const nb_parameter *b = &adapter->parameters.items[1];
    ck_assert_str_eq(b->name.text, NB_PEFT_PREFIX LAYER "mlp.experts.base_layer.lora_B.weight");
    float *peft = nb_adapter_peft_values(adapter, b);
    /* PEFT's [output 5, rank 2, expert 1] is of that expert's third row of up. */
    ck_assert_float_eq(peft[(5 * 3 + 2) * E + 1],
                       adapter->values[b->offset + (3 * F + 2) * b->cols + 2]);
    free(peft);
    nb_adapter_free(adapter);
}
END_TEST

static const struct {
    const char *options, *words;
} foreign_adapters[] = {
    {"'target_parameters': ['gate.weight']", "target_parameters has gate.weight"},
    {"'target_parameters': ['gate_up_proj', 'down_proj'], 'rank_pattern': {'.*\\\\.gate_up_proj': "
     "6}",
     "names the experts' projections; train with LoraConfig(target_modules=[\"q_proj\", "
     "\"k_proj\", \"v_proj\", \"o_proj\"])"},
    {"'target_modules': 'all-linear'", "target_parameters; train with LoraConfig("},
    {"'target_parameters': 'down_proj'", "must be a list"},
    {"'target_modules': ['gate_proj', 'up_proj', 'down_proj']", "only through target_parameters"},
    {"'target_parameters': ['down_proj']", "only through target_parameters"},
};

START_TEST(adapter_whose_options_do_not_name_its_stacks_is_refused)
{
    configure("qwen3_moe", "");
    nb_adapter *adapter = new_adapter(NB_LIST("experts"));
    ASSERT_OK(nb_peft_write(".", adapter, &config, "base", NULL, &err), err);
    nb_adapter_free(adapter);
    char *text = nb_format("{'peft_type': 'LORA', 'r': 3, %s}", foreign_adapters[_i].options);
    write_json(NB_PEFT_CONFIG_FILE, text);
    free(text);
    ASSERT_REFUSED(nb_peft_read(".", &config, &err), err, foreign_adapters[_i].words);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, NULL, tear_down);
    tcase_add_loop_test(tests, separate_experts_give_the_shards_and_the_digest_of_fused_ones,
                        NB_QUANT_NF4, NB_QUANT_FP8 + 1);
    tcase_add_test(tests, faulty_expert_is_refused_by_its_own_name);
    tcase_add_test(tests, gpt_oss_is_transposed_and_has_gate_and_up_taken_apart);
    tcase_add_test(tests, mxfp4_keeps_its_codes_while_quant_packs_the_other_modules);
    tcase_add_test(tests, faulty_mxfp4_is_refused);
    tcase_add_test(tests, random_gpt_oss_has_experts_in_mxfp4_of_the_usual_size);
    tcase_add_loop_test(tests, fp8_experts_keep_their_values_with_any_scales, 0,
                        NB_COUNT(fp8_forms));
    tcase_add_test(tests, nf4_experts_and_their_router_keep_their_values);
    tcase_add_test(tests, experts_of_a_bitsandbytes_checkpoint_are_expected_as_floats);
    tcase_add_test(tests, only_an_adapter_that_names_the_experts_has_them);
    tcase_add_loop_test(tests, adapter_on_experts_is_read_back_and_its_files_have_its_hash, 0,
                        NB_COUNT(stack_targets));
    tcase_add_test(tests, peft_has_the_expert_fastest_and_gpt_oss_interleaved);
    tcase_add_loop_test(tests, adapter_whose_options_do_not_name_its_stacks_is_refused, 0,
                        NB_COUNT(foreign_adapters));
}
