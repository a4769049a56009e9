#include <math.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/memory.h"
#include "fixtures.h"
#include "model/adapter/peft.h"
#include "model/formats/tensor_files.h"
#include "support/suite.h"

#define SAVED_BY_PEFT EXPECTED_DIR "/adapter"
#define LAYERS "base_model.model.model.layers."
#define UP_A LAYERS "1.mlp.up_proj.lora_A.weight"
#define UP_B LAYERS "1.mlp.up_proj.lora_B.weight"

static nb_adapter *read_adapter(const char *folder)
{
    nb_error err;
    nb_model_config config = tiny_config("{}");
    nb_adapter *adapter = nb_peft_read(folder, &config, &err);
    ASSERT_OK(adapter, err);
    return adapter;
}

static void write_adapter(const nb_adapter *adapter, const char *base_model)
{
    nb_error err;
    nb_model_config config = tiny_config("{}");
    ASSERT_OK(nb_peft_write(".", adapter, &config, base_model, NULL, &err), err);
}

static void assert_read_refused(const char *folder, const char *words)
{
    nb_error err;
    nb_model_config config = tiny_config("{}");
    ASSERT_REFUSED(nb_peft_read(folder, &config, &err), err, words);
}

static void assert_sample(const float *values, const char *name, const char *dtype, int64_t count)
{
    nb_weight expected = {.format = strcmp(dtype, "F32") == 0    ? NB_WEIGHT_F32
                                    : strcmp(dtype, "BF16") == 0 ? NB_WEIGHT_BF16
                                                                 : NB_WEIGHT_F16,
                          .values = sample_values(name, dtype, count)};
    for (int64_t i = 0; i < count; i++) {
        float value;
        nb_weight_decode(&value, &expected, i, 1);
        ck_assert_float_eq(values[i], value);
    }
    free((void *)expected.values);
}

/* For rank 3. */
static void assert_up_proj(const nb_adapter *adapter, const char *dtype)
{
    enum { A_COUNT = 3 * 16, B_COUNT = 24 * 3 };
    const float *a =
        adapter->values +
        nb_find_parameter(&adapter->parameters, nb_layer_stage(1), NB_UP_PROJ, NB_LORA_A)->offset;
    assert_sample(a, UP_A, dtype, A_COUNT);
    assert_sample(a + A_COUNT, UP_B, dtype, B_COUNT);
}

static tensor_list up_proj_tensors(const char *dtype)
{
    write_json(NB_PEFT_CONFIG_FILE, "{'peft_type': 'LORA', 'r': 3, 'target_modules': ['up_proj']}");
    tensor_list tensors = {0};
    set_tensor(&tensors, UP_A, dtype, nb_matrix_shape(3, 16));
    set_tensor(&tensors, UP_B, dtype, nb_matrix_shape(24, 3));
    return tensors;
}

START_TEST(adapter_saved_by_peft_is_read_with_its_options)
{
    nb_adapter *adapter = read_adapter(SAVED_BY_PEFT);
    ck_assert_int_eq(adapter->lora.rank, 3);
    ck_assert_double_eq(adapter->lora.alpha, 5);
    ck_assert_double_eq(adapter->lora.dropout, 0.25);
    ck_assert(adapter->lora.use_rslora);
    ck_assert_int_eq(modules_in(&adapter->lora.targets, 0), 1 << NB_Q_PROJ | 1 << NB_DOWN_PROJ);
    ck_assert_int_eq(modules_in(&adapter->lora.targets, 1), 1 << NB_UP_PROJ | 1 << NB_DOWN_PROJ);
    assert_up_proj(adapter, "F32");
    nb_adapter_free(adapter);
}
END_TEST

static void assert_same_tensor(const nb_stored_tensor *ours, const nb_stored_tensor *theirs)
{
    nb_error err;
    ck_assert_msg(ours, "%s is missing", theirs->name);
    ck_assert_str_eq(ours->dtype, theirs->dtype);
    ck_assert(nb_shape_equal(&ours->shape, &theirs->shape));
    ck_assert_uint_eq(ours->first_byte % sizeof(float), 0);
    char a[512], b[512];
    ck_assert_uint_le(ours->size_bytes, sizeof a);
    ASSERT_OK(nb_stored_tensor_read(a, ours, 0, ours->size_bytes, &err), err);
    ASSERT_OK(nb_stored_tensor_read(b, theirs, 0, ours->size_bytes, &err), err);
    ck_assert_mem_eq(a, b, ours->size_bytes);
}

