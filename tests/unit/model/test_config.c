#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "fixtures.h"
#include "model/config/rope.h"
#include "model/config_reader.h"
#include "model/shards/shard_format.h"
#include "support/suite.h"

static json_int_t integer_at(const json_t *array, size_t index)
{
    return json_integer_value(json_array_get(array, index));
}

static void assert_integers(const int32_t *values, int32_t count, const json_t *expected)
{
    ck_assert_uint_eq((size_t)count, json_array_size(expected));
    for (int32_t i = 0; i < count; i++)
        ck_assert_int_eq(values[i], integer_at(expected, (size_t)i));
}

/* The stored tensors are those outside the layers, and those of layer 0. */
static void assert_tensors(const nb_model_config *config, const json_t *expected)
{
    const int32_t shards[] = {0, 1, nb_shard_count(config) - 1};
    size_t total = 0;
    for (size_t s = 0; s < NB_COUNT(shards); s++) {
        nb_slot slots[NB_MAX_SHARD_WEIGHTS];
        int count = nb_shard_slots(slots, config, shards[s]);
        for (int i = 0; i < count; i++, total++) {
            const json_t *dims = json_object_get(expected, slots[i].name);
            nb_shape shape = slots[i].shape;
            ck_assert_msg(json_array_size(dims) == (size_t)shape.dim_count, "%s", slots[i].name);
            for (int d = 0; d < shape.dim_count; d++)
                ck_assert_int_eq(shape.dims[d], integer_at(dims, (size_t)d));
        }
    }
    ck_assert_uint_eq(total, json_object_size(expected));
}

START_TEST(defaults_windows_and_tensors_are_those_of_transformers)
{
    json_t *cases = read_expected("configs.json"), *recorded;
    ck_assert_uint_gt(json_object_size(cases), 0);
    const char *name;
    json_object_foreach (cases, name, recorded) {
        nb_model_config c = config_of_case(recorded);
        int head_size, kv_head_count, max_positions, tied;
        double norm_eps;
        ck_assert(json_unpack(recorded, "{s:i, s:i, s:i, s:f, s:b}", "head_size", &head_size,
                              "kv_head_count", &kv_head_count, "max_positions", &max_positions,
                              "norm_eps", &norm_eps, "tied", &tied) == 0);
        ck_assert_msg(strncmp(name, c.family, strlen(c.family)) == 0, "%s", name);
        ck_assert_int_eq(c.head_size, head_size);
        ck_assert_int_eq(c.kv_head_count, kv_head_count);
        ck_assert_int_eq(c.max_positions, max_positions);
        ck_assert_float_eq(c.norm_eps, (float)norm_eps);
        ck_assert_int_eq(c.tied_embeddings, tied);
        assert_integers(c.end_tokens, c.end_token_count, json_object_get(recorded, "end_tokens"));
        int32_t windows[NB_MAX_LAYERS];
        for (int32_t layer = 0; layer < c.layer_count; layer++)
            windows[layer] = nb_kind_of(&c, layer)->attention.window;
        assert_integers(windows, c.layer_count, json_object_get(recorded, "windows"));
        assert_tensors(&c, json_object_get(recorded, "tensors"));
    }
    json_decref(cases);
}
END_TEST

START_TEST(every_rope_spelling_gives_the_angles_of_transformers)
{
    json_t *cases = read_expected("rope.json"), *recorded;
    ck_assert_uint_gt(json_object_size(cases), 0);
    const char *name;
    json_object_foreach (cases, name, recorded) {
        nb_model_config config = config_of_case(recorded);
        int64_t position = json_integer_value(json_object_get(recorded, "position"));
        float *table = nb_alloc((size_t)((position + 1) * config.head_size), sizeof *table);
        nb_rope_table(table, &config.ropes[0], (int32_t)position + 1);
        const float *row = table + position * config.head_size;
        const json_t *expected = json_object_get(recorded, "row");
        ck_assert_uint_eq(json_array_size(expected), (size_t)config.head_size);
        for (size_t i = 0; i < json_array_size(expected); i++) {
            /* torch's cosines are within an ulp, and yarn scales them past 1. */
            double difference = row[i] - json_number_value(json_array_get(expected, i));
            ck_assert_msg(fabs(difference) < 2.5e-7, "%s[%zu] is off by %g", name, i, difference);
        }
        free(table);
    }
    json_decref(cases);
}
END_TEST

typedef struct {
    const char *overrides, *words;
} refusal;

static void assert_refusal(const refusal *expected)
{
    nb_error err;
    nb_model_config config;
    ASSERT_REFUSED(parse_tiny_config(&config, expected->overrides, &err), err, expected->words);
    ck_assert(strstr(err.message, "config.json: ") == err.message);
}

