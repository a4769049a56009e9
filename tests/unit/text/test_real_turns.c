/* Published chat templates, against the spans that were found with transformers' renderings. */
#include <glob.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "support/suite.h"
#include "text/chat/sources.h"
#include "text/chat/turns.h"

#define TEMPLATES NB_SOURCE_DIR "/../shared/text/templates"

static json_t *load(const char *path)
{
    json_t *value = json_load_file(path, JSON_ALLOW_NUL, NULL);
    ck_assert_msg(value, "cannot read %s", path);
    return value;
}

static void check_spans(const nb_buffer *found, const json_t *expected, const char *name)
{
    const nb_turn *turns = (const void *)found->data;
    json_t *spans = json_array();
    for (size_t i = 0; i < found->size / sizeof *turns; i++)
        json_array_append_new(
            spans, json_pack("[II]", (json_int_t)turns[i].start, (json_int_t)turns[i].end));
    ck_assert_msg(json_equal(spans, expected), "%s has the spans %s", name, json_dumps(spans, 0));
    json_decref(spans);
}

/* Ours counts messages from 1, and is worded for users. */
static void check_refusal(const nb_error *err, const char *expected, const char *name)
{
    long number = 1 + strtol(expected + strcspn(expected, "0123456789"), NULL, 10);
    char *words = strstr(expected, "content")      ? nb_format("content of message %ld", number)
                  : strstr(expected, "tool calls") ? nb_format("tool call of message %ld", number)
                                                   : nb_format("message %ld no turn", number);
    ck_assert_msg(strstr(err->message, words), "%s: %s", name, err->message);
    free(words);
}

static long first_lost_turn(const nb_buffer *found)
{
    const nb_turn *turns = (const void *)found->data;
    for (size_t i = 0; i < found->size / sizeof *turns; i++)
        if (turns[i].fit == NB_TURN_NOT_FOUND)
            return (long)turns[i].message;
    return 0;
}

static void check_turns(const nb_turn_search *search, const json_t *expected, const char *name)
{
    const char *refusal = nb_json_text(expected, "mask_error");
    if (refusal && strcmp(refusal, "content is not a string") == 0)
        return; /* parts are joined before turns are looked for */
    nb_buffer found = {0};
    nb_error err = {0};
    bool ok = nb_find_turns(&found, search, &err);
    /* An earlier turn that is not found is left to an example of its own. */
    long lost = first_lost_turn(&found);
    if (lost > 0)
        ok = nb_fail(&err, "message %ld no turn", lost + 1);
    ck_assert_msg(ok == !refusal, "%s: %s", name, refusal ? refusal : err.message);
    if (refusal)
        check_refusal(&err, refusal, name);
    else
        check_spans(&found, nb_json_get(expected, "byte_spans"), name);
    nb_buffer_free(&found);
}

static bool lacks_a_content(const json_t *messages)
{
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!json_object_get(json_array_get(messages, i), "content"))
            return true;
    return false;
}

static void check_case(const nb_jinja *jinja, const json_t *file, const json_t *conversation,
                       const json_t *expected, const char *name)
{
    const char *expected_text = nb_json_text(expected, "text");
    if (!expected_text && lacks_a_content(nb_json_get(conversation, "messages")))
        return; /* where transformers fails on that, nibble fills in an empty one */
    json_t *tools = nb_json_get(conversation, "tools");
    nb_renderer renderer = {.jinja = jinja,
                            .variables = json_pack("{sO? sn}", "tools", tools, "documents")};
    json_object_update(renderer.variables, nb_json_get(file, "variables"));
    json_object_update(renderer.variables, nb_json_get(conversation, "variables"));
    nb_buffer text = {0};
    nb_turn_search search = {.renderer = &renderer,
                             .messages = nb_json_get(conversation, "messages"),
                             .text = &text,
                             .end_of_turn = nb_json_text(file, "end_of_turn"),
                             .end_of_call = nb_json_text(file, "end_of_turn"),
                             .turn_limit = SIZE_MAX,
                             .first_number = 1};
    nb_error err = {0};
    bool rendered = nb_render(&renderer, &text, search.messages, false, &err);
    ck_assert_msg(rendered == (expected_text != NULL), "%s: %s", name, err.message);
    if (rendered) {
        ck_assert_msg(strcmp(text.data, expected_text) == 0, "%s renders differently", name);
        check_turns(&search, expected, name);
    } else if (strcmp(nb_json_text(expected, "error_type"), "TemplateError") == 0) {
        ck_assert_msg(strstr(err.message, nb_json_text(expected, "error")), "%s: %s", name,
                      err.message);
    }
    nb_buffer_free(&text);
    json_decref(renderer.variables);
}

static void check_template(const char *path, const json_t *conversations)
{
    const char *stem = strrchr(path, '/') + 1;
    char *expected_path =
        nb_format(TEMPLATES "/expected/%.*s.json", (int)(strrchr(stem, '.') - stem), stem);
    json_t *file = load(expected_path);
    nb_error err;
    nb_buffer source = {0};
    ASSERT_OK(nb_read_file(&source, path, NB_MAX_TEMPLATE_BYTES, &err), err);
    nb_jinja *jinja = nb_template_parse(&source, path, &err);
    nb_buffer_free(&source);
    ASSERT_OK(jinja, err);
    for (size_t i = 0; i < json_array_size(conversations); i++) {
        const json_t *conversation = json_array_get(conversations, i);
        char *name = nb_format("%s on %s", stem, nb_json_text(conversation, "name"));
        check_case(jinja, file, conversation, json_array_get(nb_json_get(file, "cases"), i), name);
        free(name);
    }
    nb_jinja_free(jinja);
    json_decref(file);
    free(expected_path);
}

START_TEST(every_template_gives_the_expected_turns_or_refusal)
{
    json_t *conversations = load(TEMPLATES "/conversations.json");
    glob_t paths;
    ck_assert_int_eq(glob(TEMPLATES "/*.jinja", 0, NULL, &paths), 0);
    ck_assert_uint_ge(paths.gl_pathc * json_array_size(conversations), 812);
    for (size_t i = 0; i < paths.gl_pathc; i++)
        check_template(paths.gl_pathv[i], conversations);
    globfree(&paths);
    json_decref(conversations);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    if (!nb_is_directory(TEMPLATES))
        nb_skip_suite(TEMPLATES " is absent");
    tcase_add_test(tests, every_template_gives_the_expected_turns_or_refusal);
}
