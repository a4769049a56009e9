/* Sampling on a node: its log-probabilities against training's, and what its draws depend on. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "fixture.h"
#include "kernels/cpu/cpu.h"

/* Longer than a pass that reads, than attention's tiles, and than a stretch of the delta rule. */
enum { LONG_PROMPT = 601, NEW_TOKENS = 36 };

static const nb_sampling warm = {NEW_TOKENS, .temperature = 1, .top_p = 1, .seed = 7};

static tiny_model for_sampling(tiny_model model, int32_t text_count, int32_t longest_prompt)
{
    nb_workload_for_sampling(&model.workload,
                             (nb_sampling_limits){text_count, longest_prompt + NEW_TOKENS});
    return model;
}

static int32_t *prompt_of(const nb_micro_batch *batch, int32_t example)
{
    int32_t *prompt = batch->tokens;
    for (int32_t i = 0; i < example; i++)
        prompt += batch->example_lengths[i];
    return prompt;
}

static nb_draw *draws_of(const nb_micro_batch *batch, int32_t example)
{
    return batch->draws + (int64_t)example * batch->draws_per_example;
}

static nb_micro_batch as_prompts(nb_micro_batch batch)
{
    memset(batch.is_target, 0, (size_t)batch.token_count);
    nb_ask_for_draws(&batch, NEW_TOKENS);
    return batch;
}

/* The example begins with the first `count` tokens of the one before it. */
static void begin_alike(const nb_micro_batch *batch, int32_t example, int32_t count)
{
    memcpy(prompt_of(batch, example), prompt_of(batch, example - 1),
           (size_t)count * sizeof(int32_t));
}

/* The first two are equal, the next two share ever less with them, and the last two nothing. */
static nb_micro_batch related_prompts(int32_t longest)
{
    nb_micro_batch batch = as_prompts(BATCH(0, longest, longest, longest / 3, 45, 1, 20));
    begin_alike(&batch, 1, longest);
    begin_alike(&batch, 2, longest / 3 - 9);
    begin_alike(&batch, 3, 19);
    return batch;
}

static nb_run_result sample_with(nb_node *node, const nb_micro_batch *batches, size_t count,
                                 nb_step step)
{
    nb_error err;
    nb_run_result result;
    step.work = NB_WORK_SAMPLE;
    ASSERT_OK(run_batches(node, &result, &step, batches, count, &err), err);
    return result;
}

static void sample(const nb_backend *backend, tiny_model model, const nb_micro_batch *batches,
                   size_t count, nb_sampling sampling)
{
    nb_node *node = open_node(backend, &model);
    ck_assert_ptr_null(sample_with(node, batches, count, (nb_step){.sampling = sampling}).fault);
    nb_node_free(node);
}

static void assert_same_draws(const nb_draw *actual, const nb_draw *expected, int32_t count)
{
    for (int32_t i = 0; i < count; i++) {
        ck_assert_int_eq(actual[i].token, expected[i].token);
        ck_assert_float_eq(actual[i].logprob, expected[i].logprob);
    }
}

/* -- Against training -- */

/* Each prompt with its draws as targets. As trees, neighbours share all that they may. */
static nb_micro_batch examples_of(const nb_micro_batch *prompts, bool as_trees)
{
    const int32_t count = prompts->example_count;
    nb_micro_batch batch = nb_micro_batch_new(prompts->token_count + count * NEW_TOKENS, count);
    batch.losses = nb_alloc((size_t)count * NEW_TOKENS, sizeof(float));
    batch.shared_counts = nb_alloc((size_t)count, sizeof(int32_t));
    for (int32_t i = 0; i < count; i++) {
        const int32_t length = prompts->example_lengths[i];
        batch.example_lengths[i] = length + NEW_TOKENS;
        int32_t *tokens = prompt_of(&batch, i), shared = 0;
        memcpy(tokens, prompt_of(prompts, i), (size_t)length * sizeof *tokens);
        for (int32_t n = 0; n < NEW_TOKENS; n++) {
            tokens[length + n] = draws_of(prompts, i)[n].token;
            batch.is_target[tokens - batch.tokens + length + n] = 1;
        }
        while (i > 0 && shared < length && tokens[shared] == prompt_of(&batch, i - 1)[shared])
            shared++;
        batch.shared_counts[i] = as_trees && shared >= NB_SHORTEST_FORK ? shared : 0;
    }
    return batch;
}