static const refusal rope_refusals[] = {
    {"{'rope_scaling': {'type': 'dynamic', 'factor': 2}}", "rope_type dynamic"},
    {"{'rope_parameters': {'rope_type': 'longrope'}}", "short_factor must list 4"},
    {"{'rope_parameters': {'full_attention': {'rope_theta': 5}}}", "full_attention layers"},
    {"{'rope_scaling': {'type': 'yarn', 'factor': 2, 'mscale': -1}}", "mscale must be"},
    {"{'partial_rotary_factor': 0.5}", "partial_rotary_factor"},
    {"{'rope_parameters': {'partial_rotary_factor': 0.5}}", "partial_rotary_factor"},
    {"{'rope_interleaved': true}", "rope_interleaved"},
    {"{'rope_scaling': 'linear'}", "rope_scaling: this must be an object"},
    {"{'rope_scaling': {'type': 'linear'}}", "factor is missing"},
    {"{'rope_scaling': {'type': 'linear', 'factor': 0}}", "factor must be"},
    {"{'rope_scaling': {'type': 'llama3', 'factor': 2}}", "low_freq_factor is missing"},
    {"{'rope_scaling': {'type': 'llama3', 'factor': 2, 'low_freq_factor': 1,"
     " 'high_freq_factor': 1}}",
     "high_freq_factor must be greater"},
    {"{'rope_theta': 1e300}", "rope_theta must be"},
};

START_TEST(rope_that_we_do_not_compute_is_refused)
{
    assert_refusal(&rope_refusals[_i]);
}
END_TEST

static const refusal refusals[] = {
    {"{'model_type': 'gemma2'}", "model_type gemma2"},
    {"{'model_type': 'granitemoe'}", "model_type granitemoe is not"},
    {"{'model_type': 'granitemoehybrid'}", "model_type granitemoehybrid is not"},
    {"{'model_type': null}", "model_type is missing"},
    {"{'architectures': ['LlamaForSequenceClassification']}", "LlamaForSequenceClassification"},
    {"{'architectures': ['LlamaRewardModel']}", "LlamaRewardModel"},
    {"{'architectures': ['LM']}", "names LM"},
    {"{'architectures': [3]}", "architectures must be"},
    {"{'auto_map': {'AutoModelForCausalLM': 'code.Model'}}", "auto_map"},
    {"{'hidden_act': 'gelu'}", "hidden_act gelu"},
    {"{'attention_dropout': 0.1}", "attention_dropout"},
    {"{'is_causal': false}", "is_causal"},
    {"{'layer_types': ['full_attention', 'linear_attention']}", "linear_attention"},
    {"{'layer_types': ['full_attention']}", "each of the 2 layers"},
    {"{'layer_types': ['full_attention', 'sliding_attention']}", "no window"},
    {"{'model_type': 'mistral', 'num_key_value_heads': 2, 'layer_types': []}", "Ministral"},
    {"{'model_type': 'smollm3', 'num_key_value_heads': 2, 'no_rope_layers': [1]}",
     "no_rope_layers must list"},
    {"{'model_type': 'smollm3', 'num_key_value_heads': 2, 'no_rope_layer_interval': 0}",
     "no_rope_layer_interval must be"},
    {"{'model_type': 'smollm3', 'num_key_value_heads': 2, 'sliding_window': 4,"
     " 'layer_types': ['full_attention', 'sliding_attention']}",
     "use_sliding_window"},
    {"{'model_type': 'granite', 'residual_multiplier': 0}", "residual_multiplier must be"},
    {"{'model_type': 'granite', 'attention_multiplier': -1}", "attention_multiplier must be"},
    {"{'num_attention_heads': 4, 'num_key_value_heads': 3}", "multiple of num_key_value_heads"},
    {"{'head_dim': 7}", "even number"},
    {"{'num_attention_heads': 32}", "head_dim comes to 0"},
    {"{'hidden_size': 4096}", "head_dim comes to 2048"},
    {"{'vocab_size': null}", "vocab_size is missing"},
    {"{'vocab_size': 4294967316}", "vocab_size must be"},
    {"{'hidden_size': -16}", "hidden_size must be"},
    {"{'intermediate_size': '24'}", "intermediate_size must be"},
    {"{'num_hidden_layers': 257}", "num_hidden_layers must be a whole number from 1 to 256"},
    {"{'num_attention_heads': 0}", "num_attention_heads must be"},
    {"{'max_position_embeddings': 2.5}", "max_position_embeddings must be"},
    {"{'rms_norm_eps': -1}", "rms_norm_eps must be"},
    {"{'tie_word_embeddings': 'yes'}", "tie_word_embeddings must be"},
    {"{'eos_token_id': ['</s>']}", "eos_token_id must be"},
    {"{'eos_token_id': [0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16]}", "more than 16"},
};

