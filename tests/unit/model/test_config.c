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

/* Of layers that are alike, only the first has its tensors listed. */
static void assert_tensors(const nb_model_config *config, const json_t *recorded)
{
    const json_t *listed = json_object_get(recorded, "tensors");
    size_t total = 0, listed_count = 0;
    for (int32_t stage = 0; stage < nb_shard_count(config); stage++) {
        nb_slot slots[NB_MAX_SHARD_WEIGHTS];
        int count = nb_shard_slots(slots, config, stage);
        for (int i = 0; i < count; i++, total++) {
            const json_t *dims = json_object_get(listed, slots[i].name);
            if (!dims)
                continue;
            listed_count++;
            nb_shape shape = slots[i].shape;
            ck_assert_msg(json_array_size(dims) == (size_t)shape.dim_count, "%s", slots[i].name);
            for (int d = 0; d < shape.dim_count; d++)
                ck_assert_msg(shape.dims[d] == integer_at(dims, (size_t)d), "%s", slots[i].name);
        }
    }
    ck_assert_uint_eq(listed_count, json_object_size(listed));
    ck_assert_int_eq((json_int_t)total,
                     json_integer_value(json_object_get(recorded, "tensor_count")));
}

static void assert_attention(const nb_model_config *config, int32_t layer, const json_t *expected)
{
    const nb_layer_kind *kind = nb_kind_of(config, layer);
    ck_assert_int_eq(kind->mixer == NB_MIXER_ATTENTION, json_array_size(expected) > 0);
    if (kind->mixer != NB_MIXER_ATTENTION)
        return;
    nb_attention_kind a = kind->attention;
    ck_assert_int_eq(a.head_size, integer_at(expected, 0));
    ck_assert_int_eq(a.kv_head_count, integer_at(expected, 1));
    ck_assert_int_eq(a.window, integer_at(expected, 2));
    ck_assert_int_eq(a.sharing == NB_KV_BORROWED ? a.lender : -1, integer_at(expected, 3));
    ck_assert(a.sharing != NB_KV_BORROWED ||
              nb_kind_of(config, a.lender)->attention.sharing == NB_KV_LENT);
    ck_assert_float_eq_tol(config->softmax_scale,
                           (float)json_number_value(json_array_get(expected, 4)), 1e-7F);
}

static void assert_experts(const nb_layer_kind *kind, const json_t *expected)
{
    nb_experts_kind e = kind->experts;
    const float values[] = {(float)e.sizes.count, (float)e.sizes.chosen_count,
                            e.logit_scale,        e.normalizes_over_all,
                            e.clamp.limit,        e.clamp.slope};
    ck_assert_uint_eq(kind->feed == NB_FEED_EXPERTS ? NB_COUNT(values) : 0,
                      json_array_size(expected));
    for (size_t i = 0; i < json_array_size(expected); i++)
        ck_assert_float_eq(values[i], (float)json_number_value(json_array_get(expected, i)));
}

