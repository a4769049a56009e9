#include <math.h>
#include <stdlib.h>

#include "fixtures.h"
#include "model/adapter/adapter.h"
#include "support/suite.h"

static nb_adapter *new_adapter(const nb_model_config *config, const char *targets, uint64_t seed)
{
    nb_error err;
    nb_lora lora = {.rank = 64, .alpha = 32};
    nb_list names = {0};
    nb_list_split(&names, targets, ",");
    ASSERT_OK(nb_lora_set_targets(&lora, config, names, &err), err);
    nb_list_free(&names);
    nb_adapter *adapter = nb_adapter_new(&lora, config, seed, &err);
    ASSERT_OK(adapter, err);
    return adapter;
}

static const char *const target_names[][2] = {
    {"all-linear", "q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj"},
    {"down_proj, q_proj,q_proj", "q_proj, down_proj"},
};

START_TEST(adapted_modules_can_be_logged)
{
    nb_model_config config = tiny_config("{}");
    nb_adapter *adapter = new_adapter(&config, target_names[_i][0], 0);
    char *names = nb_lora_target_names(&adapter->lora, &config);
    ck_assert_str_eq(names, target_names[_i][1]);
    free(names);
    nb_adapter_free(adapter);
}
END_TEST

static const char *const bad_targets[] = {"qproj", "output", "proj", "", "q_proj,v_proj"};

START_TEST(target_that_matches_nothing_is_refused_with_the_valid_ones)
{
    nb_error err;
    nb_model_config config = tiny_config("{}");
    nb_lora lora = {0};
    ASSERT_REFUSED(nb_lora_set_targets(&lora, &config, NB_LIST("q_proj", bad_targets[_i]), &err),
                   err, "all-linear or any of q_proj, k_proj");
    ck_assert_int_eq(modules_in(&lora.targets, 0), 0);
}
END_TEST

START_TEST(values_lie_layer_by_layer_and_module_by_module)
{
    enum { Q = 3 * (16 + 16), DOWN = 3 * (24 + 16) };
    nb_model_config config = tiny_config("{}");
    nb_lora lora = {.rank = 3};
    ck_assert(nb_lora_add_target(&lora, &config, "down_proj"));
    ck_assert(nb_lora_add_target(&lora, &config, "model.layers.0.self_attn.q_proj"));
    ck_assert(!nb_lora_add_target(&lora, &config, "model.layers.2.self_attn.q_proj"));
    nb_parameters table = nb_parameters_new(&lora, &config);
    int32_t first = nb_layer_stage(0), second = nb_layer_stage(1);

    ck_assert_int_eq(nb_find_parameter(&table, first, NB_Q_PROJ, NB_LORA_A)->offset, 0);
    ck_assert_int_eq(nb_find_parameter(&table, first, NB_DOWN_PROJ, NB_LORA_A)->offset, Q);
    ck_assert_ptr_null(nb_find_parameter(&table, second, NB_Q_PROJ, NB_LORA_A));
    const nb_parameter *last = nb_find_parameter(&table, second, NB_DOWN_PROJ, NB_LORA_B);
    ck_assert_str_eq(last->name.text,
                     "base_model.model.model.layers.1.mlp.down_proj.lora_B.weight");
    ck_assert(last->offset == Q + DOWN + 3 * 24 && last->rows == 16 && last->cols == 3);
    ck_assert_int_eq(nb_stage_span(&table, NB_EMBEDDING_STAGE).count, 0);
    ck_assert_int_eq(nb_stage_span(&table, second).first, Q + DOWN);
    ck_assert_int_eq(nb_stage_span(&table, second).count, DOWN);
    ck_assert_int_eq(nb_stage_span(&table, nb_head_stage(&config)).first, Q + DOWN + DOWN);
    ck_assert_int_eq(table.value_count, Q + DOWN + DOWN);
    nb_parameters_free(&table);
}
END_TEST

START_TEST(a_further_module_changes_no_key_and_shares_none)
{
    ck_assert_uint_eq(nb_module_key(5, NB_UP_PROJ), 7 * 5 + 5);
    ck_assert_uint_gt(nb_module_key(0, NB_DOWN_PROJ + 1),
                      nb_module_key(NB_MAX_LAYERS - 1, NB_DOWN_PROJ));
}
END_TEST

START_TEST(rslora_divides_by_the_root_of_the_rank)
{
    ck_assert_float_eq(nb_lora_scale(&(nb_lora){.rank = 16, .alpha = 8}), 0.5F);
    ck_assert_float_eq(nb_lora_scale(&(nb_lora){.rank = 16, .alpha = 8, .use_rslora = true}), 2);
}
END_TEST

START_TEST(a_starts_uniform_and_b_at_zero)
{
    enum { COUNT = 64 * 16 };
    nb_model_config config = tiny_config("{}");
    nb_adapter *adapter = new_adapter(&config, "q_proj", 0);
    const float *a = adapter->values, *b = a + COUNT;
    double sum = 0, squares = 0;
    for (int i = 0; i < COUNT; i++) {
        ck_assert(fabsf(a[i]) <= 0.25F && b[i] == 0);
        sum += a[i];
        squares += a[i] * a[i];
    }
    /* Four standard errors. */
    ck_assert_double_eq_tol(sum / COUNT, 0, 0.018);
    ck_assert_double_eq_tol(squares / COUNT, 0.25 * 0.25 / 3, 0.0023);
    nb_adapter_free(adapter);
}
END_TEST

START_TEST(start_depends_on_the_seed_and_the_module_alone)
{
    enum { A_BYTES = sizeof(float[64][16]) };
    nb_model_config config = tiny_config("{}");
    nb_adapter *all = new_adapter(&config, "all-linear", 1),
               *one = new_adapter(&config, "v_proj", 1);
    nb_adapter *reseeded = new_adapter(&config, "v_proj", 2);
    const float *v0 =
        all->values +
        nb_find_parameter(&all->parameters, nb_layer_stage(0), NB_V_PROJ, NB_LORA_A)->offset;
    const float *v1 =
        all->values +
        nb_find_parameter(&all->parameters, nb_layer_stage(1), NB_V_PROJ, NB_LORA_A)->offset;
    ck_assert_mem_eq(one->values, v0, A_BYTES);
    ck_assert_mem_ne(one->values, v1, A_BYTES);
    ck_assert_mem_ne(one->values, all->values, A_BYTES);
    ck_assert_mem_ne(one->values, reseeded->values, A_BYTES);
    nb_adapter_free(all);
    nb_adapter_free(one);
    nb_adapter_free(reseeded);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, adapted_modules_can_be_logged, 0, NB_COUNT(target_names));
    tcase_add_loop_test(tests, target_that_matches_nothing_is_refused_with_the_valid_ones, 0,
                        NB_COUNT(bad_targets));
    tcase_add_test(tests, values_lie_layer_by_layer_and_module_by_module);
    tcase_add_test(tests, a_further_module_changes_no_key_and_shares_none);
    tcase_add_test(tests, rslora_divides_by_the_root_of_the_rank);
    tcase_add_test(tests, a_starts_uniform_and_b_at_zero);
    tcase_add_test(tests, start_depends_on_the_seed_and_the_module_alone);
}