START_TEST(unsupported_or_malformed_option_is_refused_by_name)
{
    assert_refusal(&refusals[_i]);
}
END_TEST

#define METHOD(name, rest) "{'quantization_config': {'quant_method': '" name "'" rest "}}"
#define NF4(rest) \
    METHOD("bitsandbytes", ", 'load_in_4bit': true, 'bnb_4bit_quant_type': 'nf4'" rest)
#define GROUP(weights) \
    METHOD("compressed-tensors", ", 'config_groups': {'g': {'weights': {" weights "}}}")

static const refusal quantization_refusals[] = {
    {METHOD("gptq", ""), "(gptq)"},
    {METHOD("bitsandbytes", ", 'load_in_8bit': true"), "int8"},
    {METHOD("bitsandbytes", ", 'load_in_4bit': true"), "bnb_4bit_quant_type fp4"},
    {NF4(", 'llm_int8_skip_modules': 'lm_head'"), "llm_int8_skip_modules must be a list"},
    {METHOD("fp8", ", 'fmt': 'e5m2'"), "fmt e5m2"},
    {METHOD("fp8", ", 'weight_block_size': [128, 0]"), "weight_block_size must be"},
    {METHOD("compressed-tensors", ""), "describes no weights"},
    {METHOD("compressed-tensors", ", 'sparsity_config': {'format': 'x'}"), "sparsity_config"},
    {METHOD("compressed-tensors", ", 'transform_config': {'x': 1}"), "transform_config"},
    {GROUP("'type': 'int'"), "g: weights of type int"},
    {GROUP("'type': 'float', 'num_bits': 4"), "num_bits 4"},
    {GROUP("'type': 'float', 'symmetric': false"), "asymmetric"},
    {GROUP("'type': 'float', 'strategy': 'group'"), "strategy group"},
    {GROUP("'type': 'float', 'strategy': 'block'"), "block_structure must be"},
};

START_TEST(foreign_quantization_is_refused_by_name)
{
    assert_refusal(&quantization_refusals[_i]);
}
END_TEST

START_TEST(skipped_modules_are_named_by_parts_or_patterns_and_replace_the_heads_exception)
{
    ck_assert(!tiny_config(NF4("")).stored.packs_head);
    nb_stored_formats stored =
        tiny_config(NF4(", 'llm_int8_skip_modules': ['model.layers.1.mlp', 're:.*q_proj', 'proj']"))
            .stored;
    ck_assert(stored.packs_head);
    ck_assert_int_eq(modules_in(&stored.skipped, 0), 1 << NB_Q_PROJ);
    ck_assert_int_eq(modules_in(&stored.skipped, 1),
                     1 << NB_Q_PROJ | 1 << NB_GATE_PROJ | 1 << NB_UP_PROJ | 1 << NB_DOWN_PROJ);
}
END_TEST

#define FP8_GROUP(targets) "{'weights': {'type': 'float'}, 'targets': " targets "}"

START_TEST(modules_that_no_group_targets_stay_in_16_bits)
{
    enum { ATTENTION = 1 << NB_Q_PROJ | 1 << NB_K_PROJ | 1 << NB_V_PROJ | 1 << NB_O_PROJ };
    nb_stored_formats stored =
        tiny_config(METHOD("compressed-tensors",
                           ", 'ignore': ['model.layers.0.mlp.up_proj'], 'config_groups': {"
                           " 'activations': {'targets': ['Linear']},"
                           " 'a': " FP8_GROUP(
                               "['re:.*mlp']") ","
                                               " 'b': " FP8_GROUP(
                                                   "['model.layers.1.self_attn.o_proj']") "}"))
            .stored;
    ck_assert(!stored.packs_head);
    ck_assert_int_eq(modules_in(&stored.skipped, 0), ATTENTION | 1 << NB_UP_PROJ);
    ck_assert_int_eq(modules_in(&stored.skipped, 1), ATTENTION ^ 1 << NB_O_PROJ);
}
END_TEST

START_TEST(compression_config_counts_only_if_it_quantizes)
{
    nb_stored_formats stored =
        tiny_config("{'compression_config': {'quant_method': 'compressed-tensors',"
                    " 'config_groups': {'a': " FP8_GROUP("['Linear']") "}}}")
            .stored;
    ck_assert_int_eq(stored.linear_format, NB_WEIGHT_FP8);
    ck_assert_int_eq(modules_in(&stored.skipped, 0), 0);
    stored = tiny_config("{'compression_config': {'sparsity_config': {'format': 'dense'}}}").stored;
    ck_assert_int_eq(stored.linear_format, NB_WEIGHT_BF16);
}
END_TEST

