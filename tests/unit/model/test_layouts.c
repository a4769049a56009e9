/* Packing the newer families: their prefixes, what is passed over, and their kinds of weight. */
#include <stdlib.h>

#include "base/file.h"
#include "base/memory.h"
#include "fixtures.h"
#include "model/shards/cache/shard_cache.h"
#include "support/suite.h"

#define SIZES                                                                                  \
    "'vocab_size': 20, 'hidden_size': 16, 'intermediate_size': 24, 'num_attention_heads': 2, " \
    "'num_key_value_heads': 1, 'head_dim': 8"
#define GEMMA_3 "{'model_type': 'gemma3', 'text_config': {" SIZES ", 'num_hidden_layers': 1}}"
/* Its second layer borrows the keys of the first. */
#define GEMMA_4                                                                         \
    "{'model_type': 'gemma4', 'text_config': {" SIZES ", 'num_hidden_layers': 2,"       \
    " 'layer_types': ['full_attention', 'full_attention'], 'num_kv_shared_layers': 1, " \
    "'global_head_dim': 8,"                                                             \
    " 'hidden_size_per_layer_input': 5, 'vocab_size_per_layer_input': 20}}"
#define MISTRAL_3(options) \
    "{'model_type': 'mistral3', " options "'text_config': {" SIZES ", 'num_hidden_layers': 1}}"

static nb_error err;

/* Their values stay those of their first names. */
static void move_under(tensor_list *tensors, const char *prefix)
{
    for (nb_tensor_to_write *t = tensors->items; t < tensors->items + tensors->count; t++) {
        char *name = nb_strdup(nb_prefixed_name(prefix, t->name).text);
        free((void *)t->name);
        t->name = name;
    }
}

static nb_packed_model *load(tensor_list *tensors, const nb_model_config *config)
{
    save_tensors(tensors, "model.safetensors");
    return nb_packed_model_load(".", config, NB_QUANT_NF4, 1, NULL, &err);
}

static float first_sample(const char *name)
{
    uint16_t *values = sample_values(name, "BF16", 1);
    float value = nb_bf16_to_float(values[0]);
    free(values);
    return value;
}

START_TEST(every_prefix_gives_the_same_shards)
{
    nb_model_config config = whole_config(MISTRAL_3("'tie_word_embeddings': false, "));
    tensor_list tensors = model_tensors(&config, "BF16");
    nb_packed_model *plain = load(&tensors, &config);
    tensors = model_tensors(&config, "BF16");
    move_under(&tensors, nb_text_prefixes[_i]);
    set_tensor(&tensors, "vision_tower.layers.0.mlp.up_proj.weight", "F32", nb_vector_shape(3));
    set_tensor(&tensors, "model.multi_modal_projector.norm.weight", "F32", nb_vector_shape(3));
    nb_packed_model *moved = load(&tensors, &config);
    ASSERT_OK(plain && moved, err);
    assert_same_shards(plain, moved);
    nb_packed_model_free(plain);
    nb_packed_model_free(moved);
}
END_TEST

static const struct {
    const char *name;
    bool is_passed_over;
} extras[] = {
    {"model.audio_tower.output_proj.bias", true},
    {"model.language_model.layers.1.self_attn.v_proj.weight", true},
    {"model.language_model.layers.1.self_attn.k_norm.weight", true},
    {"model.language_model.layers.0.self_attn.k_proj.bias", false},
    {"model.language_model.layers.1.self_attn.q_proj.bias", false},
    {"model.language_model.layers.1.router.scale", false},
    {"model.vision_tower_2.weight", false},
    {"mtp.norm.weight", false},
    {"model.norm.weight", false},
};

START_TEST(only_other_parts_and_unused_keys_are_passed_over)
{
    nb_model_config config = whole_config(GEMMA_4);
    tensor_list tensors = model_tensors(&config, "BF16");
    move_under(&tensors, "model.language_model.");
    set_tensor(&tensors, extras[_i].name, "BF16", nb_vector_shape(16));
    nb_packed_model *model = load(&tensors, &config);
    if (extras[_i].is_passed_over)
        ASSERT_OK(model, err);
    else
        ASSERT_REFUSED(model, err, extras[_i].name);
    nb_packed_model_free(model);
}
END_TEST

START_TEST(missing_tensor_is_named_as_the_checkpoint_would_name_it)
{
    nb_model_config config = whole_config(MISTRAL_3("'tie_word_embeddings': false, "));
    tensor_list tensors = model_tensors(&config, "BF16");
    remove_tensor(&tensors, "lm_head.weight");
    move_under(&tensors, "language_model.model.");
    ASSERT_REFUSED(load(&tensors, &config), err, "lack language_model.lm_head.weight");
}
END_TEST

START_TEST(head_that_the_class_would_tie_may_be_left_out)
{
    nb_model_config config = whole_config(MISTRAL_3(""));
    tensor_list tensors = model_tensors(&config, "BF16");
    remove_tensor(&tensors, "lm_head.weight");
    nb_packed_model *model = load(&tensors, &config);
    ASSERT_OK(model, err);
    nb_model_weights *weights = view_weights(model, &config);
    ck_assert_mem_eq(weights->head.values, weights->embedding.values, sizeof(uint16_t[20][16]));
    free(weights);
    nb_packed_model_free(model);
}
END_TEST

