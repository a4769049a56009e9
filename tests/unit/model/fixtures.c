#include "fixtures.h"

#include <openssl/evp.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "model/config_reader.h"
#include "model/families/layers.h"
#include "model/shards/shard_format.h"
#include "support/suite.h"

#define TINY_CONFIG                                                                         \
    "{'model_type': 'llama', 'vocab_size': 20, 'hidden_size': 16, 'intermediate_size': 24," \
    " 'num_hidden_layers': 2, 'num_attention_heads': 2}"

json_t *read_expected(const char *name)
{
    nb_error err;
    char *path = nb_format(EXPECTED_DIR "/%s", name);
    json_t *expected = nb_json_read(path, 0, &err);
    ASSERT_OK(expected, err);
    free(path);
    return expected;
}

static char *with_double_quotes(const char *text)
{
    char *copy = nb_strdup(text);
    for (char *quote = copy; (quote = strchr(quote, '\''));)
        *quote = '"';
    return copy;
}

static json_t *parse_object(const char *text)
{
    char *json = with_double_quotes(text);
    json_t *object = json_loads(json, 0, NULL);
    ck_assert_msg(object, "%s is not JSON", json);
    free(json);
    return object;
}

void write_json(const char *path, const char *text)
{
    char *json = with_double_quotes(text);
    nb_test_write(path, json);
    free(json);
}

char *tiny_config_text(const char *overrides)
{
    json_t *config = parse_object(TINY_CONFIG);
    json_object_update_new(config, parse_object(overrides));
    char *text = json_dumps(config, 0);
    json_decref(config);
    return text;
}

bool parse_tiny_config(nb_model_config *config, const char *overrides, nb_error *err)
{
    char *text = tiny_config_text(overrides);
    bool ok = nb_model_config_parse(config, text, strlen(text), "config.json", err);
    free(text);
    return ok;
}

nb_model_config tiny_config(const char *overrides)
{
    nb_error err;
    nb_model_config config;
    ASSERT_OK(parse_tiny_config(&config, overrides, &err), err);
    return config;
}

nb_model_config whole_config(const char *text)
{
    nb_error err;
    nb_model_config config;
    char *json = with_double_quotes(text);
    ASSERT_OK(nb_model_config_parse(&config, json, strlen(json), "config.json", &err), err);
    free(json);
    return config;
}

nb_model_config config_of_case(const json_t *recorded)
{
    const json_t *whole = json_object_get(recorded, "config");
    char *text = json_dumps(whole ? whole : json_object_get(recorded, "overrides"), 0);
    nb_model_config config = whole ? whole_config(text) : tiny_config(text);
    free(text);
    return config;
}

static uint32_t sample_bits(const char *dtype, uint64_t random)
{
    if (strcmp(dtype, "BF16") == 0)
        return (random & 0x83ffU) | 0x3c00U;
    if (strcmp(dtype, "F16") == 0)
        return random & 0xbfffU;
    return (random & 0x83ffffffU) | 0x3c000000U;
}

void *sample_values(const char *name, const char *dtype, int64_t count)
{
    uint64_t key = 0;
    for (const char *c = name; *c; c++)
        key = nb_mix(key, (uint8_t)*c);
    size_t value_bytes = strstr(dtype, "F16") ? 2 : 4;
    char *values = nb_alloc((size_t)count, value_bytes);
    for (size_t i = 0; i < (size_t)count; i++) {
        uint32_t bits = sample_bits(dtype, nb_mix(key, i));
        memcpy(values + i * value_bytes, &bits, value_bytes);
    }
    return values;
}

void remove_tensor(tensor_list *list, const char *name)
{
    for (size_t i = 0; i < list->count; i++) {
        nb_tensor_to_write removed = list->items[i];
        if (strcmp(removed.name, name) == 0) {
            list->items[i] = list->items[--list->count];
            free((void *)removed.name);
            free((void *)removed.data);
            return;
        }
    }
}

void *set_tensor(tensor_list *list, const char *name, const char *dtype, nb_shape shape)
{
    remove_tensor(list, name);
    NB_ASSERT(list->count < NB_COUNT(list->items));
    int64_t count = 1;
    for (int i = 0; i < shape.dim_count; i++)
        count *= shape.dims[i];
    void *values = sample_values(name, dtype, count);
    list->items[list->count++] = (nb_tensor_to_write){nb_strdup(name), dtype, shape, values};
    return values;
}

