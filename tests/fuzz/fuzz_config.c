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

enum { POSITION_COUNT = 2 };

static void check_attention(const nb_model_config *config, int32_t layer)
{
    nb_attention_kind own = nb_kind_of(config, layer)->attention;
    NB_ASSERT(own.head_count % own.kv_head_count == 0 &&
              config->ropes[own.rope].size <= own.head_size);
    if (own.sharing != NB_KV_BORROWED)
        return;
    nb_attention_kind lender = nb_kind_of(config, own.lender)->attention;
    NB_ASSERT(own.lender < layer && lender.sharing == NB_KV_LENT &&
              lender.head_size == own.head_size && lender.kv_head_count == own.kv_head_count);
}

/* Whatever is computed from an accepted config is in range and finite. */
static void check_config(const nb_model_config *config)
{
    NB_ASSERT(config->norm_eps >= 0);
    for (int32_t i = 0; i < config->end_token_count; i++)
        NB_ASSERT(config->end_tokens[i] >= 0 && config->end_tokens[i] < config->vocab_size);

    for (int32_t layer = 0; layer < config->layer_count; layer++)
        if (nb_kind_of(config, layer)->mixer == NB_MIXER_ATTENTION)
            check_attention(config, layer);
    const nb_experts_kind *experts = nb_find_experts(config);
    NB_ASSERT(!experts || (experts->sizes.chosen_count >= 1 &&
                           experts->sizes.chosen_count <= experts->sizes.count &&
                           experts->logit_scale > 0 && isfinite(experts->clamp.limit)));
    const int32_t stages[] = {NB_EMBEDDING_STAGE, NB_FIRST_LAYER_STAGE, config->layer_count};
    for (size_t s = 0; s < NB_COUNT(stages); s++) {
        nb_slot slots[NB_MAX_SHARD_WEIGHTS];
        for (int i = nb_shard_slots(slots, config, stages[s]); i-- > 0;)
            NB_ASSERT(slots[i].rows > 0 && slots[i].cols > 0);
        NB_ASSERT(nb_expected_shard_bytes(config, NB_QUANT_FP8, stages[s]) > 0);
    }
    nb_lora lora = {.rank = NB_MAX_RANK};
    nb_error err;
    bool has_targets = nb_lora_set_targets(
        &lora, config, experts ? NB_LIST("all-linear", "experts") : NB_LIST("all-linear"), &err);
    nb_parameters parameters = nb_parameters_new(&lora, config);
    NB_ASSERT(has_targets && parameters.value_count > 0);
    nb_parameters_free(&parameters);

    for (const nb_rope_config *rope = config->ropes; rope < config->ropes + config->rope_count;
         rope++) {
        float table[POSITION_COUNT * NB_MAX_HEAD_SIZE];
        NB_ASSERT(nb_rope_row_count(rope, POSITION_COUNT) == POSITION_COUNT);
        nb_rope_table(table, rope, POSITION_COUNT);
        for (int32_t i = 0; i < POSITION_COUNT * rope->size; i++)
            NB_ASSERT(isfinite(table[i]));
        NB_ASSERT(isfinite(nb_query_scale(rope, NB_MAX_POSITIONS)));
    }
}

bool nb_fuzz_try(nb_fuzz_bytes input, nb_error *err)
{
    nb_model_config config;
    if (!nb_model_config_parse(&config, (const char *)input.data, input.size, "config.json", err))
        return false;
    check_config(&config);
    return true;
}

static void seed_newer_families(void)
{
    nb_fuzz_seed_text("{'model_type': 'phi3', " SIZES
                      ", 'partial_rotary_factor': 0.5, 'resid_pdrop': 0,"
                      " 'original_max_position_embeddings': 8, 'rope_scaling': {'type': 'su',"
                      " 'short_factor': [1, 1.5], 'long_factor': [2, 30]}}");
    nb_fuzz_seed_text("{'model_type': 'mistral3', 'text_config': {'model_type': 'ministral3',"
                      " 'rope_parameters': {'type': 'yarn', 'factor': 4, 'mscale': 1,"
                      " 'mscale_all_dim': 2, 'llama_4_scaling_beta': 0.1}}, 'eos_token_id': 3,"
                      " 'quantization_config': {'quant_method': 'fp8', 'weight_block_size': null,"
                      " 'modules_to_not_convert': ['model.vision_tower', 'lm_head']}}");
    nb_fuzz_seed_text(
        "{'model_type': 'qwen3_5', 'architectures': ['Qwen3_5Model'], 'text_config': {" SIZES
        ", 'num_key_value_heads': 1, 'linear_num_key_heads': 2, 'linear_conv_kernel_dim': 3,"
        " 'output_gate_type': 'swish', 'layer_types': ['linear_attention', 'full_attention']}}");
    nb_fuzz_seed_text("{'model_type': 'gemma3', 'text_config': {'sliding_window_pattern': 2,"
                      " 'query_pre_attn_scalar': 168, 'rope_local_base_freq': 100,"
                      " 'rope_scaling': {'rope_type': 'linear', 'factor': 8}}}");
    nb_fuzz_seed_text(
        "{'model_type': 'gemma4_text', 'num_hidden_layers': 9, 'num_kv_shared_layers': 2,"
        " 'use_double_wide_mlp': true, 'hidden_size_per_layer_input': 4,"
        " 'attention_k_eq_v': true, 'num_global_key_value_heads': 1,"
        " 'global_head_dim': 16, 'final_logit_softcapping': 30}");
    nb_fuzz_seed_text(
        "{'model_type': 'gemma4_unified_text', " SIZES ", 'num_key_value_heads': 2,"
        " 'per_layer_config': {'01': {'head_dim': 4, 'num_key_value_heads': 1}},"
        " 'rope_parameters': {'sliding_attention': {'rope_theta': 100}, 'full_attention':"
        " {'rope_type': 'proportional', 'rope_theta': 9, 'partial_rotary_factor': 0.5}}}");
}

static void seed_experts(void)
{
    nb_fuzz_seed_text("{'model_type': 'qwen3_moe', 'num_experts': 4, 'num_experts_per_tok': 2,"
                      " 'decoder_sparse_step': 2, 'mlp_only_layers': [3], 'norm_topk_prob': true,"
                      " 'output_router_logits': false, 'quantization_config': {'quant_method':"
                      " 'fp8', 'weight_block_size': [40, 128]}}");
    nb_fuzz_seed_text("{'model_type': 'qwen3_5_moe', 'text_config': {'num_hidden_layers': 4,"
                      " 'moe_intermediate_size': 5, 'shared_expert_intermediate_size': 7}}");
    nb_fuzz_seed_text("{'model_type': 'gpt_oss', 'hidden_size': 64, 'intermediate_size': 32,"
                      " 'swiglu_limit': 7, 'swiglu_alpha': 1.7, 'quantization_config':"
                      " {'quant_method': 'mxfp4', 'modules_to_not_convert': ['layers.1.mlp']}}");
    nb_fuzz_seed_text(
        "{'model_type': 'mixtral', 'num_local_experts': 3, 'router_jitter_noise': 0}");
    nb_fuzz_seed_text("{'model_type': 'granitemoe', " SIZES ", 'residual_multiplier': 0.2}");
    nb_fuzz_seed_text("{'model_type': 'gemma4_text', 'enable_moe_block': true, 'num_experts': 9,"
                      " 'top_k_experts': 2, 'moe_intermediate_size': 3}");
}

void nb_fuzz_set_up(void)
{
    seed_newer_families();
    seed_experts();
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