START_TEST(we_write_exactly_the_tensors_that_peft_writes)
{
    nb_error err;
    nb_adapter *adapter = read_adapter(SAVED_BY_PEFT);
    write_adapter(adapter, "owner/base");
    nb_tensor_files *ours = nb_tensor_files_open_file(NB_PEFT_WEIGHTS_FILE, &err);
    nb_tensor_files *theirs =
        nb_tensor_files_open_file(SAVED_BY_PEFT "/" NB_PEFT_WEIGHTS_FILE, &err);
    ASSERT_OK(ours && theirs, err);
    for (const nb_stored_tensor *tensor; (tensor = nb_tensor_files_take_leftover(theirs));)
        assert_same_tensor(nb_tensor_files_take(ours, tensor->name), tensor);
    ck_assert_ptr_null(nb_tensor_files_take_leftover(ours));
    nb_tensor_files_free(ours);
    nb_tensor_files_free(theirs);
    nb_adapter_free(adapter);
}
END_TEST

START_TEST(config_lists_the_targets_and_names_the_base)
{
    static const char *const shared_keys[] = {"peft_type",  "task_type",    "bias",      "r",
                                              "lora_alpha", "lora_dropout", "use_rslora"};
    nb_error err;
    nb_adapter *adapter = read_adapter(SAVED_BY_PEFT);
    write_adapter(adapter, "owner/base");
    json_t *ours = nb_json_read(NB_PEFT_CONFIG_FILE, 0, &err);
    json_t *theirs = read_expected("adapter/" NB_PEFT_CONFIG_FILE);
    /* json_equal tells the integer 5 from the real 5.0. */
    for (size_t i = 0; i < NB_COUNT(shared_keys); i++)
        ck_assert_msg(json_equal(json_object_get(ours, shared_keys[i]),
                                 json_object_get(theirs, shared_keys[i])),
                      "%s differs", shared_keys[i]);
    ck_assert_str_eq(nb_json_text(ours, "base_model_name_or_path"), "owner/base");
    json_t *targets = json_pack("[sss]", "model.layers.0.self_attn.q_proj",
                                "model.layers.1.mlp.up_proj", "down_proj");
    ck_assert(json_equal(json_object_get(ours, "target_modules"), targets));
    json_decref(targets);
    json_decref(ours);
    json_decref(theirs);
    nb_adapter_free(adapter);
}
END_TEST

static nb_hash hash_of_file(const char *path)
{
    nb_error err;
    nb_buffer content = {0};
    ASSERT_OK(nb_read_file(&content, path, 1 << 20, &err), err);
    nb_hash hash = nb_hash_of(content.data, content.size);
    nb_buffer_free(&content);
    return hash;
}

START_TEST(round_trip_keeps_every_byte)
{
    static const char base_model[] = "not UTF-8: \xff";
    nb_adapter *first = read_adapter(SAVED_BY_PEFT);
    first->lora.alpha = 1.0 / 3;
    write_adapter(first, base_model);
    nb_hash options = hash_of_file(NB_PEFT_CONFIG_FILE),
            values = hash_of_file(NB_PEFT_WEIGHTS_FILE);
    nb_adapter *second = read_adapter(".");
    ck_assert_double_eq(second->lora.alpha, first->lora.alpha);
    write_adapter(second, base_model);
    ck_assert(nb_hash_equal(options, hash_of_file(NB_PEFT_CONFIG_FILE)));
    ck_assert(nb_hash_equal(values, hash_of_file(NB_PEFT_WEIGHTS_FILE)));
    nb_adapter_free(first);
    nb_adapter_free(second);
}
END_TEST

START_TEST(sixteen_bit_adapter_is_widened)
{
    const char *dtype = _i ? "BF16" : "F16";
    tensor_list tensors = up_proj_tensors(dtype);
    save_tensors(&tensors, NB_PEFT_WEIGHTS_FILE);
    nb_adapter *adapter = read_adapter(".");
    ck_assert_double_eq(adapter->lora.alpha, 8); /* PEFT's default */
    assert_up_proj(adapter, dtype);
    nb_adapter_free(adapter);
}
END_TEST

