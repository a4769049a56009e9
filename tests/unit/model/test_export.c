#include <stdlib.h>

#include "base/memory.h"
#include "fixtures.h"
#include "model/adapter/peft.h"
#include "model/export/export.h"
#include "model/formats/tensor_files.h"
#include "support/suite.h"

/* The embedding takes two bands of rows. */
#define LARGE "{'vocab_size': 270001, 'tie_word_embeddings': true}"
#define EMBEDDING "model.embed_tokens.weight"

/* The model goes in the working folder, and an adapter that changes nothing in "adapter". */
static void write_inputs(const nb_model_config *config, const char *overrides, tensor_list *tensors)
{
    char *text = tiny_config_text(overrides);
    nb_test_write("config.json", text);
    free(text);
    save_tensors(tensors, NB_WEIGHTS_FILE);

    nb_error err;
    nb_lora lora = {.rank = 2, .alpha = 4};
    ASSERT_OK(nb_lora_set_targets(&lora, config, NB_LIST("all-linear"), &err), err);
    nb_adapter *adapter = nb_adapter_new(&lora, config, 0, &err);
    ASSERT_OK(adapter && nb_make_directories("adapter", &err) &&
                  nb_peft_write("adapter", adapter, config, ".", NULL, &err),
              err);
    nb_adapter_free(adapter);
}

static nb_tensor_files *export(bool merges, const char *output, size_t file_limit_bytes)
{
    nb_error err;
    nb_export_options options = {
        .model = ".", .output = output, .file_limit_bytes = file_limit_bytes, .thread_count = 2};
    nb_merge_options merge = {.adapter = "adapter", .quant = NB_QUANT_NONE};
    ASSERT_OK(merges ? nb_export_merged(&options, &merge, &err) : nb_export_nf4(&options, &err),
              err);
    nb_tensor_files *checkpoint = nb_tensor_files_open_folder(output, &err);
    ASSERT_OK(checkpoint, err);
    return checkpoint;
}

/* The caller frees them. */
static void *bytes_of(const nb_stored_tensor *tensor)
{
    nb_error err;
    ck_assert_ptr_nonnull(tensor);
    void *bytes = nb_alloc(tensor->size_bytes, 1);
    ASSERT_OK(nb_stored_tensor_read(bytes, tensor, 0, tensor->size_bytes, &err), err);
    return bytes;
}

START_TEST(several_files_hold_what_one_would_with_scales_beside_their_codes)
{
    bool merges = _i % 2, has_experts = _i / 2;
    const char *overrides = has_experts ? "{'model_type': 'mixtral', 'num_key_value_heads': 2,"
                                          " 'num_local_experts': 2}"
                                        : "{}";
    nb_model_config config = tiny_config(overrides);
    tensor_list tensors = model_tensors(&config, "BF16");
    if (has_experts) { /* one stack is then spread over files */
        remove_tensor(&tensors, "model.layers.0.mlp.experts.gate_up_proj");
        for (int i = 0; i < 4; i++) {
            nb_tensor_name name =
                nb_spell_name("model.layers.0.mlp.experts.%d.w%d.weight", i / 2, 1 + i % 2 * 2);
            set_tensor(&tensors, name.text, "BF16", nb_matrix_shape(24, 16));
        }
    }
    write_inputs(&config, overrides, &tensors);
    nb_tensor_files *whole = export(merges, "whole", NB_EXPORT_FILE_BYTES);
    nb_tensor_files *split = export(merges, "split", 2000);
    ck_assert_ptr_null(nb_tensor_files_at(whole, 1));
    ck_assert_ptr_nonnull(nb_tensor_files_at(split, 2));

    for (const nb_stored_tensor *one; (one = nb_tensor_files_take_leftover(whole));) {
        const nb_stored_tensor *other = nb_tensor_files_take(split, one->name);
        void *expected = bytes_of(one), *found = bytes_of(other);
        ck_assert(nb_shape_equal(&one->shape, &other->shape));
        ck_assert_mem_eq(found, expected, one->size_bytes);
        char *scales_name = nb_format("%s.absmax", one->name);
        const nb_stored_tensor *scales = nb_tensor_files_take(split, scales_name);
        ck_assert(!scales || scales->file == other->file);
        free(scales_name);
        free(found);
        free(expected);
    }
    ck_assert_ptr_null(nb_tensor_files_take_leftover(split));
    nb_tensor_files_free(split);
    nb_tensor_files_free(whole);
}
END_TEST

