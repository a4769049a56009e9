#include "text/chat/shown.h"

#include <string.h>

#include "text/chat/json_fields.h"
#include "text/chat/keys.h"

/* Whether two chats are written alike. A chat that the template refuses is like no other. */
static bool render_alike(const nb_renderer *a, json_t *a_messages, const nb_renderer *b,
                         json_t *b_messages)
{
    nb_buffer first = {0}, second = {0};
    nb_error ignored;
    bool alike = nb_render(a, &first, a_messages, false, &ignored) &&
                 nb_render(b, &second, b_messages, false, &ignored) && first.size == second.size &&
                 memcmp(first.data, second.data, first.size) == 0;
    nb_buffer_free(&second);
    nb_buffer_free(&first);
    return alike;
}

static bool check_tools(const nb_renderer *renderer, json_t *messages, nb_error *err)
{
    nb_renderer without = *renderer;
    without.variables = json_copy(renderer->variables);
    json_object_set(without.variables, "tools", json_null());
    bool are_ignored = render_alike(renderer, messages, &without, messages);
    json_decref(without.variables);
    return !are_ignored ||
           nb_fail(err, "the chat template ignores \"tools\"; give a --chat-template that shows "
                        "them to the model, or pass over them with --columns ignore=tools");
}

/* What becomes of these is checked with the turns. */
static const char *const usual_keys[] = {"content", "reasoning_content", "tool_calls"};

static bool is_usual(const char *key)
{
    for (size_t i = 0; i < NB_COUNT(usual_keys); i++)
        if (strcmp(key, usual_keys[i]) == 0)
            return true;
    return false;
}

static bool holds(nb_slice string, const void *part)
{
    return nb_slice_find(string, *(const nb_slice *)part) != NULL;
}

/* Exports often repeat under another key what the message has. */
static bool is_news(nb_slice string, const void *message)
{
    nb_slice part = nb_slice_trim(string);
    bool is_known = part.size == 0 || nb_is_mere_setting(part);
    for (size_t i = 0; !is_known && i < NB_COUNT(usual_keys); i++)
        is_known = nb_json_any_string(json_object_get(message, usual_keys[i]), holds, &part);
    return !is_known;
}

static bool is_ignored(const nb_renderer *renderer, json_t *messages, size_t index, const char *key)
{
    json_t *others = json_copy(messages), *message = json_copy(json_array_get(messages, index));
    json_object_del(message, key);
    json_array_set_new(others, index, message);
    bool alike = render_alike(renderer, messages, renderer, others);
    json_decref(others);
    return alike;
}

static bool check_keys(const nb_renderer *renderer, json_t *messages, size_t index, nb_error *err)
{
    json_t *message = json_array_get(messages, index), *value;
    const char *key;
    json_object_foreach (message, key, value) {
        bool has_content =
            strcmp(key, NB_OWN_RESULTS) == 0 ||
            (!is_usual(key) && nb_key_holds(nb_slice_of_text(key)) != NB_HOLDS_NOTHING &&
             nb_json_any_string(value, is_news, message));
        if (has_content && is_ignored(renderer, messages, index, key))
            return nb_fail(err,
                           "the chat template ignores \"%.40s\" of message %zu; move it to the "
                           "message's \"content\", \"reasoning_content\" or \"tool_calls\", or "
                           "pass over it with --columns ignore=%.40s",
                           key, index + 1, key);
    }
    return true;
}

bool nb_check_all_is_shown(const nb_renderer *renderer, json_t *messages, bool has_tools,
                           nb_error *err)
{
    bool ok = !has_tools || check_tools(renderer, messages, err);
    for (size_t i = 0; ok && i < json_array_size(messages); i++)
        ok = check_keys(renderer, messages, i, err);
    return ok;
}