static const char *const refused_options[][2] = {
    {"peft_type", "'IA3'"},
    {"bias", "'all'"},
    {"r", "1025"},
    {"target_modules", "'('"},
    {"exclude_modules", "[1]"},
    {"lora_alpha", "'16'"},
    {"use_dora", "'yes'"},
    {"rank_pattern", "{'up_proj': 4}"},
    {"alpha_pattern", "{'up_proj': 4}"},
    {"modules_to_save", "['lm_head']"},
    {"lora_bias", "true"},
    {"fan_in_fan_out", "true"},
    {"layer_replication", "[[0, 2]]"},
    {"trainable_token_indices", "[0, 0]"},
    {"trainable_token_indices", "[-1]"},
    {"trainable_token_indices", "{'q_proj': [0]}"},
    {"target_parameters", "['mlp.experts']"},
    {"alora_invocation_tokens", "[1]"},
    {"use_qalora", "true"},
    {"arrow_config", "{'top_k': 1}"},
    {"megatron_config", "{'a': 1}"},
    {"init_lora_weights", "'pissa_niter_4'"},
    {"init_lora_weights", "'olora'"},
    {"init_lora_weights", "'corda'"},
    {"init_lora_weights", "'loftq'"},
};

START_TEST(option_that_we_would_not_honour_is_refused_by_name)
{
    tensor_list tensors = up_proj_tensors("F32");
    save_tensors(&tensors, NB_PEFT_WEIGHTS_FILE);
    const char *key = refused_options[_i][0];
    char *options =
        nb_format("{'peft_type': 'LORA', 'r': 3, '%s': %s}", key, refused_options[_i][1]);
    char *words = nb_format(NB_PEFT_CONFIG_FILE ": %s ", key);
    write_json(NB_PEFT_CONFIG_FILE, options);
    assert_read_refused(".", words);
    free(words);
    free(options);
}
END_TEST

static const struct {
    const char *name;
    nb_shape shape;
    const char *words;
} wrong_tensors[] = {
    {"_orig_mod." UP_A, {2, {3, 16}}, "holds _orig_mod."},
    {LAYERS "2.mlp.up_proj.lora_A.weight", {2, {3, 16}}, "layers.2.mlp.up_proj"},
    {"base_model.model.lm_head.weight", {2, {20, 16}}, "lm_head.weight, which is no LoRA matrix"},
    {LAYERS "0.mlp.up_proj.lora_A.weight", {2, {3, 16}}, "lacks " LAYERS "0.mlp.up_proj.lora_B"},
    {LAYERS "0.mlp.up_proj.lora_B.weight", {2, {24, 3}}, "lacks " LAYERS "0.mlp.up_proj.lora_A"},
    {UP_B, {2, {32, 3}}, UP_B " as [32, 3]"},
    {UP_A, {2, {4, 16}}, "need [3, 16]"},
};

START_TEST(stray_missing_or_misshapen_tensor_is_refused_by_name)
{
    tensor_list tensors = up_proj_tensors("F32");
    set_tensor(&tensors, wrong_tensors[_i].name, "F32", wrong_tensors[_i].shape);
    save_tensors(&tensors, NB_PEFT_WEIGHTS_FILE);
    assert_read_refused(".", wrong_tensors[_i].words);
}
END_TEST

START_TEST(adapter_that_is_not_finite_is_refused)
{
    tensor_list tensors = up_proj_tensors("F32");
    ((float *)set_tensor(&tensors, UP_B, "F32", nb_matrix_shape(24, 3)))[71] = INFINITY;
    save_tensors(&tensors, NB_PEFT_WEIGHTS_FILE);
    assert_read_refused(".", "NaN value in " UP_B);
}
END_TEST

enum { Q = 1 << NB_Q_PROJ, UP = 1 << NB_UP_PROJ, DOWN = 1 << NB_DOWN_PROJ };

