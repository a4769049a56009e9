/* An input is a config.json, which a worker takes from its server. */
#include <math.h>

#include "model/adapter/adapter.h"
#include "model/config/rope.h"
#include "model/config_reader.h"
#include "model/shards/packed_model.h"
#include "model/shards/shard_format.h"
#include "support/fuzz.h"

#define SIZES                                                                               \
    "'vocab_size': 20, 'hidden_size': 16, 'intermediate_size': 24, 'num_hidden_layers': 2," \
    " 'num_attention_heads': 2"

enum { MAX_HEAD_SIZE = 256, POSITION_COUNT = 2 };

/* Whatever is computed from an accepted config is in range and finite. */
static void check_config(const nb_model_config *config)
{
    NB_ASSERT(config->head_count % config->kv_head_count == 0 && config->norm_eps >= 0);
    for (int32_t i = 0; i < config->end_token_count; i++)
        NB_ASSERT(config->end_tokens[i] >= 0 && config->end_tokens[i] < config->vocab_size);

    nb_slot slots[NB_MAX_SHARD_WEIGHTS];
    for (int i = nb_shard_slots(slots, config, config->layer_count); i-- > 0;)
        NB_ASSERT(slots[i].rows > 0 && slots[i].cols > 0);
    NB_ASSERT(nb_expected_shard_bytes(config, NB_QUANT_FP8, config->layer_count) > 0);
    nb_lora lora = {.rank = NB_MAX_RANK};
    nb_error err;
    bool has_targets = nb_lora_set_targets(&lora, config, NB_LIST("all-linear"), &err);
    nb_parameters parameters = nb_parameters_new(&lora, config);
    NB_ASSERT(has_targets && parameters.value_count > 0);
    nb_parameters_free(&parameters);

    float table[POSITION_COUNT * MAX_HEAD_SIZE];
    nb_rope_table(table, &config->ropes[0], POSITION_COUNT);
    for (int32_t i = 0; i < POSITION_COUNT * config->head_size; i++)
        NB_ASSERT(isfinite(table[i]));
}

bool nb_fuzz_try(nb_fuzz_bytes input, nb_error *err)
{
    nb_model_config config;
    if (!nb_model_config_parse(&config, (const char *)input.data, input.size, "config.json", err))
        return false;
    check_config(&config);
    return true;
}

void nb_fuzz_set_up(void)
{
    nb_fuzz_seed_text("{'model_type': 'llama', " SIZES ", 'architectures': ['LlamaForCausalLM'],"
                      " 'attention_bias': true, 'mlp_bias': true, 'eos_token_id': [2, 3],"
                      " 'rope_scaling': {'rope_type': 'llama3', 'factor': 8, 'low_freq_factor': 1,"
                      " 'high_freq_factor': 4, 'original_max_position_embeddings': 64}}");
    nb_fuzz_seed_text("{'model_type': 'mistral', " SIZES ", 'num_key_value_heads': 1,"
                      " 'sliding_window': 4, 'head_dim': 6, 'hidden_act': 'silu', 'auto_map': {},"
                      " 'rope_theta': 1e6, 'rope_scaling': {'type': 'linear', 'factor': 2}}");
    nb_fuzz_seed_text("{'model_type': 'qwen2', " SIZES ", 'num_key_value_heads': 2,"
                      " 'use_sliding_window': true, 'max_window_layers': 1, 'eos_token_id': 2,"
                      " 'tie_word_embeddings': true, 'rms_norm_eps': 1e-5, 'is_causal': true,"
                      " 'attention_dropout': 0, 'quantization_config': null}");
    nb_fuzz_seed_text("{'model_type': 'qwen3', " SIZES ", 'num_key_value_heads': 2,"
                      " 'use_sliding_window': true, 'max_position_embeddings': 64,"
                      " 'layer_types': ['full_attention', 'sliding_attention'],"
                      " 'rope_parameters': {'rope_type': 'yarn', 'factor': 4, 'beta_fast': 32,"
                      " 'beta_slow': 1, 'truncate': false, 'attention_factor': 1.1, 'mscale': null,"
                      " 'partial_rotary_factor': 1}}");
    nb_fuzz_seed_text("{'model_type': 'llama', " SIZES ", 'quantization_config': {"
                      " 'quant_method': 'bitsandbytes', 'load_in_4bit': true,"
                      " 'bnb_4bit_quant_type': 'nf4', 'bnb_4bit_use_double_quant': true,"
                      " 'llm_int8_skip_modules': ['lm_head', 'model.layers.1.mlp']}}");
    nb_fuzz_seed_text("{'model_type': 'llama', " SIZES ", 'dtype': 'float16',"
                      " 'quantization_config': {'quant_method': 'fp8', 'fmt': 'e4m3',"
                      " 'weight_block_size': [8, 128], 'modules_to_not_convert': []}}");
    nb_fuzz_seed_text("{'model_type': 'llama', " SIZES ", 'quantization_config': {"
                      " 'quant_method': 'compressed-tensors', 'ignore': ['re:.*(q|k)_proj$'],"
                      " 'config_groups': {'a': {'targets': ['re:.*mlp', 'v_proj'],"
                      " 'weights': {'type': 'float', 'num_bits': 8,"
                      " 'symmetric': true, 'strategy': 'block', 'block_structure': [4, 4]}}}}}");
}