START_TEST(every_finite_16_bit_value_survives_a_merge)
{
    const char *dtype = _i ? "F16" : "BF16";
    uint16_t infinity = _i ? 0x7c00 : 0x7f80;
    nb_model_config config = tiny_config(LARGE);
    tensor_list tensors = model_tensors(&config, dtype);
    size_t count = (size_t)config.vocab_size * (size_t)config.hidden_size;
    uint16_t *stored = set_tensor(&tensors, EMBEDDING, dtype,
                                  nb_matrix_shape(config.vocab_size, config.hidden_size));
    uint16_t *expected = nb_alloc(count, sizeof *expected);
    for (size_t i = 0; i < count; i++)
        stored[i] = expected[i] = (uint16_t)(i / 2 % infinity | i % 2 << 15);
    write_inputs(&config, LARGE, &tensors);

    nb_tensor_files *merged = export(true, "merged", NB_EXPORT_FILE_BYTES);

    void *found = bytes_of(nb_tensor_files_take(merged, EMBEDDING));
    ck_assert(memcmp(found, expected, count * sizeof *expected) == 0);
    free(found);
    free(expected);
    nb_tensor_files_free(merged);
}
END_TEST

START_TEST(fused_fp8_experts_of_another_part_are_decoded_by_a_merge)
{
    enum { EXPERT_VALUES = 3 * 4, FP8_ONE = 0x38 };
    const char *overrides =
        "{'model_type': 'qwen3_5_text', 'layer_types': ['full_attention', 'full_attention'],"
        " 'num_key_value_heads': 2, 'head_dim': 8, 'quantization_config': {'quant_method': 'fp8', "
        "'weight_block_size': [2, 4]}}";
    const char *name = "mtp.layers.0.mlp.experts.down_proj",
               *linear = "model.layers.0.mlp.up_proj.weight";
    nb_model_config config = tiny_config(overrides);
    tensor_list tensors = model_tensors(&config, "BF16");
    memset(set_tensor(&tensors, linear, "F8_E4M3", nb_matrix_shape(24, 16)), FP8_ONE,
           (size_t)24 * 16);
    set_tensor(&tensors, nb_spell_name("%s_scale", linear).text, "F32", nb_vector_shape(1));
    nb_shape shape = {3, {2, 3, 4}};
    memset(set_tensor(&tensors, name, "F8_E4M3", shape), FP8_ONE, (size_t)2 * EXPERT_VALUES);
    static const float scales[] = {1, 2, 3, 4}, rows[] = {1, 1, 2, 3, 3, 4};
    memcpy(set_tensor(&tensors, nb_spell_name("%s_scale_inv", name).text, "F32",
                      (nb_shape){3, {2, 2, 1}}),
           scales, sizeof scales);
    write_inputs(&config, overrides, &tensors);

    nb_tensor_files *merged = export(true, "merged", NB_EXPORT_FILE_BYTES);

    const nb_stored_tensor *stack = nb_tensor_files_take(merged, name);
    uint16_t *found = bytes_of(stack);
    ck_assert(nb_shape_equal(&stack->shape, &shape));
    for (int i = 0; i < 2 * EXPERT_VALUES; i++)
        ck_assert_float_eq(nb_bf16_to_float(found[i]), rows[i / 4]);
    ck_assert_ptr_null(nb_tensor_files_take(merged, nb_spell_name("%s_scale_inv", name).text));
    free(found);
    nb_tensor_files_free(merged);
}
END_TEST

START_TEST(tekken_tokenizer_is_carried)
{
    nb_model_config config = tiny_config("{}");
    tensor_list tensors = model_tensors(&config, "BF16");
    write_inputs(&config, "{}", &tensors);
    nb_test_write("tekken.json", "{}");
    nb_tensor_files_free(export(_i, "result", NB_EXPORT_FILE_BYTES));
    ck_assert(nb_path_exists("result/tekken.json"));
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, fused_fp8_experts_of_another_part_are_decoded_by_a_merge);
    tcase_add_loop_test(tests, tekken_tokenizer_is_carried, 0, 2);
    tcase_add_loop_test(tests, several_files_hold_what_one_would_with_scales_beside_their_codes, 0,
                        4);
    tcase_add_loop_test(tests, every_finite_16_bit_value_survives_a_merge, 0, 2);
}
