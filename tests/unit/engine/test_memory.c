/* The plan that is made at joining, and its three levels. */
#include <stdlib.h>

#include "fake_gpus.h"
#include "fixture.h"

#define RESERVE_BYTES ((size_t)512 << 20)

static nb_memory_use use_of(const nb_backend *backend, const nb_workload *workload)
{
    nb_error err;
    nb_budget budget;
    nb_device *device = nb_backend_open(backend, 0, &err);
    ASSERT_OK(nb_memory_budget(&budget, backend, &device, workload, &err), err);
    backend->kernels->device_close(device);
    return budget.uses[0];
}

static const char *const target_lists[] = {"all-linear", "q_proj,down_proj", "up_proj"};

START_TEST(first_level_that_fits_is_taken_and_all_give_the_same_bytes)
{
    nb_error err;
    tiny_model model = tiny_model_new("{\"attention_bias\": true, \"intermediate_size\": 99, "
                                      "\"tie_word_embeddings\": true}");
    nb_workload *w = &model.workload;
    w->lora.dropout = 0.1;
    nb_list targets = {0};
    nb_list_split(&targets, target_lists[_i], ",");
    ASSERT_OK(nb_lora_set_targets(&w->lora, &w->config, targets, &err), err);
    nb_list_free(&targets);
    renew_adapter(&model);
    nb_micro_batch batches[] = {BATCH(0, 90, 38), BATCH(2, 7)};
    nb_backend backend = fake_gpu_backend(1);
    backend.placement = NB_PLACEMENT_REPLICATED;
    sums expected = sum_with(&backend, &model, batches, 2);

    for (nb_memory_level level = NB_KEEP_ALL; level <= NB_KEEP_LAYER_INPUTS; level++) {
        nb_memory_use use = use_of(&backend, w);
        gpus.free_bytes = use.size_bytes + RESERVE_BYTES;
        ck_assert_int_eq(use_of(&backend, w).level, level);
        assert_same_sums(sum_with(&backend, &model, batches, 2), &expected);
        gpus.free_bytes--;
    }
    ASSERT_REFUSED(nb_node_open(&backend, w, &err), err, "use --placement auto");
    backend.placement = NB_PLACEMENT_AUTO;
    gpus.free_bytes -= model.base->size_bytes;
    ASSERT_REFUSED(nb_node_open(&backend, w, &err), err, "lower --micro-batch-tokens");

    free(expected.gradient);
    free_batches(batches, NB_COUNT(batches));
    tiny_model_free(&model);
}
END_TEST

START_TEST(activations_option_forces_the_first_or_last_level)
{
    nb_error err;
    tiny_model model = tiny_model_new("{}");
    nb_backend backend = fake_gpu_backend(1);
    backend.activations = NB_ACTIVATIONS_RECOMPUTE;
    ck_assert_int_eq(use_of(&backend, &model.workload).level, NB_KEEP_LAYER_INPUTS);

    backend.activations = NB_ACTIVATIONS_KEEP;
    gpus.free_bytes =
        use_of(&backend, &model.workload).size_bytes + RESERVE_BYTES - model.base->size_bytes;
    ASSERT_REFUSED(nb_node_open(&backend, &model.workload, &err), err, "use --activations auto");
    tiny_model_free(&model);
}
END_TEST

START_TEST(device_too_small_for_the_base_gives_the_figures)
{
    nb_error err;
    tiny_model model = tiny_model_new("{}");
    nb_backend backend = fake_gpu_backend(1);
    model.workload.base_bytes.of_shard[4] = (size_t)5 << 30; /* the head */
    gpus.free_bytes = (size_t)4 << 30;
    ck_assert_ptr_null(nb_node_open(&backend, &model.workload, &err));
    const char *parts[] = {"device 0", "need 5.5 GiB", "5.0 GiB for the base", "4.0 GiB is free",
                           "smaller --model"};
    for (size_t i = 0; i < NB_COUNT(parts); i++)
        ck_assert_msg(strstr(err.message, parts[i]), "%s lacks %s", err.message, parts[i]);
    tiny_model_free(&model);
}
END_TEST

START_TEST(micro_batch_too_large_for_the_host_is_refused_at_joining)
{
    nb_error err;
    tiny_model model = tiny_model_new("{}");
    nb_backend backend = cpu_backend(NB_MAX_DEVICES);
    model.workload.config.kinds[0].mlp_width = 1 << 17;
    model.workload.limits.token_count = NB_MAX_MICRO_BATCH_TOKENS;
    ASSERT_REFUSED(nb_node_open(&backend, &model.workload, &err), err, "on 262144 tokens");
    tiny_model_free(&model);
}
END_TEST

START_TEST(large_vocabulary_costs_a_chunk_of_logits_at_any_length)
{
    tiny_model model = tiny_model_new("{}");
    nb_backend backend = fake_gpu_backend(1);
    model.workload.limits = (nb_micro_batch_limits){32768, 32768, 0};
    size_t small_bytes = use_of(&backend, &model.workload).size_bytes;
    model.workload.config.vocab_size = 150000;
    size_t large_bytes = use_of(&backend, &model.workload).size_bytes;

    size_t chunk_bytes = (size_t)backend.kernels->loss_chunk_rows * 150000 * sizeof(float);
    ck_assert_uint_le(large_bytes - small_bytes, chunk_bytes);
    ck_assert_int_le(backend.kernels->loss_chunk_rows, 1024);
    tiny_model_free(&model);
}
END_TEST

static void *no_more_memory(nb_device *device, size_t size_bytes, nb_error *err)
{
    (void)device, (void)size_bytes;
    nb_fail(err, "out of memory");
    return NULL;
}

START_TEST(longest_micro_batch_last_needs_no_more_memory)
{
    tiny_model model = tiny_model_new("{}");
    nb_micro_batch batches[] = {BATCH(0, 3), BATCH(1, 2, 2), BATCH(3, TINY_TOKENS)};
    nb_backend backend = fake_gpu_backend(2);
    nb_node *node = open_node(&backend, &model);
    gpus.kernels.allocate = no_more_memory;

    /* Nor does a result depend on how much room the plan had. */
    nb_backend cpu = cpu_backend(1);
    model.workload.limits = (nb_micro_batch_limits){1000, 500, 0};
    sums expected = sum_with(&cpu, &model, batches, 3);
    assert_same_sums(sum_on(node, &model, batches, 3), &expected);

    free(expected.gradient);
    nb_node_free(node);
    free_batches(batches, NB_COUNT(batches));
    tiny_model_free(&model);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, first_level_that_fits_is_taken_and_all_give_the_same_bytes, 0,
                        NB_COUNT(target_lists));
    tcase_add_test(tests, activations_option_forces_the_first_or_last_level);
    tcase_add_test(tests, device_too_small_for_the_base_gives_the_figures);
    tcase_add_test(tests, micro_batch_too_large_for_the_host_is_refused_at_joining);
    tcase_add_test(tests, large_vocabulary_costs_a_chunk_of_logits_at_any_length);
    tcase_add_test(tests, longest_micro_batch_last_needs_no_more_memory);
}