static void assert_training_agrees(const nb_backend *backend, tiny_model model,
                                   const nb_micro_batch *prompts, bool as_trees)
{
    nb_error err;
    nb_run_result result;
    nb_micro_batch batch = examples_of(prompts, as_trees);
    model.workload.limits = (nb_micro_batch_limits){batch.token_count, batch.example_lengths[0], 3};
    nb_node *node = open_node(backend, &model);
    nb_step step = step_of(&batch, 1);
    step.work = as_trees ? NB_WORK_GRADIENT : NB_WORK_LOSS;
    ASSERT_OK(run_batches(node, &result, &step, &batch, 1, &err), err);
    for (int32_t i = 0; i < batch.example_count * NEW_TOKENS; i++)
        ck_assert_msg(prompts->draws[i].logprob == -batch.losses[i],
                      "draw %d has the log-probability %a, but the loss %a%s", i,
                      prompts->draws[i].logprob, batch.losses[i], as_trees ? " in a tree" : "");
    nb_node_free(node);
    nb_micro_batch_free(&batch);
}

#define DELTA                                                                       \
    "\"linear_num_key_heads\": 1, \"linear_num_value_heads\": 2, "                  \
    "\"linear_key_head_dim\": 16, \"linear_value_head_dim\": 24, \"layer_types\": " \
    "[\"linear_attention\", \"full_attention\", \"linear_attention\"]"
#define EXPERTS "\"num_experts\": 5, \"num_experts_per_tok\": 2, \"moe_intermediate_size\": 64"
#define LOCAL_EXPERTS "\"num_local_experts\": 5, \"num_experts_per_tok\": 2"
#define WINDOWS                                                                              \
    "\"sliding_window\": 130, \"layer_types\": [\"sliding_attention\", \"full_attention\", " \
    "\"full_attention\"]"

static const struct {
    const char *config;
    bool has_dora, trains_head;
} models[] = {
    {.config = "{\"vocab_size\": 3301}"},
    {.config = "{\"vocab_size\": 3301}", .has_dora = true, .trains_head = true},
    {.config = "{\"model_type\": \"mistral\", \"sliding_window\": 5}"},
    {.config = "{\"model_type\": \"qwen3_5_text\", \"head_dim\": 64, " DELTA "}"},
    {.config = "{\"model_type\": \"qwen3_5_moe_text\", \"head_dim\": 64, " EXPERTS
               ", \"shared_expert_intermediate_size\": 32, " DELTA "}"},
    {.config = "{\"model_type\": \"llama\", \"attention_bias\": true}", .has_dora = true},
    {.config = "{\"model_type\": \"qwen2\", \"tie_word_embeddings\": true}", .trains_head = true},
    {.config =
         "{\"model_type\": \"smollm3\", \"pad_token_id\": null, \"no_rope_layer_interval\": 2}"},
    {.config =
         "{\"model_type\": \"granite\", \"logits_scaling\": 3, \"residual_multiplier\": 0.3}"},
    {.config = "{\"model_type\": \"phi3\", \"pad_token_id\": null}"},
    {.config = "{\"model_type\": \"ministral3\", \"rope_parameters\": {\"rope_type\": \"yarn\", "
               "\"rope_theta\": 1e4, \"factor\": 32, \"original_max_position_embeddings\": 64, "
               "\"llama_4_scaling_beta\": 0.1}}"},
    {.config = "{\"model_type\": \"gemma3_text\", " WINDOWS "}"},
    {.config = "{\"model_type\": \"gemma4_text\", \"global_head_dim\": 32, \"vocab_size\": 1700, "
               "\"final_logit_softcapping\": 4, \"hidden_size_per_layer_input\": 64, "
               "\"vocab_size_per_layer_input\": 1700, \"num_hidden_layers\": 4, "
               "\"num_kv_shared_layers\": 2, \"sliding_window\": 130, \"layer_types\": "
               "[\"sliding_attention\", \"full_attention\", \"sliding_attention\", "
               "\"full_attention\"]}"},
    {.config =
         "{\"model_type\": \"gemma4_text\", \"global_head_dim\": 32, \"enable_moe_block\": true, "
         "\"hidden_size_per_layer_input\": 0, \"top_k_experts\": 2, " EXPERTS ", " WINDOWS "}"},
    {.config = "{\"model_type\": \"gemma4_unified_text\", \"global_head_dim\": 32, "
               "\"attention_k_eq_v\": true, \"num_global_key_value_heads\": 1, " WINDOWS "}"},
    {.config = "{\"model_type\": \"qwen3_moe\", " EXPERTS "}"},
    {.config = "{\"model_type\": \"gpt_oss\", " LOCAL_EXPERTS ", " WINDOWS "}"},
    {.config = "{\"model_type\": \"mixtral\", " LOCAL_EXPERTS "}"},
    {.config = "{\"model_type\": \"granitemoe\", " LOCAL_EXPERTS "}"},
};

