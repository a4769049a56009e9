#include <stdlib.h>

#include "model/hub/settings.h"
#include "support/suite.h"

static nb_hub_settings settings;
static nb_error err;

static void set_up(void)
{
    clearenv();
    setenv("HOME", "user", 1);
}

static void tear_down(void)
{
    nb_hub_settings_free(&settings);
}

/* Variables stay set, so each call tests precedence over the earlier ones. */
static bool read_with(const char *variable, const char *value)
{
    setenv(variable, value, 1);
    nb_hub_settings_free(&settings);
    return nb_hub_settings_read(&settings, &err);
}

START_TEST(empty_variable_leaves_the_defaults)
{
    ASSERT_OK(read_with("HF_ENDPOINT", ""), err);
    ck_assert_str_eq(settings.endpoint, "https://huggingface.co");
    ck_assert_str_eq(settings.cache, "user/.cache/huggingface/hub");
    ck_assert_ptr_null(settings.token);
    ck_assert(!settings.offline);
    ck_assert_int_eq(settings.download_timeout_ms, 10000);
}
END_TEST

START_TEST(cache_variables_rank_as_in_huggingface_hub)
{
    static const char *const ascending[][3] = {{"XDG_CACHE_HOME", "a", "a/huggingface/hub"},
                                               {"HF_HOME", "~/b", "user/b/hub"},
                                               {"HUGGINGFACE_HUB_CACHE", "c", "c"},
                                               {"HF_HUB_CACHE", "d", "d"}};
    for (size_t i = 0; i < NB_COUNT(ascending); i++) {
        ASSERT_OK(read_with(ascending[i][0], ascending[i][1]), err);
        ck_assert_str_eq(settings.cache, ascending[i][2]);
    }
}
END_TEST

START_TEST(token_variables_rank_as_in_huggingface_hub)
{
    static const char *const ascending[][3] = {{"HF_HOME", "home", "a"},
                                               {"HF_TOKEN_PATH", "elsewhere", "b"},
                                               {"HUGGING_FACE_HUB_TOKEN", "c", "c"},
                                               {"HF_TOKEN", " d ", "d"},
                                               {"HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", NULL}};
    nb_test_write("home/token", "a\n");
    nb_test_write("elsewhere", "b\r\n");
    for (size_t i = 0; i < NB_COUNT(ascending); i++) {
        ASSERT_OK(read_with(ascending[i][0], ascending[i][1]), err);
        ck_assert_pstr_eq(settings.token, ascending[i][2]);
    }
}
END_TEST

START_TEST(either_variable_switches_the_hub_off)
{
    ck_assert(read_with("HF_HUB_OFFLINE", "0") && !settings.offline);
    ck_assert(read_with("TRANSFORMERS_OFFLINE", "TRUE") && settings.offline);
}
END_TEST

START_TEST(unusable_value_is_refused_by_its_variable)
{
    ASSERT_REFUSED(read_with("HF_HUB_ETAG_TIMEOUT", "soon"), err, "HF_HUB_ETAG_TIMEOUT");
    ASSERT_REFUSED(read_with("HF_TOKEN", "secret\r\nHost: other"), err, "HF_TOKEN holds more");
    ck_assert(!strstr(err.message, "secret"));
    ASSERT_REFUSED(read_with("HOME", ""), err, "set HF_HOME");
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, empty_variable_leaves_the_defaults);
    tcase_add_test(tests, cache_variables_rank_as_in_huggingface_hub);
    tcase_add_test(tests, token_variables_rank_as_in_huggingface_hub);
    tcase_add_test(tests, either_variable_switches_the_hub_off);
    tcase_add_test(tests, unusable_value_is_refused_by_its_variable);
}
