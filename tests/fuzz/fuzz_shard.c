/* An input is a `prefix` and then a shard's first bytes. The rest of the shard is zeros, so that
 * mutations fall on the header and the records rather than on weights. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "model/config_reader.h"
#include "model/shards/packed_model.h"
#include "model/shards/shard_format.h"
#include "support/fuzz.h"

typedef struct {
    uint8_t config, index;
    uint16_t size_bytes;
} prefix;

static nb_model_config configs[8];
static nb_model_weights weights;

/* Under ASan, a view that leaves the shard is caught here. */
static void read_weights(const nb_model_config *config, int32_t index)
{
    nb_slot slots[NB_MAX_SHARD_WEIGHTS];
    for (int i = nb_shard_slots(slots, config, index); i-- > 0;) {
        const nb_weight *weight = nb_weight_of_slot(&weights, config, &slots[i]);
        if (weight->format == NB_WEIGHT_ABSENT) { /* the embedding is in another shard */
            NB_ASSERT(slots[i].role == NB_ROLE_HEAD && config->tied_embeddings);
            continue;
        }
        NB_ASSERT(weight->rows == slots[i].rows && weight->cols == slots[i].cols);
        float last;
        nb_weight_decode(&last, weight, weight->rows * weight->cols - 1, 1);
    }
}

bool nb_fuzz_try(nb_fuzz_bytes input, nb_error *err)
{
    prefix p;
    if (input.size < sizeof p)
        return nb_fail(err, "the input has no prefix");
    memcpy(&p, input.data, sizeof p);
    const nb_model_config *config = &configs[p.config % NB_COUNT(configs)];
    int32_t index = p.index % nb_shard_count(config);
    uint8_t *bytes = nb_alloc(p.size_bytes, 1);
    memcpy(bytes, input.data + sizeof p, NB_MIN(input.size - sizeof p, p.size_bytes));

    weights.embedding = (nb_weight){0};
    nb_shard shard = {.data = bytes, .size_bytes = p.size_bytes};
    bool ok = nb_shard_view(&weights, config, index, &shard, bytes, err);
    if (ok)
        read_weights(config, index);
    if (ok && index == NB_EMBEDDING_STAGE && config->layer_input_size > 0)
        NB_ASSERT(weights.layer_input_table.values ==
                  bytes + p.size_bytes - nb_layer_input_table_bytes(config, p.size_bytes));
    free(bytes);
    return ok;
}

static void seed_model(uint8_t config, const char *family_and_options, nb_quant quant)
{
    nb_buffer text = {0};
    nb_fuzz_append_text(&text, family_and_options);
    nb_fuzz_append_text(&text, strstr(family_and_options, "mxfp4")
                                   ? "'hidden_size': 32, 'intermediate_size': 32,"
                                   : "'hidden_size': 16, 'intermediate_size': 25,");
    nb_fuzz_append_text(&text,
                        " 'vocab_size': 20, 'num_hidden_layers': 1, 'num_attention_heads': 2,"
                        " 'head_dim': 8, 'num_key_value_heads': 1}");
    nb_error err;
    bool parsed = nb_model_config_parse(&configs[config], text.data, text.size, "config", &err);
    NB_ASSERT(parsed);
    nb_packed_model *model = nb_packed_model_random(&configs[config], quant, 1, &err);
    NB_ASSERT(model);
    for (int32_t i = 0; i < model->shard_count; i++) {
        const nb_shard *shard = &model->shards[i];
        size_t record_count = ((const nb_shard_header *)shard->data)->weight_count;
        nb_buffer_truncate(&text, 0);
        nb_buffer_append(&text, &(prefix){config, (uint8_t)i, (uint16_t)shard->size_bytes},
                         sizeof(prefix));
        nb_buffer_append(&text, shard->data,
                         sizeof(nb_shard_header) + record_count * sizeof(nb_weight_record));
        nb_fuzz_seed(text.data, text.size);
    }
    nb_packed_model_free(model);
    nb_buffer_free(&text);
}

void nb_fuzz_set_up(void)
{
    seed_model(0, "{'model_type': 'llama', 'mlp_bias': true,", NB_QUANT_NF4);
    seed_model(1, "{'model_type': 'qwen3', 'tie_word_embeddings': true,", NB_QUANT_NONE);
    seed_model(2,
               "{'model_type': 'qwen2', 'quantization_config': {'quant_method': 'fp8',"
               " 'weight_block_size': [8, 6], 'modules_to_not_convert': ['q_proj']},",
               NB_QUANT_NONE);
    seed_model(
        4,
        "{'model_type': 'qwen3_5_text', 'linear_num_key_heads': 1, 'linear_num_value_heads': 2,"
        " 'linear_key_head_dim': 4, 'linear_value_head_dim': 6,",
        NB_QUANT_NF4);
    seed_model(
        5,
        "{'model_type': 'gemma4_text', 'global_head_dim': 8, 'hidden_size_per_layer_input': 3,"
        " 'vocab_size_per_layer_input': 20,",
        NB_QUANT_FP8);
    seed_model(6,
               "{'model_type': 'gpt_oss', 'num_local_experts': 2, 'num_experts_per_tok': 1,"
               " 'quantization_config': {'quant_method': 'mxfp4'},",
               NB_QUANT_NF4);
    seed_model(
        7,
        "{'model_type': 'gemma4_text', 'global_head_dim': 8, 'hidden_size_per_layer_input': 0,"
        " 'enable_moe_block': true, 'num_experts': 3, 'top_k_experts': 2,"
        " 'moe_intermediate_size': 5,",
        NB_QUANT_FP8);
    seed_model(3,
               "{'model_type': 'mistral', 'quantization_config': {'load_in_4bit': true,"
               " 'bnb_4bit_quant_type': 'nf4'},",
               NB_QUANT_NONE);
}