START_TEST(norm_that_is_stored_less_one_is_packed_whole_in_fp32)
{
    nb_model_config config = whole_config(GEMMA_3);
    tensor_list tensors = model_tensors(&config, "BF16");
    nb_packed_model *model = load(&tensors, &config);
    ASSERT_OK(model, err);
    nb_model_weights *weights = view_weights(model, &config);
    const nb_weight *q_norm = &weights->layers[0].norms[NB_Q_NORM], *last = &weights->final_norm;
    ck_assert(q_norm->format == NB_WEIGHT_F32 && last->format == NB_WEIGHT_F32);
    ck_assert_float_eq(*(const float *)q_norm->values,
                       1 + first_sample("model.layers.0.self_attn.q_norm.weight"));
    ck_assert_float_eq(*(const float *)last->values, 1 + first_sample("model.norm.weight"));
    free(weights);
    nb_packed_model_free(model);
}
END_TEST

static const char *const float_types[] = {"BF16", "F32"};

START_TEST(table_of_layer_inputs_ends_its_shard_and_stays_on_the_host)
{
    nb_model_config config = whole_config(GEMMA_4);
    tensor_list tensors = model_tensors(&config, float_types[_i]);
    nb_packed_model *model = load(&tensors, &config);
    ASSERT_OK(model, err);
    const nb_shard *shard = &model->shards[NB_EMBEDDING_STAGE];
    size_t placed_bytes =
        shard->size_bytes - nb_layer_input_table_bytes(&config, shard->size_bytes);
    uint8_t *placed = nb_alloc(placed_bytes, 1);
    nb_model_weights *weights = nb_alloc(1, sizeof *weights);
    ASSERT_OK(nb_shard_view(weights, &config, NB_EMBEDDING_STAGE, shard, placed, &err), err);
    ck_assert_ptr_eq(weights->embedding.values, placed + NB_SHARD_ALIGNMENT);
    ck_assert_ptr_eq(weights->layer_input_table.values, shard->data + placed_bytes);
    free(weights);
    free(placed);
    nb_packed_model_free(model);
}
END_TEST

START_TEST(table_of_another_type_than_the_embedding_is_refused)
{
    nb_model_config config = whole_config(GEMMA_4);
    tensor_list tensors = model_tensors(&config, "BF16");
    set_tensor(&tensors, "model.embed_tokens_per_layer.weight", "F32", nb_matrix_shape(20, 10));
    ASSERT_REFUSED(load(&tensors, &config), err, "embed_tokens_per_layer.weight is F32");
}
END_TEST

START_TEST(shard_that_is_streamed_into_the_cache_equals_the_one_on_the_heap)
{
    nb_model_config config = whole_config(GEMMA_4);
    tensor_list tensors = model_tensors(&config, float_types[_i]);
    nb_packed_model *on_heap = load(&tensors, &config);
    nb_shard_cache cache = {"cache", 1 << 20};
    bool was_cached;
    nb_packed_model *cached =
        nb_shard_cache_load_model(&cache, ".", &config, NB_QUANT_NF4, 1, NULL, &was_cached, &err);
    ASSERT_OK(on_heap && cached, err);
    ck_assert(cached->shards[NB_EMBEDDING_STAGE].file);
    assert_same_shards(on_heap, cached);

    nb_shard again;
    ASSERT_OK(nb_remove_tree("cache/packed-v1", &err) &&
                  nb_make_directories("cache/packed-v1", &err),
              err);
    ASSERT_OK(
        nb_shard_repack(&again, &cached->shards[NB_EMBEDDING_STAGE], NB_EMBEDDING_STAGE,
                        &(nb_shard_origin){.folder = ".", .config = &config, .quant = NB_QUANT_NF4},
                        &err),
        err);
    ck_assert(again.file);
    ck_assert_mem_eq(again.data, on_heap->shards[NB_EMBEDDING_STAGE].data, again.size_bytes);
    nb_shard_release(&again);
    nb_packed_model_free(on_heap);
    nb_packed_model_free(cached);
}
END_TEST

START_TEST(host_can_read_each_layers_output_scale)
{
    nb_model_config config = whole_config(GEMMA_4);
    tensor_list tensors = model_tensors(&config, "BF16");
    nb_packed_model *model = load(&tensors, &config);
    ASSERT_OK(model, err);
    nb_model_weights *weights = view_weights(model, &config);
    ck_assert_float_eq(weights->layers[1].output_scale,
                       first_sample("model.layers.1.layer_scalar"));
    free(weights);
    nb_packed_model_free(model);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, every_prefix_gives_the_same_shards, 0, NB_PREFIX_COUNT);
    tcase_add_loop_test(tests, only_other_parts_and_unused_keys_are_passed_over, 0,
                        NB_COUNT(extras));
    tcase_add_test(tests, missing_tensor_is_named_as_the_checkpoint_would_name_it);
    tcase_add_test(tests, head_that_the_class_would_tie_may_be_left_out);
    tcase_add_test(tests, norm_that_is_stored_less_one_is_packed_whole_in_fp32);
    tcase_add_loop_test(tests, table_of_layer_inputs_ends_its_shard_and_stays_on_the_host, 0,
                        NB_COUNT(float_types));
    tcase_add_test(tests, table_of_another_type_than_the_embedding_is_refused);
    tcase_add_loop_test(tests, shard_that_is_streamed_into_the_cache_equals_the_one_on_the_heap, 0,
                        NB_COUNT(float_types));
    tcase_add_test(tests, host_can_read_each_layers_output_scale);
}