static tiny_model model_at(size_t index)
{
    nb_error err;
    tiny_model model = tiny_model_new(models[index].config);
    nb_workload *w = &model.workload;
    w->lora.use_dora = models[index].has_dora;
    if (models[index].trains_head)
        ASSERT_OK(nb_lora_set_targets(&w->lora, &w->config, NB_LIST("all-linear", "lm_head"), &err),
                  err);
    renew_adapter(&model);
    return model;
}

START_TEST(log_probabilities_are_minus_the_losses_of_training_to_the_bit)
{
    tiny_model model = model_at((size_t)_i / 2);
    nb_backend backend = cpu_backend(1);
    nb_error err;
    ASSERT_OK(
        nb_backend_set_precision(&backend, _i % 2 ? NB_PRECISION_BF16 : NB_PRECISION_FP32, &err),
        err);
    nb_micro_batch prompts = related_prompts(LONG_PROMPT);
    sample(&backend, for_sampling(model, prompts.example_count, LONG_PROMPT), &prompts, 1, warm);
    assert_training_agrees(&backend, model, &prompts, false);
    assert_training_agrees(&backend, model, &prompts, true);
    nb_micro_batch_free(&prompts);
    tiny_model_free(&model);
}
END_TEST

/* -- What draws depend on -- */

static const size_t mixers[] = {0, 2, 3};

static nb_micro_batch only(const nb_micro_batch *batch, int32_t example)
{
    nb_micro_batch alone = as_prompts(BATCH(example, batch->example_lengths[example]));
    memcpy(alone.tokens, prompt_of(batch, example), (size_t)alone.token_count * sizeof(int32_t));
    return alone;
}

START_TEST(draws_depend_on_no_neighbour_cache_device_or_placement)
{
    enum { LONGEST = 150, COUNT = 6 };
    tiny_model model = model_at(mixers[_i]);
    nb_sampling sampling = warm;
    sampling.top_k = 50, sampling.top_p = 0.9;
    nb_micro_batch together = related_prompts(LONGEST), alone[COUNT];
    nb_backend one = cpu_backend(1), three = cpu_backend(3);
    sample(&one, for_sampling(model, COUNT, LONGEST), &together, 1, sampling);
    ck_assert_float_ne(draws_of(&together, 0)[NEW_TOKENS - 1].logprob,
                       draws_of(&together, 1)[NEW_TOKENS - 1].logprob);

    for (int32_t i = 0; i < COUNT; i++)
        alone[i] = only(&together, i);
    three.placement = NB_PLACEMENT_REPLICATED + (nb_placement)_i;
    sample(&three, for_sampling(model, 1, 2 * LONGEST), alone, COUNT, sampling);
    for (int32_t i = 0; i < COUNT; i++)
        assert_same_draws(alone[i].draws, draws_of(&together, i), NEW_TOKENS);

    /* With an end token, the examples take over each other's caches at different times. */
    sampling.end_tokens[sampling.end_token_count++] = alone[0].draws[3].token;
    sample(&one, for_sampling(model, 2, LONGEST), &together, 1, sampling);
    for (int32_t i = 0; i < COUNT; i++) {
        int32_t count = 1;
        while (count < NEW_TOKENS && alone[i].draws[count - 1].token != sampling.end_tokens[0])
            count++;
        assert_same_draws(draws_of(&together, i), alone[i].draws, count);
        for (; count < NEW_TOKENS; count++)
            ck_assert_int_eq(draws_of(&together, i)[count].token, -1);
    }
    free_batches(alone, COUNT);
    nb_micro_batch_free(&together);
    tiny_model_free(&model);
}
END_TEST