tensor_list model_tensors(const nb_model_config *config, const char *dtype)
{
    tensor_list list = {0};
    for (int32_t index = 0; index < nb_shard_count(config); index++) {
        nb_slot slots[NB_MAX_SHARD_WEIGHTS];
        int count = nb_shard_slots(slots, config, index);
        for (const nb_slot *slot = slots; slot < slots + count; slot++)
            if (slot->role != NB_ROLE_HEAD || !config->tied_embeddings)
                set_tensor(&list, slot->name, dtype, slot->shape);
    }
    return list;
}

void save_tensors(tensor_list *list, const char *path)
{
    nb_error err;
    ASSERT_OK(nb_safetensors_write(path, list->items, list->count, &err), err);
    for (size_t i = 0; i < list->count; i++) {
        free((void *)list->items[i].name);
        free((void *)list->items[i].data);
    }
    list->count = 0;
}

nb_model_weights *view_weights(const nb_packed_model *model, const nb_model_config *config)
{
    nb_error err;
    nb_model_weights *weights = nb_alloc(1, sizeof *weights);
    for (int32_t i = 0; i < model->shard_count; i++) {
        const nb_shard *shard = &model->shards[i];
        ASSERT_OK(nb_shard_view(weights, config, i, shard, shard->data, &err), err);
    }
    return weights;
}

void assert_same_shards(const nb_packed_model *a, const nb_packed_model *b)
{
    ck_assert_int_eq(a->shard_count, b->shard_count);
    for (int32_t i = 0; i < a->shard_count; i++) {
        ck_assert_uint_eq(a->shards[i].size_bytes, b->shards[i].size_bytes);
        ck_assert(memcmp(a->shards[i].data, b->shards[i].data, a->shards[i].size_bytes) == 0);
    }
}

hex_digest digest_of(const char *algorithm, const void *data, size_t size_bytes)
{
    uint8_t sum[EVP_MAX_MD_SIZE];
    size_t sum_bytes = 0;
    hex_digest digest;
    bool ok = EVP_Q_digest(NULL, algorithm, NULL, data, size_bytes, sum, &sum_bytes);
    NB_ASSERT(ok && 2 * sum_bytes < sizeof digest.text);
    nb_hex(digest.text, sum, sum_bytes);
    return digest;
}

void assert_digest(const json_t *recorded, const char *key, const void *data, int64_t size)
{
    ck_assert_msg(
        strcmp(digest_of("SHA256", data, (size_t)size).text, nb_json_text(recorded, key)) == 0,
        "the %s differ", key);
}

nb_packed_model *pack_recorded_matrix(nb_weight *weight, const json_t *recorded, nb_quant quant)
{
    const char *dtype;
    int rows, cols, zero_count;
    ck_assert(json_unpack((json_t *)recorded, "{s:s, s:i, s:i, s:i}", "dtype", &dtype, "rows",
                          &rows, "cols", &cols, "zero_count", &zero_count) == 0);
    nb_model_config config = tiny_config("{'num_hidden_layers': 1}");
    nb_layer_design design = {.attention = nb_kind_of(&config, 0)->attention, .mlp_width = rows};
    config.hidden_size = cols;
    nb_set_layer(&config, 0, &design);
    tensor_list tensors = model_tensors(&config, dtype);
    void *values = set_tensor(&tensors, "model.layers.0.mlp.up_proj.weight", dtype,
                              nb_matrix_shape(rows, cols));
    memset(values, 0, (size_t)zero_count * sizeof(uint16_t));
    save_tensors(&tensors, "model.safetensors");

    nb_error err;
    nb_packed_model *model = nb_packed_model_load(".", &config, quant, 2, NULL, &err);
    ASSERT_OK(model, err);
    nb_model_weights *weights = view_weights(model, &config);
    *weight = weights->layers[0].modules[NB_UP_PROJ];
    free(weights);
    return model;
}

int modules_in(const nb_module_set *set, int32_t layer)
{
    int bits = 0;
    for (nb_module_id m = 0; m < NB_MODULE_COUNT; m++)
        bits |= set->has[layer][m] << m;
    return bits;
}