/* What PEFT 0.18's check_target_module_exists leaves of the saved adapter's two layers. */
static const struct {
    const char *options;
    int targets[2];
} choices[] = {
    {"'target_modules': 'all-linear'", {Q | DOWN, UP | DOWN}},
    {"'target_modules': null", {Q, 0}},
    {"'target_modules': ['mlp.down_proj', 'proj']", {DOWN, DOWN}},
    {"'target_modules': '.*1.mlp.*|q_proj'", {0, UP | DOWN}},
    {"'target_modules': 'all-linear', 'exclude_modules': ['0.mlp.down_proj']", {Q, UP | DOWN}},
    {"'target_modules': ['q_proj', 'down_proj'], 'exclude_modules': '.*attn.*'", {DOWN, DOWN}},
    {"'target_modules': ['down_proj', 'model.layers.1.mlp.up_proj'], 'layers_to_transform': 0",
     {DOWN, UP}},
    {"'target_modules': ['down_proj'], 'layers_to_transform': [1]", {0, DOWN}},
};

START_TEST(tensors_that_the_config_does_not_target_stay_out)
{
    nb_adapter *whole = read_adapter(SAVED_BY_PEFT);
    write_adapter(whole, "base");
    char *options = nb_format("{'peft_type': 'LORA', 'r': 3, %s}", choices[_i].options);
    write_json(NB_PEFT_CONFIG_FILE, options);
    nb_adapter *part = read_adapter(".");
    ck_assert_int_eq(modules_in(&part->lora.targets, 0), choices[_i].targets[0]);
    ck_assert_int_eq(modules_in(&part->lora.targets, 1), choices[_i].targets[1]);
    if (choices[_i].targets[1] & UP)
        assert_up_proj(part, "F32");
    free(options);
    nb_adapter_free(part);
    nb_adapter_free(whole);
}
END_TEST

START_TEST(incomplete_folder_is_refused)
{
    assert_read_refused("typo", "there is no folder typo");
    assert_read_refused(".", "has no " NB_PEFT_CONFIG_FILE "; give");
    write_json(NB_PEFT_CONFIG_FILE, "{'peft_type': 'LORA'}");
    assert_read_refused(".", NB_PEFT_WEIGHTS_FILE);
    nb_test_write("adapter_model.bin", "PK");
    assert_read_refused(".", "save it as safetensors");
    save_tensors(&(tensor_list){0}, NB_PEFT_WEIGHTS_FILE);
    assert_read_refused(".", "holds no tensors");
}
END_TEST

START_TEST(reals_are_written_as_python_writes_them)
{
    nb_adapter *adapter = read_adapter(SAVED_BY_PEFT);
    adapter->lora.dropout = 0.1;
    adapter->lora.alpha = 0.1 + 0.2;
    write_adapter(adapter, "base");
    nb_error err;
    nb_buffer text = {0};
    ASSERT_OK(nb_read_file(&text, NB_PEFT_CONFIG_FILE, 1 << 20, &err), err);
    ck_assert_ptr_nonnull(strstr(text.data, "\"lora_dropout\": 0.1,"));
    ck_assert_ptr_nonnull(strstr(text.data, "\"lora_alpha\": 0.30000000000000004,"));
    nb_buffer_free(&text);
    nb_adapter_free(adapter);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, adapter_saved_by_peft_is_read_with_its_options);
    tcase_add_test(tests, we_write_exactly_the_tensors_that_peft_writes);
    tcase_add_test(tests, config_lists_the_targets_and_names_the_base);
    tcase_add_test(tests, round_trip_keeps_every_byte);
    tcase_add_test(tests, reals_are_written_as_python_writes_them);
    tcase_add_loop_test(tests, sixteen_bit_adapter_is_widened, 0, 2);
    tcase_add_loop_test(tests, option_that_we_would_not_honour_is_refused_by_name, 0,
                        NB_COUNT(refused_options));
    tcase_add_loop_test(tests, stray_missing_or_misshapen_tensor_is_refused_by_name, 0,
                        NB_COUNT(wrong_tensors));
    tcase_add_test(tests, adapter_that_is_not_finite_is_refused);
    tcase_add_loop_test(tests, tensors_that_the_config_does_not_target_stay_out, 0,
                        NB_COUNT(choices));
    tcase_add_test(tests, incomplete_folder_is_refused);
}