START_TEST(equal_prompts_are_read_once_in_the_beats_that_were_foretold)
{
    tiny_model model = tiny_model_new("{}"), sampler = for_sampling(model, 4, LONG_PROMPT);
    nb_backend backend = cpu_backend(1);
    nb_micro_batch batch = as_prompts(BATCH(0, LONG_PROMPT, LONG_PROMPT, LONG_PROMPT, LONG_PROMPT));
    for (int32_t i = 1; i < batch.example_count; i++)
        begin_alike(&batch, i, LONG_PROMPT);
    nb_node *node = open_node(&backend, &sampler);
    nb_pulse pulse = {0};
    sample_with(node, &batch, 1, (nb_step){.sampling = warm, .pulse = &pulse});
    ck_assert_int_eq(pulse.beat_count, 3 * (int64_t)(2 + NEW_TOKENS));
    ck_assert_int_eq(pulse.beat_count,
                     nb_sampling_beat_count(&model.workload.config, &batch, &warm));
    nb_node_free(node);
    nb_micro_batch_free(&batch);
    tiny_model_free(&model);
}
END_TEST

START_TEST(a_reused_cache_spares_the_reading_and_changes_no_draw)
{
    enum { SECOND_PROMPT = LONG_PROMPT + NEW_TOKENS + 5 };
    tiny_model model = model_at(mixers[_i]), sampler = for_sampling(model, 1, SECOND_PROMPT);
    nb_backend backend = cpu_backend(1);
    nb_micro_batch first = as_prompts(BATCH(0, LONG_PROMPT));
    nb_micro_batch second = as_prompts(BATCH(0, SECOND_PROMPT));
    nb_node *node = open_node(&backend, &sampler);
    sample_with(node, &first, 1, (nb_step){.sampling = warm});
    for (int32_t i = 0; i < NEW_TOKENS; i++)
        second.tokens[LONG_PROMPT + i] = first.draws[i].token;
    nb_micro_batch afresh = nb_micro_batch_copy(&second);

    nb_pulse pulse = {0};
    sample_with(node, &second, 1,
                (nb_step){.sampling = warm, .pulse = &pulse, .decoding.reuses_caches = true});
    ck_assert_int_eq(pulse.beat_count, 3 * (int64_t)(1 + NEW_TOKENS));
    pulse.beat_count = 0;
    sample_with(node, &afresh, 1, (nb_step){.sampling = warm, .pulse = &pulse});
    ck_assert_int_eq(pulse.beat_count, 3 * (int64_t)(2 + NEW_TOKENS));
    assert_same_draws(second.draws, afresh.draws, NEW_TOKENS);
    nb_node_free(node);
    free_batches((nb_micro_batch[]){first, second, afresh}, 3);
    tiny_model_free(&model);
}
END_TEST

/* -- Runs -- */

static bool is_there(void *context, int64_t value_count)
{
    (void)context, (void)value_count;
    return true;
}

static bool cancel(void *pulse, const nb_micro_batch *batch, int32_t example, int32_t count)
{
    (void)batch, (void)example;
    ((nb_pulse *)pulse)->cancelled |= count == 2;
    return true;
}

START_TEST(a_training_node_is_bound_fed_cancelled_and_finds_faults)
{
    tiny_model model = tiny_model_new("{}"), sampler = for_sampling(model, 2, 40);
    nb_backend backend = cpu_backend(2);
    nb_micro_batch expected = as_prompts(BATCH(0, 40, 9)), batch = nb_micro_batch_copy(&expected);
    sample(&backend, sampler, &expected, 1, warm);

    nb_error err;
    bool lacks_room;
    nb_node *node = open_node(&backend, &model);
    ASSERT_OK(nb_node_bind(node, &sampler.workload, &lacks_room, &err), err);
    nb_pulse pulse = {0};
    nb_step step = {.sampling = warm, .feed = {model.adapter->values, is_there, NULL}};
    nb_step cancelled = step;
    cancelled.pulse = &pulse;
    cancelled.decoding = (nb_decoding_options){.on_draw = cancel, .context = &pulse};
    ck_assert(sample_with(node, &batch, 1, cancelled).cancelled);
    ck_assert_int_eq(batch.draws[2].token, -1);
    ck_assert_ptr_null(sample_with(node, &batch, 1, step).fault);
    assert_same_draws(batch.draws, expected.draws, 2 * NEW_TOKENS);

    model.adapter->values[0] = NAN;
    ck_assert_str_eq(sample_with(node, &batch, 1, step).fault, "the logits are not finite");
    nb_node_free(node);
    free_batches((nb_micro_batch[]){batch, expected}, 2);
    tiny_model_free(&model);
}
END_TEST

