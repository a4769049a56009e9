/* Sampling on an emulated card, against the losses of whole passes. */
#include <stdlib.h>

#include "base/memory.h"
#include "emulated.h"
#include "engine/timing/sampling_benchmark.h"
#include "model/config_reader.h"
#include "model/shards/packed_model.h"

static const struct {
    const char *settings;
    int32_t prompt_length;
} models[] = {
    /* Its keys slide after the second token. */
    {"\"model_type\": \"mistral\", \"sliding_window\": 3", 97},
    {"\"model_type\": \"qwen3_5_text\", \"layer_types\": [\"linear_attention\", "
     "\"full_attention\"], \"linear_num_key_heads\": 1, \"linear_num_value_heads\": 8",
     3},
};

START_TEST(log_probabilities_are_within_rounding_of_minus_the_losses)
{
    nb_error err;
    nb_workload w = {.purpose = NB_EVALUATE, .lora = {.rank = 4, .alpha = 4}, .limits = {1, 1, 0}};
    char *json =
        nb_format("{\"vocab_size\": 203, \"hidden_size\": 64, \"intermediate_size\": 64, "
                  "\"num_hidden_layers\": 2, \"num_attention_heads\": 2, \"head_dim\": 64, "
                  "\"num_key_value_heads\": 1, %s}",
                  models[_i].settings);
    ASSERT_OK(nb_model_config_parse(&w.config, json, strlen(json), "config", &err), err);
    ASSERT_OK(nb_lora_set_targets(&w.lora, &w.config, NB_LIST("all-linear"), &err), err);
    nb_adapter *adapter = nb_adapter_zeroed(&w.lora, &w.config, &err);
    nb_packed_model *base = nb_packed_model_random(&w.config, NB_QUANT_NF4, 1, &err);
    ASSERT_OK(adapter && base, err);
    nb_random random = nb_random_start(0, NB_RANDOM_SYNTHETIC, 0);
    for (int64_t i = 0; i < adapter->value_count; i++)
        adapter->values[i] = 0.4F * (nb_random_unit(&random) - 0.5F);
    w.parameters = adapter->parameters;
    w.base_bytes = nb_base_bytes(&w.config, base->shards);

    const nb_backend backend = {emulated_kernels(), emulated_module(), .device_count = 1,
                                .thread_count = 1};
    nb_node *node = nb_node_open(&backend, &w, &err);
    ASSERT_OK(node && nb_node_place_base(node, base->shards, &err), err);
    nb_sampling_measure measure;
    const nb_sampling_trial trial = {2, models[_i].prompt_length, 4};
    ASSERT_OK(nb_measure_sampling(&measure, node, w, adapter->values, trial, &err), err);
    ck_assert_double_lt(measure.largest_distance, 0.01);
    nb_node_free(node);
    nb_packed_model_free(base);
    nb_adapter_free(adapter);
    free(json);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, log_probabilities_are_within_rounding_of_minus_the_losses, 0,
                        NB_COUNT(models));
}