START_TEST(layers_that_are_alike_share_a_kind)
{
    nb_model_config c =
        tiny_config("{'model_type': 'qwen2', 'num_hidden_layers': 5, 'num_key_value_heads': 1,"
                    " 'use_sliding_window': true, 'max_window_layers': 3}");
    ck_assert_int_eq(c.kind_count, 2);
    ck_assert_mem_eq(c.kind_of, ((uint8_t[]){0, 0, 0, 1, 1}), 5);
}
END_TEST

/* No config.json can ask for more kinds than this one. */
START_TEST(layers_may_differ_in_rope_and_window_at_once)
{
    nb_model_config c = tiny_config(
        "{'model_type': 'smollm3', 'num_hidden_layers': 4, 'num_key_value_heads': 1,"
        " 'no_rope_layers': [1, 0, 1, 0], 'use_sliding_window': true, 'sliding_window': 5,"
        " 'layer_types': ['full_attention', 'full_attention', 'sliding_attention',"
        " 'sliding_attention']}");
    for (int32_t layer = 0; layer < 4; layer++) {
        const nb_layer_kind *kind = nb_kind_of(&c, layer);
        ck_assert_int_eq(c.ropes[kind->attention.rope].kind,
                         layer % 2 ? NB_ROPE_NONE : NB_ROPE_DEFAULT);
        ck_assert_int_eq(kind->attention.window, layer < 2 ? 0 : 5);
    }
}
END_TEST

START_TEST(layer_without_rope_is_turned_by_no_angle)
{
    const float unturned[] = {1, 1, 0, 0};
    float table[3][4];
    nb_rope_table(&table[0][0], &(nb_rope_config){.kind = NB_ROPE_NONE, .size = 4, .amplitude = 1},
                  3);
    for (int i = 0; i < 4; i++)
        ck_assert_float_eq(table[2][i], unturned[i]);
}
END_TEST

START_TEST(harmless_options_are_accepted)
{
    nb_model_config config =
        tiny_config("{'pretraining_tp': 2, 'rope_interleaved': false, 'partial_rotary_factor': 1.0,"
                    " 'rope_scaling': {}, 'quantization_config': null, 'attention_dropout': 0,"
                    " 'auto_map': {'AutoTokenizer': ['a', 'b']}, 'eos_token_id': [5, 5, 99, -1]}");
    ck_assert_int_eq(config.ropes[0].kind, NB_ROPE_DEFAULT);
    ck_assert_int_eq(config.end_token_count, 1);
    ck_assert_int_eq(config.end_tokens[0], 5);
}
END_TEST

START_TEST(text_that_is_no_config_is_refused)
{
    enum { LARGE_BYTES = 2 << 20 };
    nb_error err;
    nb_model_config config;
    ASSERT_REFUSED(nb_model_config_parse(&config, "", 0, "it", &err), err, "not valid JSON");
    ASSERT_REFUSED(nb_model_config_parse(&config, "{\"a\"", 4, "it", &err), err, "not valid JSON");
    ASSERT_REFUSED(nb_model_config_parse(&config, "[]", 2, "it", &err), err, "JSON object");
    char *large = nb_alloc(LARGE_BYTES, 1);
    ASSERT_REFUSED(nb_model_config_parse(&config, large, LARGE_BYTES, "it", &err), err,
                   "too large");
    free(large);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, defaults_windows_and_tensors_are_those_of_transformers);
    tcase_add_test(tests, every_rope_spelling_gives_the_angles_of_transformers);
    tcase_add_loop_test(tests, rope_that_we_do_not_compute_is_refused, 0, NB_COUNT(rope_refusals));
    tcase_add_loop_test(tests, unsupported_or_malformed_option_is_refused_by_name, 0,
                        NB_COUNT(refusals));
    tcase_add_loop_test(tests, foreign_quantization_is_refused_by_name, 0,
                        NB_COUNT(quantization_refusals));
    tcase_add_test(tests,
                   skipped_modules_are_named_by_parts_or_patterns_and_replace_the_heads_exception);
    tcase_add_test(tests, modules_that_no_group_targets_stay_in_16_bits);
    tcase_add_test(tests, compression_config_counts_only_if_it_quantizes);
    tcase_add_test(tests, layers_that_are_alike_share_a_kind);
    tcase_add_test(tests, layers_may_differ_in_rope_and_window_at_once);
    tcase_add_test(tests, layer_without_rope_is_turned_by_no_angle);
    tcase_add_test(tests, harmless_options_are_accepted);
    tcase_add_test(tests, text_that_is_no_config_is_refused);
}