START_TEST(a_window_bounds_its_cache)
{
    tiny_model model = model_at(2);
    tiny_model short_texts = for_sampling(model, 4, 1000),
               long_texts = for_sampling(model, 4, 9000);
    ck_assert_int_eq(nb_key_capacity(&long_texts.workload, 5),
                     nb_key_capacity(&short_texts.workload, 5));
    ck_assert_int_eq(nb_key_capacity(&long_texts.workload, 0), 9000 + NEW_TOKENS);
    tiny_model_free(&model);
}
END_TEST

/* -- Requests from a peer -- */

START_TEST(limits_are_rounded_up_coarsely)
{
    nb_sampling_limits limits = nb_sampling_limits_for(7, 300, 64);
    ck_assert_int_eq(limits.text_count, 8);
    ck_assert_int_eq(limits.text_length, 384);
    limits = nb_sampling_limits_for(INT32_MAX, INT32_MAX, INT32_MAX);
    ck_assert_int_eq(limits.text_count, NB_MAX_TEXTS_AT_ONCE);
    ck_assert_int_eq(limits.text_length, NB_MAX_MICRO_BATCH_TOKENS);
    for (int32_t n = 1; n <= NB_MAX_TEXTS_AT_ONCE; n++) {
        ck_assert_int_ge(nb_sampling_limits_for(n, 1, 1).text_count, n);
        ck_assert_int_ge(nb_sampling_limits_for(1, 7 * n, n).text_length, 8 * (int64_t)n);
    }
}
END_TEST

static void assert_refused(const nb_micro_batch *batch, nb_sampling sampling, const char *words)
{
    nb_error err;
    ck_assert(
        !nb_check_sampling(&sampling, TINY_VOCAB_SIZE, &err) ||
        !nb_check_prompts(batch, &sampling, (nb_sampling_limits){2, 64}, TINY_VOCAB_SIZE, &err));
    ck_assert_msg(strstr(err.message, words), "%s", err.message);
}

START_TEST(bad_prompts_and_settings_are_refused)
{
    nb_error err;
    nb_micro_batch batch = as_prompts(BATCH(0, 28, 1)), three = as_prompts(BATCH(0, 1, 1, 1));
    ASSERT_OK(nb_check_sampling(&warm, TINY_VOCAB_SIZE, &err), err);
    ASSERT_OK(nb_check_prompts(&batch, &warm, (nb_sampling_limits){2, 64}, TINY_VOCAB_SIZE, &err),
              err);
    assert_refused(&three, warm, "3 prompts");
    assert_refused(&batch, (nb_sampling){.max_new_tokens = 37}, "28 tokens");
    assert_refused(&batch, (nb_sampling){.max_new_tokens = 0}, "new tokens");
    assert_refused(&batch, (nb_sampling){1, .temperature = NAN}, "temperature");
    assert_refused(&batch, (nb_sampling){1, .top_k = -1}, "top_k");
    assert_refused(&batch, (nb_sampling){1, .top_p = NAN}, "top_p");
    assert_refused(&batch, (nb_sampling){1, .end_token_count = 65}, "65 end tokens");
    assert_refused(&batch, (nb_sampling){1, .end_token_count = 1, .end_tokens = {-1}}, "token -1");
    batch.tokens[28] = TINY_VOCAB_SIZE;
    assert_refused(&batch, warm, "token 211");
    batch.is_target[3] = 1;
    assert_refused(&batch, warm, "targets");
    batch.example_lengths[1] = 2;
    assert_refused(&batch, warm, "add up");
    batch.example_lengths[1] = 0;
    assert_refused(&batch, warm, "0 tokens");
    free_batches((nb_micro_batch[]){batch, three}, 2);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, log_probabilities_are_minus_the_losses_of_training_to_the_bit, 0,
                        2 * NB_COUNT(models));
    tcase_add_loop_test(tests, draws_depend_on_no_neighbour_cache_device_or_placement, 0,
                        NB_COUNT(mixers));
    tcase_add_test(tests, equal_prompts_are_read_once_in_the_beats_that_were_foretold);
    tcase_add_loop_test(tests, a_reused_cache_spares_the_reading_and_changes_no_draw, 0,
                        NB_COUNT(mixers));
    tcase_add_test(tests, a_training_node_is_bound_fed_cancelled_and_finds_faults);
    tcase_add_test(tests, a_window_bounds_its_cache);
    tcase_add_test(tests, limits_are_rounded_up_coarsely);
    tcase_add_test(tests, bad_prompts_and_settings_are_refused);
}
