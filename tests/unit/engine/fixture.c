#include "fixture.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/random.h"
#include "model/config_reader.h"

static nb_model_config tiny_config(const char *changes)
{
    json_t *json = json_pack(
        "{ss si si si si si si si si}", "model_type", "qwen3", "vocab_size", TINY_VOCAB_SIZE,
        "hidden_size", 64, "intermediate_size", 96, "num_hidden_layers", 3, "num_attention_heads",
        4, "num_key_value_heads", 2, "head_dim", 16, "max_position_embeddings", 2048);
    ck_assert_int_eq(json_object_update_new(json, json_loads(changes, 0, NULL)), 0);
    char *text = nb_json_line(json);
    nb_error err;
    nb_model_config config;
    ASSERT_OK(nb_model_config_parse(&config, text, strlen(text), "config", &err), err);
    free(text);
    return config;
}

tiny_model tiny_model_new(const char *changes)
{
    nb_error err;
    tiny_model model = {.workload = {.purpose = NB_TRAIN,
                                     .config = tiny_config(changes),
                                     .lora = {.rank = 3, .alpha = 6},
                                     .limits = {TINY_TOKENS, TINY_TOKENS, 0}}};
    nb_workload *w = &model.workload;
    ASSERT_OK(nb_lora_set_targets(&w->lora, &w->config, NB_LIST("all-linear"), &err), err);
    ASSERT_OK(model.base = nb_packed_model_random(&w->config, NB_QUANT_NF4, 1, &err), err);
    w->base_bytes = nb_base_bytes(&w->config, model.base->shards);
    renew_adapter(&model);
    return model;
}

void renew_adapter(tiny_model *model)
{
    nb_error err;
    nb_workload *w = &model->workload;
    nb_adapter_free(model->adapter);
    ASSERT_OK(model->adapter = nb_adapter_zeroed(&w->lora, &w->config, &err), err);
    w->parameters = model->adapter->parameters;
    nb_random random = nb_random_start(0, NB_RANDOM_SYNTHETIC, 0);
    for (int64_t i = 0; i < model->adapter->value_count; i++)
        model->adapter->values[i] = 0.4F * (nb_random_unit(&random) - 0.5F);
}

void tiny_model_free(tiny_model *model)
{
    nb_packed_model_free(model->base);
    nb_adapter_free(model->adapter);
}

nb_backend cpu_backend(int device_count)
{
    nb_error err;
    nb_backend backend;
    nb_device_options options = {.choice = NB_DEVICE_CPU, .device_count = device_count};
    ASSERT_OK(nb_backend_choose(&backend, &options, &err), err);
    return backend;
}

nb_node *open_node(const nb_backend *backend, const tiny_model *model)
{
    nb_error err;
    nb_node *node = nb_node_open(backend, &model->workload, &err);
    ASSERT_OK(node, err);
    ASSERT_OK(nb_node_place_base(node, model->base->shards, &err), err);
    ASSERT_OK(nb_node_set_adapter(node, model->adapter->values, &err), err);
    return node;
}

nb_micro_batch make_batch(int64_t first_id, const int32_t *lengths)
{
    int32_t example_count = 0, token_count = 0;
    while (lengths[example_count] > 0)
        token_count += lengths[example_count++];
    nb_micro_batch batch = nb_micro_batch_new(token_count, example_count);
    for (int32_t example = 0, row = 0; example < example_count; example++) {
        batch.example_lengths[example] = lengths[example];
        batch.example_ids[example] = first_id + example;
        nb_random random = nb_random_start(1, NB_RANDOM_SYNTHETIC, (uint64_t)(first_id + example));
        for (int32_t position = 0; position < lengths[example]; position++, row++) {
            batch.tokens[row] = (int32_t)nb_random_below(&random, TINY_VOCAB_SIZE);
            batch.is_target[row] = position > 0;
        }
    }
    return batch;
}

void free_batches(nb_micro_batch *batches, size_t count)
{
    for (size_t i = 0; i < count; i++)
        nb_micro_batch_free(&batches[i]);
}

nb_step step_of(const nb_micro_batch *batches, size_t count)
{
    nb_step step = {.number = 1, .micro_batch_count = (int32_t)count};
    for (size_t i = 0; i < count; i++)
        for (int32_t row = 0; row < batches[i].token_count; row++)
            step.target_count += batches[i].is_target[row];
    return step;
}

typedef struct {
    const nb_micro_batch *batches;
    size_t count, next;
} queue;

static const nb_micro_batch *pop(void *context, int32_t *index)
{
    queue *q = context;
    *index = (int32_t)q->next;
    return q->next < q->count ? &q->batches[q->next++] : NULL;
}

bool run_batches(nb_node *node, nb_run_result *result, const nb_step *step,
                 const nb_micro_batch *batches, size_t count, nb_error *err)
{
    return nb_node_run(node, result, step, pop, &(queue){batches, count, 0}, err);
}

sums sum_on(nb_node *node, const tiny_model *model, const nb_micro_batch *batches, size_t count)
{
    nb_error err;
    nb_run_result result;
    nb_step step = step_of(batches, count);
    ASSERT_OK(run_batches(node, &result, &step, batches, count, &err), err);
    ck_assert_ptr_null(result.fault);
    int64_t value_count = model->adapter->value_count;
    sums s = {result.loss_sum, nb_alloc((size_t)value_count, sizeof(int64_t)), value_count};
    ASSERT_OK(nb_node_read_sum(node, s.gradient, (nb_span){0, value_count}, &err), err);
    return s;
}

sums sum_with(const nb_backend *backend, const tiny_model *model, const nb_micro_batch *batches,
              size_t count)
{
    nb_node *node = open_node(backend, model);
    sums s = sum_on(node, model, batches, count);
    nb_node_free(node);
    return s;
}

void assert_same_sums(sums actual, const sums *expected)
{
    int64_t differing = 0, zeros = 0;
    for (int64_t i = 0; i < expected->value_count; i++) {
        differing += actual.gradient[i] != expected->gradient[i];
        zeros += expected->gradient[i] == 0;
    }
    ck_assert_int_eq(actual.loss, expected->loss);
    ck_assert_int_eq(differing, 0);
    ck_assert_int_lt(zeros, expected->value_count / 10);
    free(actual.gradient);
}

void capture_log(void)
{
    ck_assert(freopen("log", "w", stderr));
}

bool log_says(const char *words)
{
    nb_error err;
    nb_buffer log = {0};
    fflush(stderr);
    ASSERT_OK(nb_read_file(&log, "log", 1 << 20, &err), err);
    bool found = log.size > 0 && strstr(log.data, words);
    nb_buffer_free(&log);
    return found;
}