START_TEST(defaults_layers_and_tensors_are_those_of_transformers)
{
    json_t *cases = read_expected("configs.json"), *recorded;
    ck_assert_uint_gt(json_object_size(cases), 0);
    const char *name;
    json_object_foreach (cases, name, recorded) {
        nb_model_config c = config_of_case(recorded);
        int max_positions, tied;
        double norm_eps;
        json_t *attention;
        ck_assert(json_unpack(recorded, "{s:i, s:f, s:b, s:o}", "max_positions", &max_positions,
                              "norm_eps", &norm_eps, "tied", &tied, "attention", &attention) == 0);
        ck_assert_msg(strncmp(name, c.family, strlen(c.family)) == 0, "%s", name);
        ck_assert_int_eq(c.max_positions, max_positions);
        ck_assert_float_eq(c.norm_eps, (float)norm_eps);
        ck_assert_int_eq(c.tied_embeddings, tied);
        assert_integers(c.end_tokens, c.end_token_count, json_object_get(recorded, "end_tokens"));
        ck_assert_uint_eq((size_t)c.layer_count, json_array_size(attention));
        for (int32_t layer = 0; layer < c.layer_count; layer++) {
            assert_attention(&c, layer, json_array_get(attention, (size_t)layer));
            assert_experts(nb_kind_of(&c, layer),
                           json_array_get(json_object_get(recorded, "experts"), (size_t)layer));
        }
        assert_tensors(&c, recorded);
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
        int position, layer;
        double query_scale;
        json_t *expected;
        ck_assert(json_unpack(recorded, "{s:i, s:i, s:f, s:o}", "position", &position, "layer",
                              &layer, "query_scale", &query_scale, "row", &expected) == 0);
        const nb_rope_config *rope = &config.ropes[nb_kind_of(&config, layer)->attention.rope];
        int32_t longest = position + 2; /* so that the last short example is in a table of both */
        float *table =
            nb_alloc((size_t)(nb_rope_row_count(rope, longest) * rope->size), sizeof *table);
        nb_rope_table(table, rope, longest);
        const float *row =
            table + (int64_t)(nb_rope_first_row(rope, position + 1) + position) * rope->size;
        ck_assert_uint_eq(json_array_size(expected), (size_t)rope->size);
        for (size_t i = 0; i < json_array_size(expected); i++) {
            /* torch's cosines are within an ulp, and yarn scales them past 1. */
            double difference = row[i] - json_number_value(json_array_get(expected, i));
            ck_assert_msg(fabs(difference) < 2.5e-7, "%s[%zu] is off by %g", name, i, difference);
        }
        ck_assert_float_eq(nb_query_scale(rope, position), (float)query_scale);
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
    {"{'model_type': 'granitemoeshared'}", "model_type granitemoeshared is not"},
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

#define FAMILY(name, rest) "{'model_type': '" name "', 'num_key_value_heads': 1, " rest "}"
#define EXPERTS(family, options) \
    "{'model_type': '" family "', 'num_key_value_heads': 2, " options "}"
#define GEMMA_4(rest) FAMILY("gemma4_text", "'hidden_size_per_layer_input': 0, " rest)

static const refusal newer_refusals[] = {
    {"{'model_type': 'qwen4'}", "model_type qwen4 is not"},
    {"{'model_type': 'qwen3_next'}", "model_type qwen3_next is not"},
    {EXPERTS("granitemoe", "'output_router_logits': true"), "output_router_logits true adds"},
    {EXPERTS("mixtral", "'router_jitter_noise': 0.01"), "router_jitter_noise 0.01 is not"},
    {EXPERTS("mixtral", "'num_experts_per_tok': 9"), "num_experts_per_tok must be"},
    {EXPERTS("mixtral", "'quantization_config': {'quant_method': 'mxfp4'}"), "only for gpt_oss"},
    {EXPERTS("gpt_oss", "'quantization_config': {'quant_method': 'mxfp4'}"), "multiples of 32"},
    {EXPERTS("gpt_oss", "'swiglu_limit': 0"), "swiglu_limit must be"},
    {EXPERTS("qwen3_moe", "'mlp_only_layers': ['1']"), "mlp_only_layers must be a list"},
    {EXPERTS("qwen3_moe", "'decoder_sparse_step': 0"), "decoder_sparse_step must be"},
    {EXPERTS("qwen3_5_moe_text", "'mlp_only_layers': [1]"), "mlp_only_layers is not"},
    {EXPERTS("qwen3_5_moe_text", "'norm_topk_prob': false"), "norm_topk_prob false is not"},
    {EXPERTS("gemma4_unified_text", "'enable_moe_block': true"), "enable_moe_block is not"},
    {"{'model_type': 'gemma3n'}", "model_type gemma3n is not"},
    {"{'model_type': 'gemma3'}", "text_config is missing"},
    {"{'model_type': 'gemma3', 'text_config': 3}", "text_config must be"},
    {"{'model_type': 'mistral3', 'text_config': {'model_type': 'mistral4'}}",
     "text_config: model_type mistral4 is not"},
    {"{'model_type': 'gemma3', 'text_config': {}, 'architectures': "
     "['Gemma3ForSequenceClassification']}",
     "Gemma3ForSequenceClassification"},
    {"{'per_layer_config': {'1': {'intermediate_size': 8}}}", "per_layer_config is not"},
    {FAMILY("phi3", "'resid_pdrop': 0.1"), "resid_pdrop 0.1"},
    {FAMILY("phi3", "'embd_pdrop': 0.1"), "embd_pdrop 0.1"},
    {FAMILY("phi3", "'partial_rotary_factor': 0.4"), "turns 3 values"},
    {FAMILY("qwen3_5_text", "'layer_types': ['full_attention', 'sliding_attention']"),
     "has sliding_attention"},
    {FAMILY("qwen3_5_text", "'attn_output_gate': false"), "attn_output_gate"},
    {FAMILY("qwen3_5_text", "'output_gate_type': 'sigmoid'"), "output_gate_type sigmoid"},
    {FAMILY("qwen3_5_text", "'linear_num_key_heads': 5"), "multiple of linear_num_key_heads"},
    {FAMILY("qwen3_5_text", "'linear_conv_kernel_dim': 5"), "linear_conv_kernel_dim must be"},
    {FAMILY("gemma3_text", "'attn_logit_softcapping': 50"), "attn_logit_softcapping"},
    {FAMILY("gemma3_text", "'use_bidirectional_attention': true"), "use_bidirectional_attention"},
    {FAMILY("gemma3_text", "'hidden_activation': 'gelu'"), "hidden_activation gelu"},
    {FAMILY("gemma3_text", "'sliding_window': null"), "sliding_window is missing"},
    {FAMILY("gemma3_text", "'rope_scaling': {'rope_type': 'dynamic'}"),
     "full_attention: rope_type dynamic"},
    {FAMILY("gemma4_text", "'vocab_size_per_layer_input': 19"), "vocab_size_per_layer_input (19)"},
    {GEMMA_4("'enable_moe_block': true"), "num_experts is missing"},
    {GEMMA_4("'use_bidirectional_attention': 'all'"), "use_bidirectional_attention all"},
    {GEMMA_4("'num_kv_shared_layers': 1"), "no full_attention layer"},
    {GEMMA_4("'num_kv_shared_layers': 2"), "num_kv_shared_layers must be"},
    {GEMMA_4("'global_head_dim': 1024"), "global_head_dim must be"},
    {GEMMA_4("'rope_parameters': {}"), "rope_theta is missing"},
    {GEMMA_4("'per_layer_config': {'2': {}}"), "2 must be a layer's number"},
    {GEMMA_4("'per_layer_config': {'1': {'sliding_window': 4}}"), "sliding_window is not"},
    {GEMMA_4("'num_hidden_layers': 3, 'per_layer_config': {'1': {'head_dim': 4}}"),
     "layer 1 has other heads"},
};

START_TEST(what_a_newer_family_may_ask_for_and_we_do_not_compute_is_refused)
{
    assert_refusal(&newer_refusals[_i]);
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

START_TEST(skipped_modules_of_a_multimodal_model_are_named_under_any_prefix)
{
    nb_stored_formats stored =
        whole_config("{'model_type': 'gemma3', 'torch_dtype': 'float16', 'text_config': {'dtype': "
                     "'float32'},"
                     " 'quantization_config': {'quant_method': 'fp8', 'modules_to_not_convert': ["
                     " 'language_model.model.layers.0.mlp.up_proj', "
                     "'model.language_model.layers.1.mlp.up_proj',"
                     " 'vision_tower.layers.2.mlp.up_proj']}}")
            .stored;
    ck_assert_int_eq(stored.float_format, NB_WEIGHT_F16);
    for (int32_t layer = 0; layer < 3; layer++)
        ck_assert_int_eq(modules_in(&stored.skipped, layer), layer < 2 ? 1 << NB_UP_PROJ : 0);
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
    tcase_add_test(tests, defaults_layers_and_tensors_are_those_of_transformers);
    tcase_add_test(tests, every_rope_spelling_gives_the_angles_of_transformers);
    tcase_add_loop_test(tests, rope_that_we_do_not_compute_is_refused, 0, NB_COUNT(rope_refusals));
    tcase_add_loop_test(tests, unsupported_or_malformed_option_is_refused_by_name, 0,
                        NB_COUNT(refusals));
    tcase_add_loop_test(tests, foreign_quantization_is_refused_by_name, 0,
                        NB_COUNT(quantization_refusals));
    tcase_add_test(tests,
                   skipped_modules_are_named_by_parts_or_patterns_and_replace_the_heads_exception);
    tcase_add_loop_test(tests, what_a_newer_family_may_ask_for_and_we_do_not_compute_is_refused, 0,
                        NB_COUNT(newer_refusals));
    tcase_add_test(tests, skipped_modules_of_a_multimodal_model_are_named_under_any_prefix);
    tcase_add_test(tests, modules_that_no_group_targets_stay_in_16_bits);
    tcase_add_test(tests, compression_config_counts_only_if_it_quantizes);
    tcase_add_test(tests, layers_that_are_alike_share_a_kind);
    tcase_add_test(tests, layers_may_differ_in_rope_and_window_at_once);
    tcase_add_test(tests, layer_without_rope_is_turned_by_no_angle);
    tcase_add_test(tests, harmless_options_are_accepted);
    tcase_add_test(tests, text_that_is_no_config_is_refused);
}
